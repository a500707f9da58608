"""Picks the GPU route or the twins, and keeps each kernel opaque to `torch.compile`.

Eager calls go straight to the implementation, since the dispatcher costs about as much as a launch.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar
from typing import cast as as_type

import torch
from torch import Tensor

from lightning_fp8.kernels import devices, twins

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("lightning_fp8", "DEF")
_dispatches = ContextVar("dispatches", default=False)


@contextlib.contextmanager
def as_operators() -> Iterator[None]:
    """Sends eager calls through the dispatcher, so that a dispatch mode sees each as a whole."""
    token = _dispatches.set(True)
    try:
        yield
    finally:
        _dispatches.reset(token)


@functools.cache
def _gpu() -> ModuleType:
    return importlib.import_module("lightning_fp8.kernels.gpu")


def route(tensor: Tensor, emulate: bool) -> ModuleType:
    return twins if emulate or not devices.runs_kernels(tensor.device) else _gpu()


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        name = function.__name__
        _library.define(name + schema, tags=(torch.Tag.needs_exact_strides,))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"lightning_fp8::{name}", fake, lib=_library)
        registered = getattr(torch.ops.lightning_fp8, name).default

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            dispatches = torch.compiler.is_compiling() or _dispatches.get()
            return registered(*args) if dispatches else function(*args)

        return as_type(Function, call)

    return register
