"""Gives a model that was loaded in 16 bits its fp32 master weights."""

import weakref

import torch
from torch import Tensor, nn

HALF_DTYPES = (torch.bfloat16, torch.float16)


def upcast_to_fp32(
    model: nn.Module, frozen_too: bool, frozen_modules: bool = True
) -> dict[str, torch.dtype]:
    """Upcasts in place, and returns the name and former dtype of each tensor that it changed.

    Frozen matrices, such as the base of a LoRA model, need no upcast: no update is lost in them.
    Without `frozen_modules`, neither do the vectors of a module that is wholly frozen.
    """
    changed: dict[Tensor, torch.dtype] = {}
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if not (frozen_modules or any(param.requires_grad for param in own)):
            continue
        params = [p for p in own if frozen_too or p.requires_grad or p.ndim < 2]
        if any(param.dtype in HALF_DTYPES for param in params):
            # Operators such as batch norm want their statistics in the dtype of their weights.
            for tensor in (*params, *module.buffers(recurse=False)):
                if tensor.dtype in HALF_DTYPES:
                    changed[tensor], tensor.grad = tensor.dtype, None
                    tensor.data = tensor.data.float()
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name: changed[tensor] for name, tensor in named if tensor in changed}


class FrozenHalves:
    """The parameters that an upcast left in 16 bits."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._names = [name for name, p in model.named_parameters() if p.dtype in HALF_DTYPES]

    def check(self) -> None:
        if not self._names or (model := self._model()) is None:
            return
        params = dict(model.named_parameters())
        for name in self._names:
            if name in params and params[name].requires_grad and params[name].dtype in HALF_DTYPES:
                raise RuntimeError(
                    f"Parameter {name!r} was unfrozen during the run, but it is in 16 bits, which "
                    "would round its updates away. Load the model in float32, or call .float() on "
                    "the parts that will be unfrozen."
                )


def copies_held_by(holder: object, model: nn.Module) -> list[nn.Module]:
    """The copies of `model` among an object's attributes, such as an average of its weights."""
    held = (value for value in vars(holder).values() if isinstance(value, nn.Module))
    return [
        m for value in held for m in value.modules() if type(m) is type(model) and m is not model
    ]
