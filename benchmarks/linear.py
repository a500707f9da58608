"""Forward and backward of one linear layer with bf16 weights and no bias."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks.peers import compile_if_named, convert_torchao, recipe_of
from benchmarks.timing import milliseconds
from lightning_fp8 import convert


class OneLinear(nn.Module):
    def __init__(self, x: Tensor, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(x.shape[1], out_features, False, x.device, x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x)


def step_of(contender: str, x: Tensor, grad: Tensor) -> Callable[[], object]:
    device, recipe = x.device.type, recipe_of(contender)
    model = OneLinear(x, grad.shape[1])
    if contender.startswith("torchao"):
        convert_torchao(model, recipe, emulate=device == "cpu")
    elif recipe != "bf16":
        convert(model, recipe, min_width=0)
    compile_if_named(contender, model, device)

    def step() -> object:
        return torch.autograd.grad(model(x), (x, model.linear.weight), grad)

    step()
    torch.optim.SGD(model.parameters(), lr=0).step()  # gives delayed scaling its history
    return step


def linear_times(
    device: str, shapes: list[tuple[int, int, int]], contenders: list[str]
) -> Iterator[tuple[str, dict]]:
    """Shapes are tokens, input features and output features."""
    for tokens, *widths in shapes:
        torch.compiler.reset()
        x, grad = (torch.randn(tokens, n, device=device, dtype=torch.bfloat16) for n in widths)
        steps = {name: step_of(name, x.requires_grad_(), grad) for name in contenders}
        yield " x ".join(map(str, (tokens, *widths))), milliseconds(steps, device)
