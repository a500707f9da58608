"""Times one linear layer under each recipe, against bf16."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_fp8.doctor.timing import milliseconds
from lightning_fp8.nn.convert import convert
from lightning_fp8.nn.recipe import RECIPES

# Tokens and features.
SHAPES = {"cuda": (16384, 4096), "cpu": (128, 256)}


def time_linear(device: torch.device) -> tuple[str, dict[str, str]]:
    """A title, and a line for each contender."""
    tokens, width = SHAPES[device.type]
    x, grad = (torch.randn(tokens, width, device=device, dtype=torch.bfloat16) for _ in range(2))
    steps = {name: _step(name, x.requires_grad_(), grad) for name in ("bf16", *RECIPES)}
    times = milliseconds(steps, device.type)
    title = f"Forward and backward of a {width}x{width} linear on {tokens} tokens"
    if device.type == "cpu":
        title += " (emulated: this says nothing about a GPU)"
    return title, {
        name: f"{time:8.2f} ms  {times['bf16'] / time:5.2f}x the speed of bf16"
        for name, time in times.items()
    }


def _step(name: str, x: Tensor, grad: Tensor) -> Callable[[], object]:
    layer = nn.Linear(x.shape[1], grad.shape[1], False, x.device, x.dtype)
    if name in RECIPES:
        convert(layer, name, min_width=0)

    def step() -> object:
        return torch.autograd.grad(layer(x), (x, layer.weight), grad)

    step()
    torch.optim.SGD(layer.parameters(), lr=0).step()  # gives delayed scaling its history
    return step
