"""How close a kernel must come to its twin. Each function raises AssertionError if it does not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fp8.kernels import devices, twins
from lightning_fp8.kernels.layout import BLOCK, ceil_div

PRODUCT_DECIBELS = 48
# A fused kernel's arithmetic differs in the last bits, which a narrow result can round either way.
FUSED_DECIBELS, FUSED_FP32_DECIBELS = 45, 80
# sm_89 converts to fp8 through fp16, and so rounds a few values twice.
ROUNDED_TWICE = 0.02


def equal(got: Tensor | None, true: Tensor | None) -> None:
    torch.testing.assert_close(got, true, rtol=0, atol=0, equal_nan=True)


def within(got: Tensor, true: Tensor, floor: float) -> None:
    _require(got.shape == true.shape, f"Its shape is {got.shape}, and not {true.shape}.")
    noise = (got.double() - true.double()).norm()
    decibels = float(20 * torch.log10(true.double().norm() / noise))
    _require(decibels > floor, f"It agrees with its twin to {decibels:.1f} dB, and needs {floor}.")


def close(got: Tensor | None, true: Tensor | None) -> None:
    if got is None or true is None or not true.any():
        return equal(got, true)
    _require(got.dtype == true.dtype, f"It is {got.dtype}, and not {true.dtype}.")
    within(got, true, FUSED_FP32_DECIBELS if true.dtype == torch.float32 else FUSED_DECIBELS)


def layouts(got: Sequence[Any], true: Sequence[Any], scaling: str, fused: bool = False) -> None:
    """Each holds the data and the scale of one layout after another."""
    same: Callable[[Any, Any], None] = close if fused else equal
    for data, scale, true_data, true_scale in zip(
        got[::2], got[1::2], true[::2], true[1::2], strict=True
    ):
        if data is None or true_data is None:
            equal(data, true_data)
            continue
        blocks = ceil_div(data.shape[1], BLOCK)  # later columns are padding that nothing reads
        same(scale[:, :blocks], true_scale[:, :blocks])
        if devices.capability(data.device) == (8, 9):
            _few_are_one_step_off(data, true_data)
        elif fused:
            values = twins.dequantize(data, scale, scaling)
            within(values, twins.dequantize(true_data, true_scale, scaling), FUSED_DECIBELS)
        else:
            equal(data.float(), true_data.float())


def _few_are_one_step_off(got: Tensor, true: Tensor) -> None:
    def steps(data: Tensor) -> Tensor:
        """From zero, with every NaN far from all numbers."""
        raw = data.view(torch.int8).int()
        return torch.where(raw < 0, -(raw & 0x7F), raw).masked_fill(data.float().isnan(), 999)

    distance = (steps(got) - steps(true)).abs()
    share, furthest = float((distance > 0).float().mean()), int(distance.max())
    _require(
        share < ROUNDED_TWICE and furthest <= 1,
        f"{share:.2%} of its bytes differ from its twin's, by up to {furthest} steps.",
    )


def _require(condition: bool, message: str) -> None:
    if not condition:  # not `assert`, which `python -O` would turn into a pass
        raise AssertionError(message)
