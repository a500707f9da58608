"""Reaches the tensors in a block's arguments and outputs."""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn


def map_leaves(value: Any, change: Callable[[Any], Any], leaf: type = Tensor) -> Any:
    """A copy of `value` with each leaf changed. Objects of unknown kinds are shared.

    Unlike a pytree map it also copies key-value caches, which a block appends to.
    """
    if isinstance(value, leaf):
        return change(value)
    kind: type = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(item, change, leaf) for item in value])
    if kind is dict:
        return {key: map_leaves(item, change, leaf) for key, item in value.items()}
    shape = _shape_of(kind)
    if shape is None:
        return value
    if shape == "named tuple":
        return kind(*(map_leaves(item, change, leaf) for item in value))
    twin = copy.copy(value)
    if shape == "mapping":
        for key, item in value.items():
            twin[key] = map_leaves(item, change, leaf)
    else:
        for name in getattr(value, "__dict__", None) or getattr(kind, "__dataclass_fields__", ()):
            object.__setattr__(twin, name, map_leaves(getattr(value, name), change, leaf))
    return twin


@functools.cache
def _shape_of(kind: type) -> str | None:
    if issubclass(kind, tuple):
        return "named tuple" if hasattr(kind, "_fields") else None
    if issubclass(kind, dict | UserDict):
        return "mapping"
    is_cache = any(
        "Cache" in base.__name__ or base.__module__ == "transformers.cache_utils"
        for base in kind.__mro__
    )
    is_record = is_cache or dataclasses.is_dataclass(kind) or kind is SimpleNamespace
    return "record" if is_record and not issubclass(kind, nn.Module) else None


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_leaves(value, note)
    return found
