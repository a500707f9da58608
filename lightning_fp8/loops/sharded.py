"""Shards a model that its user calls, and points its optimizers at the shards."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fp8.comm import full_state, sharding
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.nn.conversion import Conversion

# In the order of their making. Each belongs to its model, and any front end's backward serves all.
_loops: "weakref.WeakValueDictionary[int, _Loop]" = weakref.WeakValueDictionary()


class _Loop:
    def __init__(self, model: nn.Module, device: torch.device, options: Options) -> None:
        self.former_names = WeakIdKeyDictionary({p: n for n, p in model.named_parameters()})
        with sharding.keeping_attributes(model):
            self.sharded = sharding.shard(model, options.mesh(device.type), device, options)
            sharding.move_all_but_shards(model, device)
        self.former_names.update({p: n for n, p in model.named_parameters()})
        self.sharded.serves_a_loop, self._is_in_backward = True, False
        for unit in self.sharded.units:
            unit.before_reduction(self._refuse_plain_backward)

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        self._is_in_backward = True
        try:
            with self.sharded.backward_from(loss):
                yield
        finally:
            self._is_in_backward = False
        with self.sharded.stepping():  # what a Trainer's step does at its start and at its end
            pass

    def _refuse_plain_backward(self) -> None:
        params = (param for unit in self.sharded.units for param in unit.params)
        if not self._is_in_backward and any(param.whole.grad is not None for param in params):
            raise RuntimeError(
                "loss.backward() would leave the ranks of a sharded model out of step. Call "
                "accelerator.backward(loss) or fabric.backward(loss)."
            )


def shard(model: nn.Module, conversion: Conversion, device: torch.device, options: Options) -> None:
    if (loop := _loops.get(id(model))) is None:
        loop = _loops[id(model)] = _Loop(model, device, options)
    loop.sharded.prepare(options, conversion)


def adopt(optimizer: Optimizer) -> None:
    """Gives it the shards of its parameters, and lets it load the state of an unsharded run."""
    state = optimizer.state_dict()
    groups = [{"params": list(map(_shard_of, group["params"]))} for group in optimizer.param_groups]
    sharding.check_groups(groups)
    for group, sharded in zip(optimizer.param_groups, groups, strict=True):
        group.update(sharded)
    optimizer.register_load_state_dict_pre_hook(_shard_state)
    if optimizer.state:
        optimizer.load_state_dict(state)


def _shard_of(param: Tensor) -> Tensor:
    for loop in _loops.values():
        if param in loop.former_names:
            return loop.sharded.model.get_parameter(loop.former_names[param])
    if param.ndim == 0 and param.requires_grad:
        raise ValueError(
            "The optimizer also trains a parameter outside the model, whose gradients no rank "
            "would average. Put it and the model into one nn.Module."
        )
    return param


def _shard_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return full_state.shard_optimizer_state(state, optimizer)


@contextlib.contextmanager
def backward(loss: Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for loop in list(_loops.values()):
            stack.enter_context(loop.backward(loss))
        yield


@contextlib.contextmanager
def gathered(models: list[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for loop in filter(None, map(_loops.get, map(id, models))):
            stack.enter_context(loop.sharded.gathered())
        yield
