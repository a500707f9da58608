"""Gets along with the checkpointing and the key-value caches of Hugging Face and timm models."""

import inspect
from typing import Any

import torch
from torch import nn

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
_KEEP_CACHE = ("use_cache", "cache", "past_key_values", "cache_params")


def stop_own_checkpointing(module: nn.Module) -> None:
    for flag in _CHECKPOINTING_FLAGS:
        if getattr(module, flag, None) is True and not _leaves_it_to_layers(module, flag):
            setattr(module, flag, False)


def _leaves_it_to_layers(module: nn.Module, flag: str) -> bool:
    """Such a model's own flag only turns its cache off, which packed sequences rely on."""
    parts = (part for part in module.modules() if not _is_pretrained(part))
    return _is_pretrained(module) and any(hasattr(part, flag) for part in parts)


def _is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def makes_cache(module: nn.Module) -> bool:
    return _is_pretrained(module) and "use_cache" in inspect.signature(module.forward).parameters


def skip_unasked_cache(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A pre-hook. The cache would hold every layer's keys and values to the end of the step."""
    is_training = module.training and torch.is_grad_enabled()
    is_asked = len(args) > 1 or any(kwargs.get(name) is not None for name in _KEEP_CACHE)
    # With positions, no mask and no cache, Hugging Face masks packed sequences from each other.
    would_pack = kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None
    if is_training and not (is_asked or would_pack):
        return args, {**kwargs, "use_cache": False}
    return None
