"""The shapes and strides of fp8 operands, shared by the kernels, the twins and the compiler."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_fp8.kernels import tiles

Scaling = Literal["tensor", "row", "1x128", "128x128"]

BLOCK = 128
BLOCK_SCALINGS = ("1x128", "128x128")
# cuBLAS needs the reduced axis, and the rows of the second operand, to divide by this.
ALIGNMENT = 16
# Keeps a scale and its reciprocal normal fp32 numbers, also for an all-zero tensor.
SMALLEST_AMAX = 2.0**-100

# Delayed scaling keeps one "slot" of four floats for each operand. An amax of 0 means "none yet".
SLOT_AMAX, SLOT_SEEN, SLOT_CURSOR, SLOT_SIZE = 0, 1, 2, 4
# A remembered amax serves if it is from 1 to this many times the true one.
WIDEST_HEADROOM = 16

# The data and scale of a matrix, then those of its transpose; None for a layout not asked for.
# Each is contiguous along the axis to be reduced, and its values are `data * scale`.
Layouts = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Source(NamedTuple):
    """A matrix that is computed as it is cast: `activation(x) * up`, or else a norm of `x`.

    The norm is `(x - mean) * rstd * weight + bias`. Whatever is None is left out. All but a bare
    `x` are contiguous.
    """

    x: Tensor
    up: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None  # "silu", "gelu" or "gelu_tanh"


class Wanted(NamedTuple):
    """The format, the scaling and the layouts of a cast."""

    dtype: torch.dtype
    scaling: str
    plain: bool
    transposed: bool


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def empty_amax(x: Tensor, scaling: str) -> Tensor:
    """Partial maxima for "tensor"; for "row", the column maxima and then the row maxima."""
    rows, cols = x.shape
    if scaling == "row":
        return x.new_empty(cols + rows, dtype=torch.float32)
    tile = tiles.TENSOR_AMAX
    tile_count = ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)
    return x.new_empty(torch.sym_min(tile_count, tiles.AMAX_PROGRAMS), dtype=torch.float32)


def empty_layouts(
    x: Tensor, dtype: torch.dtype, scaling: str, plain: bool, transposed: bool
) -> Layouts:
    """Room for `x` in fp8. Its rows are padded with zeros wherever cuBLAS needs that."""
    rows, cols = x.shape
    padded_rows = round_up(rows, ALIGNMENT)
    data = scale = data_t = scale_t = None
    if plain:
        plain_rows = padded_rows if scaling in BLOCK_SCALINGS else rows
        data = x.new_empty((plain_rows, cols), dtype=dtype)
        scale = _empty_scale(data, scaling)
    if transposed:
        data_t = x.new_empty((cols, padded_rows), dtype=dtype)
        scale_t = _empty_scale(data_t, scaling)
    return data, scale, data_t, scale_t


def empty_norm(
    x: Tensor, addend: Tensor | None, centred: bool, with_amax: bool
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]:
    """Room for the sum, each row's mean and rstd, and partial maxima."""
    rows = x.shape[0]
    total = None
    if addend is not None:
        total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, addend.dtype))
    mean = x.new_empty(rows, dtype=torch.float32) if centred else None
    partials = torch.sym_min(rows, tiles.AMAX_PROGRAMS)
    maxima = x.new_empty(partials, dtype=torch.float32) if with_amax else None
    return total, mean, x.new_empty(rows, dtype=torch.float32), maxima


def empty_rotated(x: Tensor) -> Tensor:
    """Laid out by token, as the projections are, so that splitting heads never copies."""
    batch, heads, tokens, width = x.shape
    strides = tokens * heads * width, width, heads * width, 1
    return x.new_empty_strided((batch, heads, tokens, width), strides)


def _empty_scale(data: Tensor, scaling: str) -> Tensor:
    rows, cols = data.shape
    if scaling == "tensor":
        return data.new_empty((1, 1), dtype=torch.float32)
    if scaling == "row":
        return data.new_empty((rows, 1), dtype=torch.float32)
    blocks = ceil_div(cols, BLOCK)
    if scaling == "1x128":
        return data.new_empty_strided((rows, blocks), (1, rows), dtype=torch.float32)
    # cuBLAS reads each row of 128x128 scales from a 16-byte boundary.
    return data.new_empty((ceil_div(rows, BLOCK), round_up(blocks, 4)), dtype=torch.float32)
