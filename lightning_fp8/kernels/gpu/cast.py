"""Scales a matrix and casts it to fp8, writing both layouts from one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import layout, tiles
from lightning_fp8.kernels.gpu.common import (
    INF_BITS,
    SLOT_AMAX,
    SLOT_SEEN,
    as_float,
    grouped_tile,
    load_tile,
    magnitude_bits,
    raise_to,
    square_scale_stride,
    store_tile,
)
from lightning_fp8.kernels.layout import ALIGNMENT, Layouts, ceil_div, empty_layouts, round_up

SMALLEST_AMAX_BITS = tl.constexpr(torch.tensor(layout.SMALLEST_AMAX).view(torch.int32).item())
WIDEST_HEADROOM = tl.constexpr(layout.WIDEST_HEADROOM)


@triton.jit
def multiplier_for(
    amax_bits: tl.tensor, FP8_MAX: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    """Maps amax to the format's largest value. It is 0 for inf, which casts that inf to NaN."""
    multiplier = tl.div_rn(FP8_MAX, as_float(tl.maximum(amax_bits, SMALLEST_AMAX_BITS)))
    if POWER_OF_TWO:
        exponent = as_float(multiplier.to(tl.int32, bitcast=True) & INF_BITS)
        multiplier = tl.where(amax_bits > INF_BITS, multiplier, exponent)
    return multiplier


@triton.jit
def line_multipliers(
    values: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    AXIS: tl.constexpr,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tl.tensor:
    """One multiplier for each line of the tile along `AXIS`. Stores their scales."""
    if maxima is None:
        amax_bits = tl.max(magnitude_bits(values), AXIS)
        scale += block.to(tl.int64) * lines
        store = line < lines
    else:
        amax_bits = magnitude_bits(tl.load(maxima + line, line < lines, 0.0))
        store = (line < lines) & (block == 0)
    multiplier = multiplier_for(amax_bits, FP8_MAX, POWER_OF_TWO)
    tl.store(scale + line, tl.div_rn(1.0, multiplier), store)
    return tl.expand_dims(multiplier, AXIS)


@triton.jit
def store_tile_scale(
    scale: tl.tensor,
    multiplier: tl.tensor,
    row_tile: tl.tensor,
    col_tile: tl.tensor,
    cols: tl.tensor,
    SCALING: tl.constexpr,
) -> None:
    if SCALING == "tensor":
        tl.store(scale, tl.div_rn(1.0, multiplier), (row_tile == 0) & (col_tile == 0))
    else:
        tl.store(
            scale + row_tile * square_scale_stride(cols) + col_tile, tl.div_rn(1.0, multiplier)
        )


@triton.jit
def remembered_amax_served(maxima: tl.tensor, slot: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """Compares it with the true amax in `maxima[0]`, and puts the one to use in `maxima[1]`."""
    true, remembered = tl.load(maxima), tl.load(slot + SLOT_AMAX)
    served = (true <= remembered) & (remembered <= true * WIDEST_HEADROOM)
    if tl.program_id(0) == 0:
        tl.store(maxima + 1, tl.where(served, remembered, true))
        if RECORD:
            raise_to(slot + SLOT_SEEN, magnitude_bits(true), None)
    return served


@triton.jit(do_not_specialize=["rows", "partials"])
def cast_kernel(
    x: tl.tensor,
    maxima: tl.tensor,
    slot: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    data_t: tl.tensor,
    scale_t: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    partials: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    SCALING: tl.constexpr,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    STAGE: tl.constexpr,
    RECORD: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    GROUP: tl.constexpr,
    PARTIALS: tl.constexpr,
) -> None:
    """Delayed scaling runs two stages: "guess" with the slot's amax, then "repair" if it missed."""
    ONE_SCALE: tl.constexpr = SCALING == "tensor" or SCALING == "128x128"
    row_tiles, col_tiles = tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS)
    if STAGE == "repair":
        # Few programs with many tiles each, so that having nothing to repair costs little.
        share = tl.cdiv(row_tiles * col_tiles - tl.program_id(0), tl.num_programs(0))
        share = tl.where(remembered_amax_served(maxima, slot, RECORD), 0, share)
    for step in range(share if STAGE == "repair" else 1):
        index = tl.program_id(0) + step * tl.num_programs(0)
        row_tile, col_tile = grouped_tile(index, row_tiles, col_tiles, GROUP)
        row = row_tile * ROWS + tl.arange(0, ROWS)
        col = col_tile * COLS + tl.arange(0, COLS)
        values = load_tile(x, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
        if ONE_SCALE:
            if STAGE == "guess":
                raise_to(maxima, tl.max(magnitude_bits(values)), None)
                amax_bits = magnitude_bits(tl.load(slot + SLOT_AMAX))
            elif STAGE == "repair":
                amax_bits = magnitude_bits(tl.load(maxima))
            elif SCALING == "tensor":
                partial = tl.arange(0, PARTIALS)
                amax_bits = tl.max(magnitude_bits(tl.load(maxima + partial, partial < partials, 0)))
            else:
                amax_bits = tl.max(magnitude_bits(values))
            multiplier = multiplier_for(amax_bits, FP8_MAX, POWER_OF_TWO)

        # The conversions round to nearest even and saturate.
        if data is not None:
            data_rows = rows if SCALING == "tensor" or SCALING == "row" else padded_rows
            if ONE_SCALE:
                store_tile_scale(scale, multiplier, row_tile, col_tile, cols, SCALING)
            else:
                multiplier = line_multipliers(
                    values, maxima + cols if SCALING == "row" else None, scale, row, data_rows,
                    col_tile, 1, FP8_MAX, POWER_OF_TWO,
                )  # fmt: skip
            fp8 = (values * multiplier).to(data.dtype.element_ty)
            store_tile(data, fp8, row, col, data_rows, cols)
        if data_t is not None:
            if ONE_SCALE:
                store_tile_scale(scale_t, multiplier, col_tile, row_tile, padded_rows, SCALING)
            else:
                multiplier = line_multipliers(
                    values, maxima, scale_t, col, cols, row_tile, 0, FP8_MAX, POWER_OF_TWO
                )
            fp8 = (values * multiplier).to(data_t.dtype.element_ty)
            store_tile(data_t, tl.trans(fp8), col, row, cols, padded_rows)


def cast(
    x: Tensor,
    maxima: Tensor | None,
    dtype: torch.dtype,
    scaling: str,
    power_of_two: bool,
    plain: bool,
    transposed: bool,
) -> Layouts:
    layouts = empty_layouts(x, dtype, scaling, plain, transposed)
    _launch(x, maxima, None, layouts, dtype, scaling, power_of_two, None, False)
    return layouts


def cast_delayed(
    x: Tensor,
    slot: Tensor,
    record: bool,
    dtype: torch.dtype,
    power_of_two: bool,
    plain: bool,
    transposed: bool,
) -> tuple[Tensor, *Layouts]:
    layouts = empty_layouts(x, dtype, "tensor", plain, transposed)
    maxima = torch.zeros(2, dtype=torch.float32, device=x.device)
    _launch(x, maxima, slot, layouts, dtype, "tensor", power_of_two, "guess", False)
    _launch(x, maxima, slot, layouts, dtype, "tensor", power_of_two, "repair", record)
    return maxima, *layouts


def _launch(
    x: Tensor,
    maxima: Tensor | None,
    slot: Tensor | None,
    layouts: Layouts,
    dtype: torch.dtype,
    scaling: str,
    power_of_two: bool,
    stage: str | None,
    record: bool,
) -> None:
    rows, cols = x.shape
    tile = tiles.for_cast(scaling, layouts[2] is not None)
    programs = ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols)
    if stage == "repair":
        programs = min(programs, tiles.REPAIR_PROGRAMS)
    with torch.cuda.device_of(x):
        cast_kernel[(programs,)](
            x, maxima, slot, *layouts,
            rows, round_up(rows, ALIGNMENT), 0 if maxima is None else maxima.numel(), cols,
            *x.stride(), scaling, torch.finfo(dtype).max, power_of_two, stage, record,
            tile.rows, tile.cols, tile.group, tiles.AMAX_PROGRAMS,
            num_warps=tile.warps, maxnreg=tile.registers,
        )  # fmt: skip
