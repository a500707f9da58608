"""Finds the layers where fp8 costs a model the most."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_fp8.fusion.modules import Fusible
from lightning_fp8.health.result import Audit
from lightning_fp8.health.sensitivity import Sensitivity, most_sensitive
from lightning_fp8.nn.convert import judge_layers
from lightning_fp8.nn.linear import Fp8Layer
from lightning_fp8.nn.options import MIN_WIDTH, Options, check_budget
from lightning_fp8.nn.products import Plan
from lightning_fp8.nn.recipe import RECIPES, Recipe, resolve_recipe
from lightning_fp8.recompute.surroundings import RandomState, accelerators


def audit(
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: Callable[[Any, Any], Tensor],
    budget: float = 0.1,
    *,
    recipe: str | Recipe = "tensorwise",
    skip: str | Iterable[str] = (),
    emulate: bool = False,
    min_width: int = MIN_WIDTH,
    **recipe_changes: Any,
) -> Audit:
    """Scores each layer's fp8 error by its effect on the loss, with one backward for each batch.

    Weights, gradients, buffers and the random state stay as they were. The keywords are those of
    `convert`.

    Args:
        batches: A few thousand tokens in all are enough.
        loss_fn: `loss_fn(model, batch)` gives the loss.
        budget: The share of the fp8 layers' FLOPs that the result's `skip` may leave out.
    """
    options = Options.parse(resolve_recipe(recipe, **recipe_changes), skip, emulate, min_width)
    check_budget("budget", budget, options.recipe)
    layers = _layers_to_audit(model, options)
    if isinstance(batches, Mapping):
        raise TypeError("batches takes several batches, and this is one. Pass [batch].")
    recipes = {str(options.recipe): options.recipe} | RECIPES
    # Without a history, a recipe rounds as its plan says, so "delayed" is measured once.
    plans = {name: Plan.of(each, emulate) for name, each in recipes.items()}
    distinct = list(dict.fromkeys(plans.values()))
    device = next(next(iter(layers.values())).parameters()).device

    with torch.inference_mode(False), torch.enable_grad(), _undoing_side_effects(model):
        anchor = torch.zeros((), device=device, requires_grad=True)
        sensitivity = Sensitivity(layers, distinct, device, anchor)
        with _in_high_precision(model), sensitivity.measuring():
            for batch in batches:
                _backward(loss_fn(model, batch), anchor)
    if not sensitivity.has_scores:
        raise ValueError(
            "No gradient reached a layer. Pass at least one batch, compute the loss from the model "
            "that loss_fn is given, and checkpoint only with use_reentrant=False."
        )
    totals = sensitivity.take().cpu()
    if not totals.isfinite().all():
        raise ValueError("The loss or its gradient is inf or NaN without fp8. Check the batches.")
    flops, *scores = (dict(zip(layers, column, strict=True)) for column in totals.T.tolist())
    _drop_unmeasured(sensitivity, flops, scores)
    by_recipe = {name: scores[distinct.index(plan)] for name, plan in plans.items()}
    chosen = {name: most_sensitive(each, flops, budget) for name, each in by_recipe.items()}
    return Audit.of(flops, by_recipe, chosen, options.skip, budget)


def _layers_to_audit(model: nn.Module, options: Options) -> dict[str, nn.Module]:
    reasons = judge_layers(model, options, None)[0]
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("DDP would wait for gradients that never come. Audit model.module.")
    if any(isinstance(param, DTensor) for param in model.parameters()):
        raise ValueError("This model is sharded. Audit it before that, or use keep_sensitive=.")
    layers = {name: model.get_submodule(name) for name, why in reasons.items() if why is None}
    if not layers:
        causes = sorted({why.partition(":")[0] for why in reasons.values() if why})
        raise ValueError(
            f"No layer would run in fp8 ({'; '.join(causes) or 'there is no linear layer'}), so "
            "there is nothing to audit."
        )
    return layers


def _drop_unmeasured(
    sensitivity: Sensitivity, flops: dict[str, float], scores: list[dict[str, float]]
) -> None:
    """A score of 0 would pass for a finding."""
    without = (n for n, m in sensitivity.layers.items() if m in sensitivity.ran_without_gradient)
    if names := [name for name in without if not flops[name]]:
        for table in (flops, *scores):
            for name in names:
                del table[name]
        warnings.warn(
            f"{len(names)} layers, such as {names[0]}, ran without gradients and are not in the "
            "audit. If checkpointing is the cause, pass it use_reentrant=False.",
            stacklevel=3,
        )


def _backward(loss: Any, anchor: Tensor) -> None:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must return the loss, a tensor of one number, and not {found}.")
    if loss.requires_grad:
        torch.autograd.grad(loss, anchor, allow_unused=True)  # which touches no `.grad`


@contextlib.contextmanager
def _undoing_side_effects(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState(accelerators(model.parameters())).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            undo.callback(module._buffers.update, dict(module._buffers))
            for name, buffer in module._buffers.items():
                module._buffers[name] = None if buffer is None else buffer.clone()
        yield


@contextlib.contextmanager
def _in_high_precision(model: nn.Module) -> Iterator[None]:
    """A converted model keeps its settings and its amax history."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, Fp8Layer) and "forward" not in vars(module):
                vars(module)["forward"] = MethodType(module._original_class.forward, module)
                undo.callback(delattr, module, "forward")
            if isinstance(module, Fusible) and module.fp8_fuses:
                module.fp8_fuses = False
                undo.callback(setattr, module, "fp8_fuses", True)
        yield
