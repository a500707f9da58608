"""Holds tensors for backward the way autograd does, so that hooks such as `save_on_cpu` apply."""

from typing import Any

import torch
from torch import Tensor

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(0)


class Stash:
    """Reading it is an error if a tensor has been changed in place."""

    def __init__(self, tensors: list[Tensor]) -> None:
        # Detached, or the graph would own itself through them and never be freed.
        self._owner = _Save.apply(_ANCHOR, [tensor.detach() for tensor in tensors])

    def tensors(self) -> tuple[Tensor, ...]:
        return self._owner.grad_fn.saved_tensors
