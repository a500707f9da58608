"""The ceilings of a device, and how near each kernel comes to them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import device_milliseconds, milliseconds
from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import BLOCK_SCALINGS, SLOT_AMAX, SLOT_SIZE

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
LAYOUTS = {"both": (True, True), "plain": (True, False), "transposed": (False, True)}


class Kernel(NamedTuple):
    """A cast into some layouts, or with layouts="amax" the pass that comes before it."""

    scaling: str
    layouts: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.scaling}, {self.layouts}, {str(self.dtype).removeprefix('torch.')}"

    def bind(self, x: Tensor) -> Callable[[], object]:
        scaling = self.scaling
        if self.layouts == "amax":
            return partial(ops.amax, x, scaling, False)
        wanted = LAYOUTS[self.layouts]
        if scaling == "delayed":
            slot = torch.zeros(SLOT_SIZE, device=x.device)
            slot[SLOT_AMAX] = 16
            return partial(ops.cast_delayed, x, slot, True, E4M3, False, *wanted, False)
        maxima = None if scaling in BLOCK_SCALINGS else ops.amax(x, scaling, False)
        return partial(ops.cast, x, maxima, E4M3, scaling, False, *wanted, None, False)

    def terabytes_per_second(self, x: Tensor) -> float:
        moved = x.nbytes + x.numel() * sum(LAYOUTS.get(self.layouts, ()))
        return moved / device_milliseconds(self.bind(x), x.device.type) / 1e9


# Activations and gradients are cast into both layouts, and weights into one at a time.
KERNELS = [
    Kernel(scaling, layouts, dtype)
    for scaling, all_layouts in {
        "tensor": ("amax", "both", "plain", "transposed"),
        "delayed": ("both", "plain"),
        "row": ("amax", "both", "plain", "transposed"),
        "1x128": ("both",),
        "128x128": ("plain", "transposed"),
    }.items()
    for layouts in all_layouts
    for dtype in (BF16, FP32)
]


def bandwidths(device: str, shape: tuple[int, int]) -> Iterator[tuple[str, dict]]:
    inputs = {dtype: torch.randn(shape, device=device, dtype=dtype) for dtype in (BF16, FP32)}
    source = inputs[FP32]
    copy_call = partial(torch.empty_like(source).copy_, source)
    copy = 2 * source.nbytes / milliseconds({"copy": copy_call}, device)["copy"] / 1e9
    yield "copy", {"TB/s": copy}
    for kernel in KERNELS:
        rate = kernel.terabytes_per_second(inputs[kernel.dtype])
        yield str(kernel), {"TB/s": rate, "of copy": rate / copy}


def fp8_operand(x: Tensor, scaling: str) -> tuple[Tensor, Tensor, str]:
    return *Kernel(scaling, "plain", x.dtype).bind(x)()[:2], scaling


def product_rates(device: str, shape: tuple[int, int, int]) -> Iterator[tuple[str, dict]]:
    tokens, depth, cols = shape
    a, b = (torch.randn(rows, depth, device=device, dtype=BF16) for rows in (tokens, cols))
    calls = {"bf16": partial(torch.mm, a, b.T)}
    for first, second in [("tensor", "tensor"), ("row", "row")]:
        operands = *fp8_operand(a, first), *fp8_operand(b, second), None, tokens
        calls[first] = partial(ops.matmul, *operands, BF16, False, False)
        calls[f"{first}, fp32 output"] = partial(ops.matmul, *operands, FP32, False, False)
        calls[f"{first}, fast accumulation"] = partial(ops.matmul, *operands, BF16, True, False)
    for second in BLOCK_SCALINGS:
        operands = *fp8_operand(a, "1x128"), *fp8_operand(b, second), None
        calls[f"1x128 by {second}"] = partial(ops.matmul, *operands, tokens, BF16, False, False)
        if device == "cuda":
            from lightning_fp8.kernels.gpu.block_matmul import block_matmul

            calls[f"1x128 by {second}, Triton"] = partial(block_matmul, *operands, BF16)
    for name, time in milliseconds(calls, device).items():
        yield name, {"TFLOP/s": 2 * tokens * depth * cols / time / 1e9}
