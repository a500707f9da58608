"""The kernels and products behind an fp8 linear layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_fp8.doctor import compare
from lightning_fp8.doctor.inputs import ALIGNED, E4M3, E5M2, RAGGED, SCALINGS, Check, Inputs, named
from lightning_fp8.kernels import gpu, twins
from lightning_fp8.kernels.layout import BLOCK_SCALINGS, SLOT_SEEN, SLOT_SIZE, Source, Wanted

PAIRS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("row", "tensor"),
    ("tensor", "row"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    ("128x128", "1x128"),
]


def _matrices(inputs: Inputs) -> Iterator[tuple[str, Tensor]]:
    for shape in (ALIGNED, RAGGED, *inputs.large):
        yield "", inputs.matrix(*shape, torch.bfloat16)
    yield "", inputs.matrix(1, 272, torch.float16)
    yield ", column-major", inputs.matrix(144, 48, torch.bfloat16).T
    yield ", strided", inputs.matrix(66, 289)[::2, 1::2]
    yield ", all zero", inputs.matrix(*RAGGED).zero_()
    for value in (-torch.inf, torch.nan):
        x = inputs.matrix(*RAGGED)
        x[-1, 7] = value
        yield f", with {value}", x


def amax(inputs: Inputs) -> Iterator[str]:
    for note, x in _matrices(inputs):
        yield named(x) + note
        # The two share out the partial maxima differently.
        compare.equal(*(route.amax(Source(x), "tensor").max() for route in (gpu, twins)))
        compare.equal(*(route.amax(Source(x), "row") for route in (gpu, twins)))


def _cast(x: Tensor, wanted: Wanted, power_of_two: bool, maxima: Tensor | None = None) -> None:
    arguments = Source(x), maxima, None, False, wanted, power_of_two
    compare.layouts(gpu.cast(*arguments)[1:], twins.cast(*arguments)[1:], wanted.scaling)


def cast(scaling: str, inputs: Inputs) -> Iterator[str]:
    for note, x in _matrices(inputs):
        yield named(x) + note
        _cast(x, Wanted(E4M3, scaling, True, True), False)
    x = inputs.matrix(*RAGGED, torch.bfloat16)
    yield f"{named(x)}, to e5m2 with no transpose"
    _cast(x, Wanted(E5M2, scaling, True, False), False)
    yield f"{named(x)}, transposed with power-of-two scales"
    _cast(x, Wanted(E4M3, scaling, False, True), True)


def rounding(inputs: Inputs) -> Iterator[str]:
    bits = torch.arange(2**16, device=inputs.device).to(torch.int16)
    x = bits.view(torch.bfloat16).nan_to_num(0, 0, 0).view(256, 256)
    for dtype in (E4M3, E5M2):
        yield f"every finite bf16 value, to {dtype}"
        limit = torch.full((1,), torch.finfo(dtype).max, device=inputs.device)
        _cast(x, Wanted(dtype, "tensor", True, True), False, limit)


def delayed_cast(inputs: Inputs) -> Iterator[str]:
    for shape in (ALIGNED, RAGGED, *inputs.large):
        for headroom in (2, 0, 0.5, 100):  # only the first guess serves
            x, wanted = inputs.matrix(*shape, torch.bfloat16), Wanted(E4M3, "tensor", True, True)
            yield f"{named(x)}, remembering {headroom} times its amax"
            slot, true_slot = (inputs.slot(headroom * float(x.abs().max())) for _ in range(2))
            maxima, *got = gpu.cast(Source(x), None, slot, True, wanted, False)
            true_maxima, *true = twins.cast(Source(x), None, true_slot, True, wanted, False)
            compare.layouts(got, true, "tensor")
            compare.equal(maxima, true_maxima)
            compare.equal(slot, true_slot)


def history(inputs: Inputs) -> Iterator[str]:
    for length, margin in ((16, 1), (3, 2)):
        yield f"a history of {length}, with a margin of {margin}"
        slots, true_slots = torch.zeros(2, 4, SLOT_SIZE, device=inputs.device)
        past, true_past = torch.zeros(2, 4, length, device=inputs.device)
        steps = inputs.normal(9, 4).abs()
        steps[2, 0], steps[3, 1], steps[0, 2], steps[4, 3] = torch.inf, torch.nan, 0, 3e38
        for seen in steps:
            slots[:, SLOT_SEEN] = true_slots[:, SLOT_SEEN] = seen
            gpu.advance_history(slots, past, margin)
            twins.advance_history(true_slots, true_past, margin)
            compare.equal(slots, true_slots)
            compare.equal(past, true_past)


def transpose(inputs: Inputs) -> Iterator[str]:
    for shape in (ALIGNED, (16, 16), (144, 400)):
        data = inputs.normal(*shape).to(E4M3)
        yield named(data)
        compare.equal(*(route.transpose(data).view(torch.uint8) for route in (gpu, twins)))


def product(a_scaling: str, b_scaling: str, inputs: Inputs) -> Iterator[str]:
    def operand(rows: int, depth: int, dtype: torch.dtype, scaling: str) -> tuple[Any, Any, str]:
        # From the twin, so that a wrong cast does not fail the products too.
        source, wanted = Source(inputs.matrix(rows, depth)), Wanted(dtype, scaling, True, False)
        return *twins.cast(source, None, None, False, wanted, False)[1:3], scaling

    for rows, cols, depth, a_format, dtype, biased, fast in (
        (256, 128, 512, E4M3, torch.bfloat16, False, a_scaling not in BLOCK_SCALINGS),
        (1, 16, 16, E4M3, torch.bfloat16, True, False),
        (150, 272, 576, E4M3, torch.float32, True, False),
        (17, 144, 144, E4M3, torch.float16, True, False),
        (144, 48, 256, E5M2, torch.bfloat16, False, False),  # with blocks, in Triton on any GPU
    ):
        yield f"{rows}x{depth} {a_format} times {depth}x{cols}, to {dtype}"
        a, b = operand(rows, depth, a_format, a_scaling), operand(cols, depth, E4M3, b_scaling)
        bias = 10 * inputs.normal(cols, dtype=dtype) if biased else None
        got = gpu.matmul(*a, *b, bias, dtype, fast)
        true = twins.matmul(*a, *b, bias, torch.float32, fast)
        compare.within(got[:rows], true[:rows], compare.PRODUCT_DECIBELS)


CHECKS: dict[str, Check] = {
    "amax": amax,
    **{f"cast, {scaling}": partial(cast, scaling) for scaling in SCALINGS},
    "cast, delayed": delayed_cast,
    "cast, rounding": rounding,
    "amax history": history,
    "transpose": transpose,
    **{f"product, {a} by {b}": partial(product, a, b) for a, b in PAIRS},
}
