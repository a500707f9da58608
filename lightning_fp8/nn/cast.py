"""A saturating cast to fp16."""

from typing import Any

import torch
from torch import Tensor

from lightning_fp8.kernels import fp16


class _CastFp16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.dtype = tensor.dtype
        return fp16.saturate(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to(ctx.dtype)


def cast_fp16(tensor: Tensor) -> Tensor:
    """A new fp16 tensor in which inf, and all else out of range, is ±65504. NaN stays NaN.

    It takes no memory besides its result. Gradients pass through unchanged, also where it clamps.
    """
    if not tensor.is_floating_point():
        raise TypeError(f"cast_fp16 takes a floating-point tensor, not {tensor.dtype}.")
    return _CastFp16.apply(tensor)
