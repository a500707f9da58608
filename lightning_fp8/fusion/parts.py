"""Recognises the modules that a fused one can stand in for, without calling them.

Hooks and adapters can be added at any time, so the checks run on each call as well.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from lightning_fp8.fusion.function import Norm
from lightning_fp8.kernels.tiles import WIDEST_NORM
from lightning_fp8.nn.linear import Fp8Layer

HOOKED = "hooks: a module in it has hooks or a forward of its own"
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_ACTIVATION_HOMES = ("torch.nn.modules.activation", "transformers.activations")


def activation_kind(module: Any) -> str | None:
    cls = type(module)
    if cls is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return _ACTIVATIONS.get(cls.__name__) if cls.__module__ in _ACTIVATION_HOMES else None


def norm_kind(module: Any) -> str | None:
    """Hugging Face's norms say theirs, once `families` has given them a fused class."""
    cls = type(module)
    kind = (
        "layer"
        if cls is nn.LayerNorm
        else "rms"
        if cls is nn.RMSNorm
        else getattr(cls, "kind_of_norm", None)
    )
    if kind is None:
        return None
    shape = _norm_shape(module)
    return kind if len(shape) == 1 and shape[0] <= WIDEST_NORM else None


def _norm_shape(module: Any) -> tuple[int, ...]:
    return module.normalized_shape if module.weight is None else module.weight.shape


def norm_operands(module: Any) -> Norm:
    kind, (width,) = norm_kind(module), _norm_shape(module)
    if kind == "layer":
        return Norm(width, module.weight, module.bias, module.eps, True)
    if kind == "llama":
        return Norm(width, module.weight, None, module.variance_epsilon, False)
    weight = module.weight.float() + 1 if kind == "gemma" else module.weight
    eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    return Norm(width, weight, None, eps, False)


def is_watched(module: nn.Module) -> bool:
    """Whether calling it does more than run its class's `forward`."""
    for hook in module._forward_hooks.values():
        # Hugging Face leaves these on each attention for good, to take its weights when asked.
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            return True
    return bool(
        module._forward_pre_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
    )


def _all_are_watched() -> bool:
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def obstacle(layers: Iterable[Any], norm: Any = None, activation: Any = None) -> str | None:
    """Why these cannot run as one, if they cannot."""
    plan = None
    for layer in layers:
        if not isinstance(layer, Fp8Layer):
            return "unconverted: a layer in it has LoRA or stays in high precision"
        if plan is not None and layer.fp8_plan != plan:
            return "recipe: its layers have different ones"
        if is_watched(layer):
            return HOOKED
        plan = layer.fp8_plan
    if plan is not None and plan.high_precision is not None:
        return "recipe: one product stays in high precision"
    if norm is not None and norm_kind(norm) is None:
        return f"unknown norm: {type(norm).__name__}"
    if activation is not None and activation_kind(activation) is None:
        return f"unknown activation: {type(activation).__name__}"
    for part in (norm, activation):
        if part is not None and is_watched(part):
            return HOOKED
    return HOOKED if _all_are_watched() else None
