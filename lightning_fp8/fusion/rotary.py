"""The rotary position embedding of Llama and its relatives, as one kernel each way."""

from typing import Any

import torch
from torch import Tensor

from lightning_fp8.kernels import fused_ops


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, emulate: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.emulate = emulate
        return fused_ops.rotate(x, cos, sin, False, emulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return fused_ops.rotate(grad, cos, sin, True, ctx.emulate), None, None, None


def can_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """For [batch, heads, tokens, width], by constant angles of [batch or 1, tokens, width]."""
    if x.ndim != 4 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad:
        return False
    if not x.device == cos.device == sin.device:
        return False
    return cos.ndim == 3 and cos.shape[1:] == x.shape[2:] and cos.shape[0] in (1, x.shape[0])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, emulate: bool) -> Tensor:
    return _Rotate.apply(x, cos, sin, emulate)
