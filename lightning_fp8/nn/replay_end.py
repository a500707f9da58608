"""Lets a layer skip its output product when a recomputation is about to end without using it."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar

import torch
from torch import Tensor

# Set by a recomputation: how many more tensors autograd will save before it is broken off.
saves_left: ContextVar[Callable[[], int] | None] = ContextVar("saves_left", default=None)


def ends_with(saved: Iterable[Tensor | None]) -> bool:
    if torch.compiler.is_compiling() or (left := saves_left.get()) is None:
        return False
    return 0 < left() == sum(tensor is not None for tensor in saved)
