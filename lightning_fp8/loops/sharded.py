"""Shards a model that its user calls, and points its optimizers at the shards."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_fp8.comm import full_state, sharding
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.nn.conversion import Conversion


class ShardedLoop:
    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        conversion: Conversion,
        device: torch.device,
        options: Options,
    ) -> None:
        names = {id(param): name for name, param in model.named_parameters()}
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if any(id(p) not in names and p.requires_grad for g in groups for p in g["params"]):
            raise ValueError(
                "The optimizer also trains parameters outside the model, whose gradients no rank "
                "would average. Put them and the model into one nn.Module."
            )
        states = [optimizer.state_dict() for optimizer in optimizers]
        with sharding.keeping_attributes(model):
            self.model = sharding.shard(model, options.mesh(device.type), device, options)
            sharding.move_all_but_shards(model, device)
        self.model.prepare(options, conversion)
        for group in groups:
            group["params"] = [
                model.get_parameter(names[id(p)]) if id(p) in names else p for p in group["params"]
            ]
        for optimizer, state in zip(optimizers, states, strict=True):
            adopt(optimizer)
            if optimizer.state:
                optimizer.load_state_dict(state)
        self.model.serves_a_loop, self._is_in_backward = True, False
        for unit in self.model.units:
            unit.before_reduction(self._refuse_plain_backward)

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        self._is_in_backward = True
        try:
            with self.model.backward_from(loss):
                yield
        finally:
            self._is_in_backward = False
        with self.model.stepping():  # what a Trainer's step does at its start and at its end
            pass

    def _refuse_plain_backward(self) -> None:
        params = (param for unit in self.model.units for param in unit.params)
        if not self._is_in_backward and any(param.whole.grad is not None for param in params):
            raise RuntimeError(
                "loss.backward() would leave the ranks of a sharded model out of step. Call "
                "accelerator.backward(loss) or fabric.backward(loss)."
            )


def adopt(optimizer: Optimizer) -> None:
    """Lets an optimizer of shards load the state of an unsharded run."""
    optimizer.register_load_state_dict_pre_hook(_shard_state)


def _shard_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return full_state.shard_optimizer_state(state, optimizer)
