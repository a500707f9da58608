"""Gets along with the checkpointing and the key-value caches of Hugging Face and timm models."""

import inspect
from typing import Any

import torch
from torch import nn

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
# With `position_ids`, having no cache makes Hugging Face look for packed sequences.
_KEEP_CACHE = ("use_cache", "cache", "past_key_values", "cache_params", "position_ids")


def stop_own_checkpointing(module: nn.Module) -> None:
    for flag in _CHECKPOINTING_FLAGS:
        if getattr(module, flag, None) is True:
            setattr(module, flag, False)


def makes_cache(module: nn.Module) -> bool:
    is_pretrained = any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
    return is_pretrained and "use_cache" in inspect.signature(module.forward).parameters


def skip_unasked_cache(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A pre-hook. The cache would hold every layer's keys and values to the end of the step."""
    is_training = module.training and torch.is_grad_enabled()
    if is_training and len(args) <= 1 and all(kwargs.get(name) is None for name in _KEEP_CACHE):
        return args, {**kwargs, "use_cache": False}
    return None
