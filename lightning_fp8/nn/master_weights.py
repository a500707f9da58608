"""Gives a model that was loaded in 16 bits its fp32 master weights."""

import torch
from torch import Tensor, nn

_HALF_DTYPES = (torch.bfloat16, torch.float16)


def upcast_to_fp32(model: nn.Module) -> set[str]:
    """Upcasts in place, and returns the names of the tensors that it changed.

    Frozen matrices, such as the base of a LoRA model, keep their dtype: no update is lost in them.
    """
    changed: set[Tensor] = set()
    for module in model.modules():
        params = [p for p in module.parameters(recurse=False) if p.requires_grad or p.ndim < 2]
        if any(param.dtype in _HALF_DTYPES for param in params):
            # Operators such as batch norm want their statistics in the dtype of their weights.
            for tensor in (*params, *module.buffers(recurse=False)):
                if tensor.dtype in _HALF_DTYPES:
                    tensor.grad = None
                    tensor.data = tensor.data.float()
                    changed.add(tensor)
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name for name, tensor in named if tensor in changed}
