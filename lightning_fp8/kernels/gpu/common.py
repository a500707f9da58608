"""Pieces that several Triton kernels share."""

import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import layout

INF_BITS = tl.constexpr(0x7F800000)
SLOT_AMAX = tl.constexpr(layout.SLOT_AMAX)
SLOT_SEEN = tl.constexpr(layout.SLOT_SEEN)


def is_column_major(x: Tensor) -> bool:
    """As a Conv1D's weight is. Its loads are wide only if a kernel is given its transpose."""
    rows, cols = x.shape
    return (
        x.stride(0) == 1 < x.stride(1) and rows % layout.ALIGNMENT == cols % layout.ALIGNMENT == 0
    )


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """|values| as integers. They sort as the floats do, and unlike floats keep NaN in `tl.max`."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def raise_to(pointer: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """Atomically raises floats to the given `magnitude_bits`."""
    tl.atomic_max(pointer.to(tl.pointer_type(tl.int32)), bits, mask, sem="relaxed")


@triton.jit
def load_tile(
    x: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
) -> tl.tensor:
    offsets = row[:, None].to(tl.int64) * row_stride + col[None, :].to(tl.int64) * col_stride
    return tl.load(x + offsets, (row[:, None] < rows) & (col[None, :] < cols), 0.0)


@triton.jit
def store_tile(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> None:
    offsets = row[:, None].to(tl.int64) * cols + col[None, :]
    tl.store(out + offsets, values, (row[:, None] < rows) & (col[None, :] < cols))


@triton.jit
def square_scale_stride(cols: tl.tensor) -> tl.tensor:
    """The row stride of the 128x128 scales of an operand with `cols` columns."""
    return tl.cdiv(cols, 4 * 128) * 4


@triton.jit
def grouped_tile(
    index: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile, walking bands of `GROUP` rows column by column."""
    first_row = index // (GROUP * col_tiles) * GROUP
    height = tl.minimum(row_tiles - first_row, GROUP)
    within = index % (GROUP * col_tiles)
    return first_row + within % height, within // height
