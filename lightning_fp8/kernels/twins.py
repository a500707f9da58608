"""Plain PyTorch twins of the kernels: the emulation, and the oracle that the tests compare with."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_fp8.kernels.layout import (
    BLOCK,
    BLOCK_SCALINGS,
    SLOT_AMAX,
    SLOT_CURSOR,
    SLOT_SEEN,
    SMALLEST_AMAX,
    WIDEST_HEADROOM,
    Layouts,
    Source,
    Wanted,
    ceil_div,
    empty_amax,
    empty_layouts,
)

_EXPONENT_BITS = 0x7F800000
GELUS: dict[str | None, str] = {"gelu": "none", "gelu_tanh": "tanh"}


def produce(source: Source) -> Tensor:
    x, up, mean, rstd, weight, bias, activation = source
    if activation is not None:
        x = (
            F.silu(x.float())
            if activation == "silu"
            else F.gelu(x.float(), approximate=GELUS[activation])
        )
        return x if up is None else x.mul_(up)
    if rstd is not None:
        x = (x if mean is None else x - mean[:, None]) * rstd[:, None]
        x = x if weight is None else x.mul_(weight)
        return x if bias is None else x.add_(bias)
    return x


def amax(source: Source, scaling: str) -> Tensor:
    x = produce(source)
    maxima = empty_amax(x, scaling)
    if scaling == "row":
        magnitudes = x.abs()
        return maxima.copy_(torch.cat([magnitudes.amax(axis).float() for axis in (0, 1)]))
    return maxima.copy_(_largest_magnitude(x))


def cast(
    source: Source,
    maxima: Tensor | None,
    slot: Tensor | None,
    record: bool,
    wanted: Wanted,
    power_of_two: bool,
) -> tuple[Tensor | None, *Layouts]:
    x, measured, scaling = produce(source), None, wanted.scaling
    if slot is not None:
        true = _largest_magnitude(x)
        maxima = measured = torch.stack([true, delayed_amax(true, slot[SLOT_AMAX])])
        if record:
            # Through `.data`, as the kernel does not bump the version either.
            slot.data[SLOT_SEEN] = slot[SLOT_SEEN].maximum(true)
    elif maxima is None and scaling not in BLOCK_SCALINGS:
        maxima = measured = amax(Source(x), scaling)
    layouts = data, scale, data_t, scale_t = empty_layouts(x, *wanted)
    row_amax = col_amax = None
    if maxima is not None and scaling == "tensor":
        row_amax = col_amax = maxima.amax()
    elif maxima is not None:
        col_amax, row_amax = maxima[:, None].split_with_sizes([x.shape[1], x.shape[0]])
    if data is not None and scale is not None:
        _fill(data, scale, x, row_amax, scaling, power_of_two)
    if data_t is not None and scale_t is not None:
        _fill(data_t, scale_t, x.T, col_amax, scaling, power_of_two)
    return measured, *layouts


def delayed_amax(true: Tensor, remembered: Tensor) -> Tensor:
    """The amax that delayed scaling casts with."""
    return remembered.where((true <= remembered) & (remembered <= true * WIDEST_HEADROOM), true)


def transpose(data: Tensor) -> Tensor:
    return data.view(torch.uint8).T.contiguous().view(data.dtype)


def matmul(
    a: Tensor,
    a_scale: Tensor,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor,
    b_scaling: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    """Always accumulates in fp32: the tensor cores' shorter accumulator is not emulated."""
    with torch.autocast(a.device.type, enabled=False):
        product = dequantize(a, a_scale, a_scaling) @ dequantize(b, b_scale, b_scaling).T
    return (product if bias is None else product.add_(bias)).to(dtype)


def advance_history(slots: Tensor, history: Tensor, margin: int) -> None:
    slots = slots.data
    seen, cursor = slots[:, SLOT_SEEN], slots[:, SLOT_CURSOR]
    usable = (seen > 0) & seen.isfinite()
    oldest = torch.arange(history.shape[1], device=history.device) == cursor[:, None]
    history.copy_(torch.where(usable[:, None] & oldest, seen[:, None], history))
    largest = (history.amax(1) * 2.0**margin).clamp(max=torch.finfo(torch.float32).max)
    slots[:, SLOT_AMAX] = largest.where(usable, slots[:, SLOT_AMAX])
    cursor.add_(usable).remainder_(history.shape[1])
    seen.zero_()


def dequantize(data: Tensor, scale: Tensor, scaling: str) -> Tensor:
    # A table of all 256 values is several times faster on a CPU than torch's conversion.
    table = torch.arange(256, dtype=torch.uint8, device=data.device).view(data.dtype).float()
    values = table.index_select(0, data.view(torch.uint8).flatten().int()).view(data.shape)
    return values.mul_(_spread(scale, scaling, data.shape))


def _largest_magnitude(x: Tensor) -> Tensor:
    return x.amax().abs().maximum(x.amin().abs()).float()


def _fill(
    data: Tensor, scale: Tensor, x: Tensor, amax: Tensor | None, scaling: str, power_of_two: bool
) -> None:
    if x.shape != data.shape:
        x = F.pad(x, (0, data.shape[1] - x.shape[1], 0, data.shape[0] - x.shape[0]))
    if amax is None:
        amax = _block_amax(x, BLOCK if scaling == "128x128" else 1, scale.shape[1])
    limit = torch.finfo(data.dtype).max
    # `limit / tensor` would multiply by a rounded reciprocal.
    multiplier = torch.full_like(amax, limit).div_(amax.clamp(min=SMALLEST_AMAX))
    if power_of_two:
        exponent = (multiplier.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        multiplier = multiplier.where(multiplier.isnan(), exponent)
    scale.copy_(multiplier.reciprocal())
    scaled = x.to(torch.float32, copy=True).mul_(_spread(multiplier, scaling, x.shape))
    # torch's own cast does not saturate in every version.
    data.copy_(scaled.clamp_(-limit, limit).to(data.dtype))


def _block_amax(x: Tensor, height: int, col_blocks: int) -> Tensor:
    rows, cols = x.shape
    row_blocks = ceil_div(rows, height)
    padded = F.pad(x.abs(), (0, col_blocks * BLOCK - cols, 0, row_blocks * height - rows))
    return padded.reshape(row_blocks, height, col_blocks, BLOCK).amax((1, 3)).float()


def _spread(scale: Tensor, scaling: str, shape: torch.Size) -> Tensor:
    """Scales in a shape that broadcasts against their matrix."""
    if scaling in ("tensor", "row"):
        return scale
    if scaling == "128x128":
        scale = scale.repeat_interleave(BLOCK, 0)
    return scale.repeat_interleave(BLOCK, 1)[: shape[0], : shape[1]]
