"""The backward of an activation between fp8 layers: from one read, all that their products take."""

from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.amax import measure
from lightning_fp8.kernels.gpu.cast import cast_tile, settle_guess, stages, tiles_to_repair
from lightning_fp8.kernels.gpu.producers import produce_gradients
from lightning_fp8.kernels.layout import (
    ALIGNMENT,
    BLOCK_SCALINGS,
    Source,
    Wanted,
    ceil_div,
    empty_layouts,
    round_up,
)


@triton.jit(do_not_specialize=["rows", "partials", "result_partials"])
def activation_gradients_kernel(
    x: tl.tensor, up: tl.tensor, grad: tl.tensor,
    maxima: tl.tensor, slot: tl.tensor, sums: tl.tensor,
    data: tl.tensor, scale: tl.tensor, data_t: tl.tensor, scale_t: tl.tensor,
    up_maxima: tl.tensor, up_slot: tl.tensor, up_sums: tl.tensor,
    up_data: tl.tensor, up_scale: tl.tensor, up_data_t: tl.tensor, up_scale_t: tl.tensor,
    result_maxima: tl.tensor, result_t: tl.tensor, result_scale_t: tl.tensor,
    rows: tl.tensor, padded_rows: tl.tensor, cols: tl.tensor,
    partials: tl.tensor, result_partials: tl.tensor,
    ACTIVATION: tl.constexpr, POWER_OF_TWO: tl.constexpr, STAGE: tl.constexpr,
    SCALING: tl.constexpr, FP8_MAX: tl.constexpr,
    RESULT_SCALING: tl.constexpr, RESULT_FP8_MAX: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, PARTIALS: tl.constexpr,
) -> None:  # fmt: skip
    col_tiles = tl.cdiv(cols, COLS)
    if STAGE == "repair":
        served = settle_guess(maxima, slot, True)
        if up is not None:
            served = served & settle_guess(up_maxima, up_slot, True)
        share = tiles_to_repair(served, tl.cdiv(rows, ROWS) * col_tiles)
    for step in range(share if STAGE == "repair" else 1):
        index = tl.program_id(0) + step * tl.num_programs(0)
        row_tile, col_tile = index // col_tiles, index % col_tiles
        row = row_tile * ROWS + tl.arange(0, ROWS)
        col = col_tile * COLS + tl.arange(0, COLS)
        values, up_values, result = produce_gradients(x, up, grad, row, col, rows, cols, ACTIVATION)
        cast_tile(
            values, maxima, slot, data, scale, data_t, scale_t, row_tile, col_tile, rows,
            padded_rows, partials, cols, SCALING, FP8_MAX, POWER_OF_TWO, STAGE, PARTIALS,
        )  # fmt: skip
        if sums is not None:
            tl.store(sums + row_tile * cols + col, tl.sum(values, 0), col < cols)
        if up is not None:
            cast_tile(
                up_values, up_maxima, up_slot, up_data, up_scale, up_data_t, up_scale_t, row_tile,
                col_tile, rows, padded_rows, partials, cols, SCALING, FP8_MAX, POWER_OF_TWO, STAGE,
                PARTIALS,
            )  # fmt: skip
        if up_sums is not None:
            tl.store(up_sums + row_tile * cols + col, tl.sum(up_values, 0), col < cols)
        if result_t is not None and STAGE != "repair":
            cast_tile(
                result, result_maxima, None, None, None, result_t, result_scale_t, row_tile,
                col_tile, rows, padded_rows, result_partials, cols, RESULT_SCALING, RESULT_FP8_MAX,
                POWER_OF_TWO, None, PARTIALS,
            )  # fmt: skip


def cast_activation_gradients(
    source: Source,
    grad: Tensor,
    slots: tuple[Tensor | None, Tensor | None],
    wanted: Wanted,
    with_sums: bool,
    result: Wanted,
    result_maxima: Tensor | None,
    power_of_two: bool,
) -> tuple[Tensor | None, ...]:
    x, tile = source.x, tiles.for_activation_gradients(wanted.scaling)
    (rows, cols), count = x.shape, 1 if source.up is None else 2
    maxima: tuple[Tensor | None, ...] = None, None
    if slots[0] is not None:
        maxima = x.new_zeros((2, 4), dtype=torch.float32).unbind()
    elif wanted.scaling not in BLOCK_SCALINGS:
        maxima = measure(source, wanted.scaling, grad)
    layouts = [empty_layouts(x, *wanted) if i < count else (None,) * 4 for i in range(2)]
    sums = [
        x.new_empty((ceil_div(rows, tile.rows), cols), dtype=torch.float32)
        if with_sums and i < count
        else None
        for i in range(2)
    ]
    result_layout = empty_layouts(x, *result)[2:]
    outputs = [(sums[0], *layouts[0]), (sums[1], *layouts[1]), result_layout]
    launches = [outputs]
    if wanted.scaling in BLOCK_SCALINGS:  # three results of a whole block would spill
        written = (one for one in outputs if any(tensor is not None for tensor in one))
        launches = [[o if o is one else (None,) * len(o) for o in outputs] for one in written]
    with torch.cuda.device_of(x):
        for (stage, programs), written_now in product(stages(x, tile, slots[0]), launches):
            activation_gradients_kernel[(programs,)](
                x, source.up, grad,
                maxima[0], slots[0], *written_now[0],
                maxima[1], slots[1], *written_now[1],
                result_maxima, *written_now[2], rows, round_up(rows, ALIGNMENT), cols,
                *(0 if each is None else len(each) for each in (maxima[0], result_maxima)),
                source.activation, power_of_two, stage,
                wanted.scaling, torch.finfo(wanted.dtype).max,
                result.scaling, torch.finfo(result.dtype).max,
                tile.rows, tile.cols, tiles.AMAX_PROGRAMS, num_warps=tile.warps,
            )  # fmt: skip
    totals = [None if partial is None else partial.sum(0) for partial in sums]
    return *layouts[0], totals[0], *layouts[1], totals[1], *result_layout
