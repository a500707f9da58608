"""Transposes a matrix that is in fp8 already."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import load_tile, store_tile
from lightning_fp8.kernels.layout import ceil_div


@triton.jit
def transpose_kernel(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    store_tile(out, tl.trans(load_tile(x, row, col, rows, cols, cols, 1)), col, row, cols, rows)


def transpose(data: Tensor) -> Tensor:
    rows, cols = data.shape
    out, tile = data.new_empty((cols, rows)), tiles.TRANSPOSE
    with torch.cuda.device_of(data):
        transpose_kernel[(ceil_div(cols, tile.cols), ceil_div(rows, tile.rows))](
            data.view(torch.uint8), out.view(torch.uint8), rows, cols, tile.rows, tile.cols,
            num_warps=tile.warps,
        )  # fmt: skip
    return out
