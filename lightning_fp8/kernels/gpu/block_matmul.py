"""The block-scaled fp8 product, for the GPUs and operands that cuBLAS does not serve."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import grouped_tile, square_scale_stride, store_tile
from lightning_fp8.kernels.layout import BLOCK, ceil_div


@triton.jit
def scale_pointers(
    scale: tl.tensor, row: tl.tensor, rows: tl.tensor, depth: tl.tensor, SCALING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where these rows' first scales are, and the step to those of the next block."""
    if SCALING == "1x128":
        first, step = scale + row, rows
    else:
        first, step = scale + row // 128 * square_scale_stride(depth), 1
    return first, step


@triton.jit
def block_matmul_kernel(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    depth: tl.tensor,
    A_SCALING: tl.constexpr,
    B_SCALING: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row_tile, col_tile = grouped_tile(
        tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS), GROUP
    )
    row = row_tile * ROWS + tl.arange(0, ROWS)
    col = col_tile * COLS + tl.arange(0, COLS)
    # Rows past the edge wrap around, which spares the loop two masks; they are never stored.
    a_row, b_row = row % rows, col % cols
    along = tl.arange(0, DEPTH)
    a += a_row[:, None].to(tl.int64) * depth + along[None, :]
    b += b_row[None, :].to(tl.int64) * depth + along[:, None]
    a_scale, a_step = scale_pointers(a_scale, a_row, rows, depth, A_SCALING)
    if B_SCALING == "128x128":
        # One scale serves the whole tile, which saves a multiplication for each element.
        b_row = col_tile * COLS
    b_scale, b_step = scale_pointers(b_scale, b_row, cols, depth, B_SCALING)

    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, depth, DEPTH):
        inside = along < depth - start
        product = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0))
        if B_SCALING == "128x128":
            total += product * (tl.load(a_scale) * tl.load(b_scale))[:, None]
        else:
            total += product * tl.load(a_scale)[:, None] * tl.load(b_scale)[None, :]
        a += DEPTH
        b += DEPTH
        a_scale += a_step
        b_scale += b_step
    if bias is not None:
        total += tl.load(bias + col, col < cols).to(tl.float32)[None, :]
    store_tile(out, total, row, col, rows, cols)


def block_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor,
    b_scaling: str,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    (rows, depth), cols = a.shape, b.shape[0]
    out = a.new_empty((rows, cols), dtype=dtype)
    tile = tiles.BLOCK_MATMUL
    with torch.cuda.device_of(a):
        block_matmul_kernel[(ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols),)](
            a, a_scale, b, b_scale, bias, out, rows, cols, depth, a_scaling, b_scaling,
            tile.rows, tile.cols, BLOCK, tile.group,
            num_warps=tile.warps, num_stages=tiles.BLOCK_MATMUL_STAGES,
        )  # fmt: skip
    return out
