"""Compares what a cast was given with the fp8 values that it wrote."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_fp8.kernels.layout import BLOCK, Layouts, ceil_div

# Gives some rows of a matrix, for a slice or for indices. A fused cast never stores the whole.
Rows = Callable[[Any], Tensor]

SAMPLE_ELEMENTS = 1 << 18
_CHUNK_ELEMENTS = 1 << 24
# An amax, and then five sums.
TALLY_SIZE = 6
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
_HIGHEST_DECIBELS = 100
_ALL = 1 << 62
_SHARING_A_SCALE = {
    "tensor": (_ALL, _ALL),
    "row": (1, _ALL),
    "1x128": (1, BLOCK),
    "128x128": (BLOCK, BLOCK),
}


def tally(
    values: Rows, shape: torch.Size, layouts: Layouts, scaling: str, first_row: int = 0
) -> Tensor:
    """The amax of all values, and the sums over a sample of the rows.

    `values` may be a part of the cast matrix, which starts at `first_row`.
    """
    rows, cols = shape
    step = ceil_div(_CHUNK_ELEMENTS, cols)
    extremes = [e for at in range(0, rows, step) for e in values(slice(at, at + step)).aminmax()]
    is_plain = layouts[0] is not None
    data, scale = layouts[:2] if is_plain else layouts[2:]
    assert data is not None
    assert scale is not None

    sample = _sample(rows, ceil_div(SAMPLE_ELEMENTS, cols), extremes[0].device)
    true = values(sample).to(data.device, torch.float64)
    place = sample.to(data.device)[:, None] + first_row, torch.arange(cols, device=data.device)
    row, col = place if is_plain else place[::-1]
    fp8 = data.view(torch.uint8)[row, col].view(data.dtype).double()
    height, width = _SHARING_A_SCALE[scaling]
    scales = scale[row // height, col // width].double()
    # A scale is rounded, so the largest value itself can be just over the limit.
    limit = scales * (torch.finfo(data.dtype).max * (1 + 2**-10))
    sums = (
        true != 0,
        (true != 0) & (fp8 == 0),
        (true.abs() > limit) | true.isinf(),
        true.square(),
        (fp8 * scales - true).square(),
    )
    amax = torch.stack(extremes).abs().amax().to(true)
    return torch.stack([amax, *(each.sum(dtype=torch.float64) for each in sums)])


def _sample(rows: int, count: int, device: torch.device) -> Tensor:
    """Spread over the batch with no period, or every row could be a sequence's first token."""
    stride = int(rows * _GOLDEN_SHARE)
    while math.gcd(stride, rows) != 1:
        stride += 1
    return torch.arange(min(count, rows), device=device) * stride % rows


def merged(tallies: Tensor) -> Tensor:
    """Joins tallies along the first axis."""
    return torch.cat([tallies[..., :1].amax(0), tallies[..., 1:].sum(0)], -1)


def figures(tallied: list[float]) -> dict[str, float]:
    """Shares are of the values that are not zero."""
    amax, count, flushed, saturated, signal, noise = tallied
    if not count:
        return {"amax": amax}
    ratio = math.log10(signal / noise) if 0 < noise < math.inf else math.nan if noise else math.inf
    return {
        "amax": amax,
        "flushed": flushed / count,
        "saturated": saturated / count,
        "snr_db": min(10 * ratio, _HIGHEST_DECIBELS),
    }
