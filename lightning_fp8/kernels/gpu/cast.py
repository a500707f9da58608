"""Scales a matrix and casts it to fp8, writing both layouts from one read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import layout, tiles
from lightning_fp8.kernels.gpu.amax import amax as measure_amax
from lightning_fp8.kernels.gpu.common import (
    INF_BITS,
    SLOT_AMAX,
    SLOT_SEEN,
    as_float,
    grouped_tile,
    is_column_major,
    magnitude_bits,
    raise_to,
    square_scale_stride,
    store_tile,
)
from lightning_fp8.kernels.gpu.producers import produce
from lightning_fp8.kernels.layout import (
    ALIGNMENT,
    BLOCK_SCALINGS,
    Layouts,
    Source,
    Wanted,
    ceil_div,
    empty_layouts,
    round_up,
)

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
        # A row's last tile fills its padding too, so that the scales are finite if the data is.
        stride, places = square_scale_stride(cols), col_tile + tl.arange(0, 4)
        is_last = col_tile == tl.cdiv(cols, 128) - 1
        own = (places == col_tile) | (is_last & (places < stride))
        tl.store(scale + row_tile * stride + places, tl.div_rn(1.0, multiplier), own)


@triton.jit
def remembered_amax_serves(maxima: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether it suits the true amax in `maxima[0]`, and the amax to use."""
    true, remembered = tl.load(maxima), tl.load(slot + SLOT_AMAX)
    served = (true <= remembered) & (remembered <= true * WIDEST_HEADROOM)
    return served, tl.where(served, remembered, true)


@triton.jit
def settle_guess(maxima: tl.tensor, slot: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """Whether the guess served. It puts the amax to use in `maxima[1]`."""
    served, amax = remembered_amax_serves(maxima, slot)
    if tl.program_id(0) == 0:
        tl.store(maxima + 1, amax)
        if RECORD:
            raise_to(slot + SLOT_SEEN, magnitude_bits(tl.load(maxima)), None)
    return served


@triton.jit
def tiles_to_repair(served: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """Few programs have many tiles each, so that having nothing to repair costs little."""
    return tl.where(served, 0, tl.cdiv(tile_count - tl.program_id(0), tl.num_programs(0)))


@triton.jit
def cast_tile(
    values: tl.tensor,
    maxima: tl.tensor,
    slot: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    data_t: tl.tensor,
    scale_t: tl.tensor,
    row_tile: tl.tensor,
    col_tile: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    partials: tl.tensor,
    cols: tl.tensor,
    SCALING: tl.constexpr,
    FP8_MAX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    STAGE: tl.constexpr,
    PARTIALS: tl.constexpr,
) -> None:
    """Delayed scaling runs two stages: "guess" with the slot's amax, then "repair" if it missed."""
    ONE_SCALE: tl.constexpr = SCALING == "tensor" or SCALING == "128x128"
    row = row_tile * values.shape[0] + tl.arange(0, values.shape[0])
    col = col_tile * values.shape[1] + tl.arange(0, values.shape[1])
    if ONE_SCALE:
        if STAGE == "guess":
            raise_to(maxima, tl.max(magnitude_bits(values)), None)
            amax_bits = magnitude_bits(tl.load(slot + SLOT_AMAX))
        elif STAGE == "repair":
            _, amax = remembered_amax_serves(maxima, slot)
            amax_bits = magnitude_bits(amax)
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


@triton.jit(do_not_specialize=["rows", "partials"])
def cast_kernel(
    x: tl.tensor,
    up: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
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
    ACTIVATION: tl.constexpr,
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
    row_tiles, col_tiles = tl.cdiv(rows, ROWS), tl.cdiv(cols, COLS)
    if STAGE == "repair":
        share = tiles_to_repair(settle_guess(maxima, slot, RECORD), row_tiles * col_tiles)
    for step in range(share if STAGE == "repair" else 1):
        index = tl.program_id(0) + step * tl.num_programs(0)
        row_tile, col_tile = grouped_tile(index, row_tiles, col_tiles, GROUP)
        row = row_tile * ROWS + tl.arange(0, ROWS)
        col = col_tile * COLS + tl.arange(0, COLS)
        values = produce(
            x,
            up,
            mean,
            rstd,
            weight,
            bias,
            row,
            col,
            rows,
            cols,
            row_stride,
            col_stride,
            ACTIVATION,
        )
        cast_tile(
            values, maxima, slot, data, scale, data_t, scale_t, row_tile, col_tile, rows,
            padded_rows, partials, cols, SCALING, FP8_MAX, POWER_OF_TWO, STAGE, PARTIALS,
        )  # fmt: skip


def cast(
    source: Source,
    maxima: Tensor | None,
    slot: Tensor | None,
    record: bool,
    wanted: Wanted,
    power_of_two: bool,
) -> tuple[Tensor | None, *Layouts]:
    x, measured, (dtype, scaling, _, transposed) = source.x, None, wanted
    if slot is not None:
        maxima = measured = torch.zeros(2, dtype=torch.float32, device=x.device)
    elif maxima is None and scaling not in BLOCK_SCALINGS:
        maxima = measured = measure_amax(source, scaling)
    layouts = written = empty_layouts(x, *wanted)
    if scaling != "row" and is_column_major(x):
        source, written, transposed = Source(x := x.T), layouts[2:] + layouts[:2], wanted.plain
    rows, cols = x.shape
    tile = tiles.for_cast(
        scaling, transposed, source.activation is not None or source.rstd is not None
    )
    with torch.cuda.device_of(x):
        for stage, programs in stages(x, tile, slot):
            cast_kernel[(programs,)](
                *source[:-1], maxima, slot, *written,
                rows, round_up(rows, ALIGNMENT), 0 if maxima is None else maxima.numel(), cols,
                *x.stride(), source.activation, scaling, torch.finfo(dtype).max, power_of_two,
                stage, record and stage == "repair", tile.rows, tile.cols, tile.group,
                tiles.AMAX_PROGRAMS, num_warps=tile.warps, maxnreg=tile.registers,
            )  # fmt: skip
    return measured, *layouts


def stages(x: Tensor, tile: tiles.Tile, slot: Tensor | None) -> list[tuple[str | None, int]]:
    """Each launch's stage, and its number of programs."""
    count = ceil_div(x.shape[0], tile.rows) * ceil_div(x.shape[1], tile.cols)
    if slot is None:
        return [(None, count)]
    return [("guess", count), ("repair", min(count, tiles.REPAIR_PROGRAMS))]
