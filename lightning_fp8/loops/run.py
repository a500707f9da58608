"""The models of one run whose loop is the user's."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_fp8.loops import sharded
from lightning_fp8.nn.conversion import Conversion
from lightning_fp8.nn.history import check_version
from lightning_fp8.nn.master_weights import FrozenHalves, upcast_to_fp32
from lightning_fp8.nn.options import Options
from lightning_fp8.nn.report import Report
from lightning_fp8.nn.selection import glob_error

STATE_VERSION = 1
# A model has one conversion, whichever run set it up last.
conversions = weakref.WeakKeyDictionary[nn.Module, Conversion]()


class Run:
    """Every forward goes inside `forward`, and every backward inside `backward`."""

    def __init__(self, options: Options, announce: Callable[[str], None]) -> None:
        self._options, self._announce = options, announce
        self._models = weakref.WeakKeyDictionary[nn.Module, None]()
        self._frozen: list[FrozenHalves] = []
        # An audit runs collectives, so a garbage collection on one rank must not end it.
        self._audited: list[nn.Module] = []
        self.unused = Unused()

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._options, self._announce)

    @property
    def models(self) -> list[nn.Module]:
        """In the order of their setup."""
        return list(self._models)

    def keep_master_weights(self, model: nn.Module) -> None:
        # Methods such as `generate` run without autocast, so frozen modules keep one dtype.
        upcast_to_fp32(model, frozen_too=False, frozen_modules=False)
        self._frozen.append(FrozenHalves(model))

    def convert(self, model: nn.Module, device: torch.device) -> Conversion:
        if model not in self._models:
            errors = {glob: glob_error(model, glob) for glob in self._options.skip}
            for glob, error in errors.items():
                self.unused.note(glob, error)
            options = replace(self._options, skip=tuple(g for g in errors if not errors[g]))
            is_shared = dist.is_initialized() and dist.get_world_size() > 1
            conversions[model] = Conversion(model, options, device, is_shared, self._announce)
            conversions[model].follow(_OptimizersOf(model))
            self._models[model] = None
            self._audited += [model] * conversions[model].is_auditing
        return conversions[model]

    def enclose(self, wrapper: nn.Module, model: nn.Module) -> None:
        """Makes each call of `wrapper` do for `model` what `forward` does."""
        hooks = [getattr(hook, "__self__", None) for hook in wrapper._forward_pre_hooks.values()]
        if self._options.keep_sensitive and _Enclosure not in map(type, hooks):
            enclosure = _Enclosure(model)
            wrapper.register_forward_pre_hook(enclosure.enter)
            wrapper.register_forward_hook(enclosure.leave, always_call=True)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for model in self._models if self._options.keep_sensitive else ():
                stack.enter_context(conversions[model].forward())
            yield

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        self._audited = [model for model in self._audited if conversions[model].is_auditing]
        with sharded.backward(loss), contextlib.ExitStack() as stack:
            for model in self._audited:
                stack.enter_context(conversions[model].backward())
            yield
        self.unused.check()
        for frozen in self._frozen:
            frozen.check()


class Unused:
    """Settings that must apply to one of a run's models, which are set up one at a time."""

    def __init__(self) -> None:
        self._errors: dict[str, ValueError | None] = {}

    def note(self, setting: str, error: ValueError | None) -> None:
        self._errors[setting] = error and self._errors.get(setting, error)

    def check(self) -> None:
        for error in filter(None, self._errors.values()):
            raise error


def first_report(models: list[nn.Module]) -> Report | None:
    return next((conversions[model].report for model in models if model in conversions), None)


def state_of(models: list[nn.Module]) -> dict[str, Any]:
    states = [conversions[model].state_dict() if model in conversions else {} for model in models]
    return {"version": STATE_VERSION, "models": states}


def load_state_of(models: list[nn.Module], state: dict[str, Any]) -> None:
    check_version(state["version"], STATE_VERSION)
    if any(state["models"]) and not models:
        raise RuntimeError("There is no model to load fp8's state for. Set the model up first.")
    for model, saved in zip(models, state["models"], strict=False):
        if model in conversions:
            conversions[model].load_state_dict(saved)


class _OptimizersOf:
    """Those that train a part of the model. Its frozen layers' history follows only them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __contains__(self, optimizer: Any) -> bool:
        model = self._model()
        own = set() if model is None else set(map(id, model.parameters()))
        return any(id(p) in own for group in optimizer.param_groups for p in group["params"])


class _Enclosure:
    """Hooks that do nothing in a copy or a pickle of their model, which is not the run's."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self._open: list[contextlib.ExitStack] = []

    @torch.compiler.disable
    def enter(self, *_: Any) -> None:
        self._open.append(stack := contextlib.ExitStack())
        if self._model is not None and (model := self._model()) is not None:
            stack.enter_context(conversions[model].forward())

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._open:  # an earlier hook may have raised
            self._open.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Enclosure, (None,)
