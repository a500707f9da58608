"""Scales, casts and clamps in one pass.

Programs take aligned blocks, so that their accesses are wide wherever the segments start.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels.gpu.common import INF_BITS, magnitude_bits, raise_to

BLOCK = 2048
FP16_MAX = tl.constexpr(torch.finfo(torch.float16).max)


@triton.jit
def block_of(x: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first index, and its values."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= length:  # a mask would make the accesses narrow
        values = tl.load(x + index)
    else:
        values = tl.load(x + index, index < length, 0.0)
    return start, values.to(tl.float32)


@triton.jit
def store_block(
    out: tl.tensor, values: tl.tensor, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= length:
        tl.store(out + index, values)
    else:
        tl.store(out + index, values, index < length)


@triton.jit
def clamped(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Unlike `tl.clamp`, it keeps NaN."""
    return tl.where(values > bound, bound, tl.where(values < -bound, -bound, values))


@triton.jit(do_not_specialize=["length"])
def saturate_kernel(x: tl.tensor, out: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    start, values = block_of(x, length, BLOCK)
    store_block(out, clamped(values, FP16_MAX), start, length, BLOCK)


@triton.jit(do_not_specialize=["length"])
def segment_amax_kernel(
    x: tl.tensor,
    out: tl.tensor,
    edges: tl.tensor,
    owners: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start, values = block_of(x, length, BLOCK)
    index, bits = start + tl.arange(0, BLOCK), magnitude_bits(values)
    segment, last = tl.load(owners + tl.program_id(0)), tl.load(owners + tl.program_id(0) + 1)
    while segment <= last:
        inside = (index >= tl.load(edges + segment)) & (index < tl.load(edges + segment + 1))
        raise_to(out + segment, tl.max(tl.where(inside, bits, 0)), None)
        segment += 1


@triton.jit(do_not_specialize=["length"])
def rescale_kernel(
    x: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    edges: tl.tensor,
    owners: tl.tensor,
    length: tl.tensor,
    bound: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start, values = block_of(x, length, BLOCK)
    index, factor = start + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    segment, last = tl.load(owners + tl.program_id(0)), tl.load(owners + tl.program_id(0) + 1)
    while segment <= last:
        factor = tl.where(index >= tl.load(edges + segment), tl.load(factors + segment), factor)
        segment += 1
    result = tl.where(
        magnitude_bits(values) < INF_BITS, clamped(values * factor, bound), float("nan")
    )
    store_block(out, result, start, length, BLOCK)


@functools.lru_cache(maxsize=4096)
def _tables(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each segment starts, and the segment in which each block starts."""
    edges = torch.tensor((0, *sizes), device="cpu").cumsum(0)
    starts = BLOCK * torch.arange(triton.cdiv(sum(sizes), BLOCK) + 1, device="cpu")
    owners = torch.searchsorted(edges[1:-1].contiguous(), starts, right=True, out_int32=True)
    return edges.to(device), owners.to(device)


def _launch(kernel: triton.JITFunction, x: Tensor, *arguments: object) -> None:
    with torch.cuda.device_of(x):
        kernel[(triton.cdiv(x.numel(), BLOCK),)](x, *arguments, BLOCK)


def saturate(x: Tensor) -> Tensor:
    out = torch.empty_like(x, dtype=torch.float16)
    _launch(saturate_kernel, x, out, x.numel())
    return out


def segment_amax(flat: Tensor, sizes: Sequence[int]) -> Tensor:
    out = flat.new_zeros(len(sizes))
    _launch(segment_amax_kernel, flat, out, *_tables(tuple(sizes), flat.device), len(flat))
    return out


def rescale(
    source: Tensor, target: Tensor, sizes: Sequence[int], factors: Tensor, bound: float
) -> None:
    tables = _tables(tuple(sizes), source.device)
    _launch(rescale_kernel, source, target, factors, *tables, len(source), float(bound))
