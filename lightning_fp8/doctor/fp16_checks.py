"""The kernels behind `cast_fp16` and fp16 gradients."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_fp8.doctor import compare
from lightning_fp8.doctor.inputs import Check, Inputs, named
from lightning_fp8.kernels import fp16
from lightning_fp8.kernels.gpu import fp16 as gpu

EDGES = [0, 1e-8, 6e-8, 65504, 65519, 65520, 1e5, 3e38, math.inf, math.nan]
SEGMENTS = [2048, 4096], [5, 0, 2047, 1, 5000, 30]


def _values(inputs: Inputs, count: int) -> Tensor:
    """From too small for fp16 to too large, and last the edges of its range."""
    values = inputs.normal(count) * torch.logspace(-9, 9, count, device=inputs.device)
    values[-2 * len(EDGES) :] = torch.tensor([*EDGES, *(-edge for edge in EDGES)])
    return values


def saturate(inputs: Inputs) -> Iterator[str]:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for x in (_values(inputs, 4096).to(dtype), _values(inputs, 4100).to(dtype)[1:]):
            yield named(x)
            compare.equal(gpu.saturate(x), fp16.twin_saturate(x))


def segment_amax(inputs: Inputs) -> Iterator[str]:
    for sizes in SEGMENTS:
        yield f"segments of {sizes}"
        flat = _values(inputs, sum(sizes))
        compare.equal(gpu.segment_amax(flat, sizes), fp16.twin_segment_amax(flat, sizes))


def rescale(inputs: Inputs) -> Iterator[str]:
    narrowing, widening = (torch.float32, torch.float16, 100), (torch.float16, torch.float32, 3e38)
    for sizes in SEGMENTS:
        factors = 2.0 ** -torch.arange(len(sizes), device=inputs.device) / 3
        for dtype, target_dtype, bound in (narrowing, widening):
            yield f"segments of {sizes}, to {target_dtype}"
            source = _values(inputs, sum(sizes)).to(dtype)
            got, true = (torch.zeros_like(source, dtype=target_dtype) for _ in range(2))
            gpu.rescale(source.clone(), got, sizes, factors, bound)
            fp16.twin_rescale(source, true, sizes, factors, bound)
            # An inf may come out as either inf or NaN.
            compare.equal(*(each.where(each.isfinite(), math.nan) for each in (got, true)))


CHECKS: dict[str, Check] = {
    "fp16 cast": saturate,
    "fp16 segment amax": segment_amax,
    "fp16 rescale": rescale,
}
