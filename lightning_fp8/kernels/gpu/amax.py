"""Largest magnitudes, of a whole matrix or of its rows and columns, from one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import as_float, load_tile, magnitude_bits, raise_to
from lightning_fp8.kernels.layout import ceil_div, empty_amax


@triton.jit(do_not_specialize=["rows"])
def tensor_amax_kernel(
    x: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    # Each program writes its own maximum: an atomic one would need a launch to zero it first.
    col_tiles = tl.cdiv(cols, COLS)
    tile_count = tl.cdiv(rows, ROWS) * col_tiles
    largest = tl.zeros((ROWS, COLS), tl.int32)
    for step in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        # Backwards: the producer left the end in L2, and the cast will find the start there.
        index = tile_count - 1 - step
        row = index // col_tiles * ROWS + tl.arange(0, ROWS)
        col = index % col_tiles * COLS + tl.arange(0, COLS)
        tile = load_tile(x, row, col, rows, cols, row_stride, col_stride)
        largest = tl.maximum(largest, magnitude_bits(tile))
    tl.store(partials + tl.program_id(0), as_float(tl.max(largest)))


@triton.jit(do_not_specialize=["rows"])
def row_amax_kernel(
    x: tl.tensor,
    maxima: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    col_tiles = tl.cdiv(cols, COLS)
    row = index // col_tiles * ROWS + tl.arange(0, ROWS)
    col = index % col_tiles * COLS + tl.arange(0, COLS)
    bits = magnitude_bits(load_tile(x, row, col, rows, cols, row_stride, col_stride))
    raise_to(maxima + col, tl.max(bits, 0), col < cols)
    raise_to(maxima + cols + row, tl.max(bits, 1), row < rows)


def amax(x: Tensor, scaling: str) -> Tensor:
    maxima = empty_amax(x, scaling)
    with torch.cuda.device_of(x):
        if scaling == "tensor":
            tile = tiles.TENSOR_AMAX
            tensor_amax_kernel[maxima.shape](
                x, maxima, *x.shape, *x.stride(), tile.rows, tile.cols, num_warps=tile.warps
            )
        else:
            tile = tiles.ROW_AMAX
            grid = (ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.cols),)
            row_amax_kernel[grid](
                x, maxima.zero_(), *x.shape, *x.stride(), tile.rows, tile.cols, num_warps=tile.warps
            )
    return maxima
