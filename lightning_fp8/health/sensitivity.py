"""Measures how far each layer's fp8 rounding would move the loss, in a high-precision pass.

To first order, an error `e` in a layer's output moves the loss by `gradient · e`. The score is the
sum of that product's squares over the tokens, which grows as the predictions' divergence does.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_fp8.nn import products
from lightning_fp8.nn.products import Plan


class Sensitivity:
    """With an `anchor` that requires a gradient, frozen layers get one too, and are scored.

    A real training step has none, or it would keep a graph where the user's code expects none.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        plans: Sequence[Plan],
        device: torch.device,
        anchor: Tensor | None = None,
    ) -> None:
        self.layers, self._plans = layers, plans
        self._totals = torch.zeros(len(layers), 1 + len(plans), dtype=torch.float64, device=device)
        self.has_scores = self._is_measuring = False
        self._anchor = anchor
        self.ran_without_gradient: set[nn.Module] = set()

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Put it around forward and backward."""
        with contextlib.ExitStack() as undo:
            if not self._is_measuring:
                self._is_measuring = True
                undo.callback(setattr, self, "_is_measuring", False)
                undo.enter_context(torch.compiler.set_stance("force_eager"))  # it misses new hooks
                for index, layer in enumerate(self.layers.values()):
                    tap = partial(self._after_forward, index)
                    undo.enter_context(layer.register_forward_pre_hook(_cast_as_autocast_would))
                    undo.enter_context(
                        layer.register_forward_hook(tap, prepend=True, with_kwargs=True)
                    )
            yield

    def take(self) -> Tensor:
        """A row for each layer: its FLOPs since the last call, then its score under each plan."""
        totals, self._totals, self.has_scores = self._totals, torch.zeros_like(self._totals), False
        return totals

    def _after_forward(
        self, index: int, layer: Any, args: tuple, kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        (x,) = (*args, *kwargs.values())
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        if not torch.is_grad_enabled() or (self._anchor is None and not output.requires_grad):
            self.ran_without_gradient.add(layer)
            return output
        if not x.numel():
            return output
        return _Tap.apply(output, self._anchor, x.detach(), weight, partial(self._score, index))

    def _score(self, index: int, x: Tensor, weight: Tensor, grad: Tensor) -> None:
        x, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1]).float()
        self.has_scores = True
        self._totals[index, 0] += 2 * len(x) * weight.numel()
        with torch.autocast(x.device.type, enabled=False):
            true = F.linear(x.float(), weight.float())
        for column, plan in enumerate(self._plans, start=1):
            a, b = (
                products.quantize(operand, name, plan, None, None, False, True, False)[1:3]
                for operand, name in ((x, "input"), (weight, "weight"))
            )
            rounded = products.output_product(a, b, None, len(x), torch.float32, plan)
            effects = rounded.sub_(true).mul_(grad).sum(1).double()
            self._totals[index, column] += effects.square().sum().to(self._totals.device)


def _cast_as_autocast_would(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """So that the layer and the tap save one copy of the input between them."""
    return tuple(
        x.to(torch.get_autocast_dtype(x.device.type))
        if torch.is_autocast_enabled(x.device.type)
        else x
        for x in args
    )


class _Tap(torch.autograd.Function):
    """Saves through autograd, so that recomputation and sharding treat it as they do the layer."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, anchor: Tensor | None, x: Tensor, weight: Tensor, score: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.score = score
        return output.clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            ctx.score(*ctx.saved_tensors, grad)
        return grad, None, None, None, None


def most_sensitive(
    scores: Mapping[str, float], flops: Mapping[str, float], budget: float
) -> list[str]:
    """The layers with the highest score for their FLOPs, up to `budget` of all the FLOPs."""
    chosen, room = [], budget * sum(flops.values()) * (1 + 1e-9)
    scored = (name for name in scores if scores[name] > 0 and flops[name] > 0)
    for name in sorted(scored, key=lambda name: -scores[name] / flops[name]):
        if flops[name] <= room:
            room -= flops[name]
            chosen.append(name)
    return chosen
