"""The front door of the fp16 kernels, and their twins. A segment is a run of a flat tensor."""

import importlib
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightning_fp8.kernels import devices

FP16_MAX = torch.finfo(torch.float16).max


def _gpu(tensor: Tensor) -> ModuleType | None:
    if torch.compiler.is_compiling() or not (tensor.numel() and devices.runs_triton(tensor.device)):
        return None
    return importlib.import_module("lightning_fp8.kernels.gpu.fp16")


def saturate(x: Tensor) -> Tensor:
    """`x` as a new fp16 tensor, with inf and all else out of range at the nearest finite value."""
    if (gpu := _gpu(x)) and x.dtype != torch.float64 and x.is_contiguous():
        return gpu.saturate(x)
    return twin_saturate(x)


def segment_amax(flat: Tensor, sizes: Sequence[int]) -> Tensor:
    """The largest magnitude in each segment of an fp32 tensor. NaN counts as the largest."""
    gpu = _gpu(flat)
    return gpu.segment_amax(flat, sizes) if gpu else twin_segment_amax(flat, sizes)


def rescale(
    source: Tensor, target: Tensor, sizes: Sequence[int], factors: Tensor, bound: float
) -> None:
    """Writes each segment times its factor, within `bound`. An inf or NaN stays non-finite.

    One of the tensors is fp32 and the other fp16. An fp32 source may be overwritten.
    """
    gpu = _gpu(source)
    (gpu.rescale if gpu else twin_rescale)(source, target, sizes, factors, bound)


def twin_saturate(x: Tensor) -> Tensor:
    half = x.to(torch.float16, copy=True)  # clamping first would make a second wide tensor
    # torch 2.11 compiles an autograd function that ends in place into one with zero gradients.
    clamp = half.clamp if torch.compiler.is_compiling() else half.clamp_
    return clamp(-FP16_MAX, FP16_MAX)


def twin_segment_amax(flat: Tensor, sizes: Sequence[int]) -> Tensor:
    zero = flat.new_zeros(())
    ends = [
        end
        for part in flat.split(list(sizes))
        for end in (part.aminmax() if len(part) else (zero, zero))
    ]
    return torch.stack(ends).view(-1, 2).abs().amax(1).abs()  # `amax` can set a NaN's sign


def twin_rescale(
    source: Tensor, target: Tensor, sizes: Sequence[int], factors: Tensor, bound: float
) -> None:
    widens = source.dtype == torch.float16
    wide, by_segment = target.copy_(source) if widens else source, factors.tolist()
    # A clamp is seldom needed, and finding that out is quicker.
    if widens:
        must_clamp = any(FP16_MAX * factor > bound for factor in by_segment)
    else:
        must_clamp = (
            bound < math.inf and not (twin_segment_amax(wide, sizes) * factors <= bound).all()
        )
    if must_clamp:
        wide.nan_to_num_(math.nan, math.nan, math.nan)
    if by_segment != [1]:
        torch._foreach_mul_(wide.split(list(sizes)), by_segment)
    if must_clamp:
        wide.clamp_(-bound, bound)
    if not widens:
        target.copy_(wide)
