"""RMSNorm and LayerNorm, row by row. Forward stores no result: the cast computes that."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import as_float, magnitude_bits
from lightning_fp8.kernels.layout import Source, empty_norm


@triton.jit
def load_row(x: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + offsets, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def norm_statistics_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    maxima: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    col = tl.arange(0, BLOCK)
    inside = col < cols
    gain = 1.0 if weight is None else load_row(weight, col, inside)
    shift = 0.0 if bias is None else load_row(bias, col, inside)
    largest = tl.zeros((BLOCK,), tl.int32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * cols + col
        values = load_row(x, offsets, inside)
        if addend is not None:
            rounded = (values + load_row(addend, offsets, inside)).to(total.dtype.element_ty)
            tl.store(total + offsets, rounded, inside)
            values = rounded.to(tl.float32)
        if mean is not None:
            centre = tl.sum(values) / cols
            tl.store(mean + row, centre)
            values = tl.where(inside, values - centre, 0.0)
        factor = tl.rsqrt(tl.sum(values * values) / cols + eps)
        tl.store(rstd + row, factor)
        largest = tl.maximum(largest, magnitude_bits(values * factor * gain + shift))
    if maxima is not None:
        tl.store(maxima + tl.program_id(0), as_float(tl.max(largest)))


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    x: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    carried: tl.tensor,
    out: tl.tensor,
    out_copy: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    col = tl.arange(0, BLOCK)
    inside = col < cols
    gain = 1.0 if weight is None else load_row(weight, col, inside)
    weight_sum, bias_sum = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * cols + col
        grad = load_row(first, offsets, inside)
        if second is not None:
            grad += load_row(second, offsets, inside)
        if third is not None:
            grad += load_row(third, offsets, inside)
        if carried is not None:  # ahead of the sums, which a load cannot be moved past
            residual = tl.load(carried + offsets, inside, 0.0)
        factor, normed = tl.load(rstd + row), load_row(x, offsets, inside)
        if mean is not None:
            normed -= tl.load(mean + row)
        normed *= factor
        weight_sum += grad * normed
        bias_sum += grad
        grad *= gain
        result = grad - normed * (tl.sum(grad * normed) / cols)
        if mean is not None:
            result -= tl.sum(grad) / cols
        result *= factor
        if carried is not None:
            result += residual.to(tl.float32)
        tl.store(out + offsets, result, inside)
        if out_copy is not None:
            tl.store(out_copy + offsets, result, inside)
    if weight_sums is not None:
        tl.store(weight_sums + tl.program_id(0) * cols + col, weight_sum, inside)
    if bias_sums is not None:
        tl.store(bias_sums + tl.program_id(0) * cols + col, bias_sum, inside)


def norm_statistics(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    with_amax: bool,
) -> tuple[Tensor | None, ...]:
    outputs, (rows, cols) = empty_norm(x, addend, centred, with_amax), x.shape
    block = tiles.block_for(cols)
    with torch.cuda.device_of(x):
        norm_statistics_kernel[(min(rows, tiles.AMAX_PROGRAMS),)](
            x, addend, weight, bias, *outputs, rows, cols, eps, block,
            num_warps=tiles.warps_for(block),
        )  # fmt: skip
    return outputs


def norm_backward(
    source: Source,
    grads: list[Tensor],
    carried: Tensor | None,
    copy_dtype: torch.dtype | None,
    with_parameters: bool,
) -> tuple[Tensor | None, ...]:
    x, (rows, cols) = source.x, source.x.shape
    block = tiles.block_for(cols)
    programs = min(rows, tiles.NORM_BACKWARD_WARPS // tiles.warps_for(block))
    out = torch.empty_like(x)
    copy = None if copy_dtype is None else torch.empty_like(x, dtype=copy_dtype)
    sums = [
        x.new_empty((programs, cols), dtype=torch.float32)
        if with_parameters and param is not None
        else None
        for param in (source.weight, source.bias)
    ]
    with torch.cuda.device_of(x):
        norm_backward_kernel[(programs,)](
            x, source.mean, source.rstd, source.weight, *[*grads, None, None][:3], carried, out,
            copy, *sums, rows, cols, block, num_warps=tiles.warps_for(block),
            maxnreg=tiles.NORM_BACKWARD_REGISTERS,
        )  # fmt: skip
    return out, copy, *(None if partial is None else partial.sum(0) for partial in sums)
