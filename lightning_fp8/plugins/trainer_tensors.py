"""The tensors that a Trainer's checkpoint will hold, found without running any save hook."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy


def _dense(values: Iterable[Any]) -> list[Tensor]:
    tensors = filter(torch.is_tensor, values)
    return [tensor for tensor in tensors if not is_lazy(tensor) and tensor.layout is torch.strided]


def _optimizer_state(trainer: Trainer) -> Iterator[Any]:
    for optimizer in trainer.optimizers:
        for state in optimizer.state.values():
            yield from state.values() if isinstance(state, dict) else ()


def stepped_tensors(trainer: Trainer) -> list[Tensor]:
    """Not sharded parameters: a forward copies those back, and no version shows a write to them."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    params = (p for group in groups for p in group["params"] if not isinstance(p, DTensor))
    return list(map(_local, _dense([*params, *_optimizer_state(trainer)])))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def likely_size(trainer: Trainer, with_frozen: bool, with_optimizers: bool, sharded: bool) -> int:
    model = trainer.lightning_module
    params = [param for param in model.parameters() if with_frozen or param.requires_grad]
    buffers = {
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }
    tensors = _dense([*params, *buffers, *(_optimizer_state(trainer) if with_optimizers else ())])
    return sum(
        tensor.numel() * tensor.element_size()
        for tensor in (map(_local, tensors) if sharded else tensors)
    )
