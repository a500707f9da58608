"""Largest magnitudes, of a whole matrix or of its rows and columns, from one read.

With `grad`, the kernels measure the two gradients of an activation in place of its result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import as_float, is_column_major, magnitude_bits, raise_to
from lightning_fp8.kernels.gpu.producers import produce, produce_gradients
from lightning_fp8.kernels.layout import Source, ceil_div, empty_amax


@triton.jit
def raise_lines(
    maxima: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    bits = magnitude_bits(values)
    raise_to(maxima + col, tl.max(bits, 0), col < cols)
    raise_to(maxima + cols + row, tl.max(bits, 1), row < rows)


@triton.jit(do_not_specialize=["rows"])
def amax_kernel(
    x: tl.tensor,
    up: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad: tl.tensor,
    maxima: tl.tensor,
    up_maxima: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    BY_LINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col_tiles = tl.cdiv(cols, COLS)
    tile_count = tl.cdiv(rows, ROWS) * col_tiles
    largest, up_largest = tl.zeros((ROWS, COLS), tl.int32), tl.zeros((ROWS, COLS), tl.int32)
    for step in range(1 if BY_LINE else tl.cdiv(tile_count - tl.program_id(0), tl.num_programs(0))):
        # Backwards: the producer left the end in L2, and the cast will find the start there.
        index = tile_count - 1 - tl.program_id(0) - step * tl.num_programs(0)
        row = index // col_tiles * ROWS + tl.arange(0, ROWS)
        col = index % col_tiles * COLS + tl.arange(0, COLS)
        if grad is None:
            values = produce(
                x, up, mean, rstd, weight, bias, row, col, rows, cols, row_stride, col_stride,
                ACTIVATION,
            )  # fmt: skip
        else:
            values, up_values, _ = produce_gradients(x, up, grad, row, col, rows, cols, ACTIVATION)
        if BY_LINE:
            raise_lines(maxima, values, row, col, rows, cols)
            if up_maxima is not None:
                raise_lines(up_maxima, up_values, row, col, rows, cols)
        else:
            largest = tl.maximum(largest, magnitude_bits(values))
            if up_maxima is not None:
                up_largest = tl.maximum(up_largest, magnitude_bits(up_values))
    if not BY_LINE:
        # Each program writes its own maximum: an atomic one would need a launch to zero it first.
        tl.store(maxima + tl.program_id(0), as_float(tl.max(largest)))
        if up_maxima is not None:
            tl.store(up_maxima + tl.program_id(0), as_float(tl.max(up_largest)))


def amax(source: Source, scaling: str) -> Tensor:
    return measure(source, scaling, None)[0]


def measure(source: Source, scaling: str, grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    x, by_line = source.x, scaling == "row"
    maxima = empty_amax(x, scaling)
    tile, programs = tiles.TENSOR_AMAX, len(maxima)
    if by_line:
        tile = tiles.ROW_AMAX
        programs = ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.cols)
        maxima.zero_()
    elif is_column_major(x):
        source = Source(x := x.T)
    up_maxima = None
    if grad is not None and source.up is not None:
        up_maxima = torch.zeros_like(maxima) if by_line else torch.empty_like(maxima)
    with torch.cuda.device_of(x):
        amax_kernel[(programs,)](
            *source[:-1], grad, maxima, up_maxima, *x.shape, *x.stride(), source.activation,
            by_line, tile.rows, tile.cols, num_warps=tile.warps,
        )  # fmt: skip
    return maxima, up_maxima
