"""Keeps ranks that take different paths through a model from mixing up their tensors.

FSDP2 pairs collectives by their order alone, and packs only the gradients that exist.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from lightning_fp8.comm.units import Unit


class Lockstep:
    """Lets ranks use different parameters of a unit, and notices if they run different units."""

    def __init__(self, units: list[Unit]) -> None:
        self._units = units
        self._path: list[int] = []
        self._awaiting_gradients: set[int] = set()
        self._used: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        for index, unit in enumerate(units):
            unit.module.register_forward_pre_hook(partial(self._note_forward, index))
            unit.before_reduction(partial(self._fill_gradients, index))

    def restart(self) -> None:
        self._path.clear()
        self._awaiting_gradients.clear()

    def start_backward(self) -> None:
        self._used = {id(shard) for shard in self._shards() if shard.grad is not None}
        # A penalty on the weights reaches a shard without passing through its unit.
        self._hooks = [
            shard.register_hook(partial(self._note_use, id(shard)))
            for shard in self._shards()
            if shard.requires_grad and shard.grad is None
        ]

    def finish_backward(self, device: torch.device) -> None:
        """A parameter that no rank used keeps no gradient, so the optimizer leaves it alone."""
        for hook in self._hooks:
            hook.remove()
        shards = self._shards()
        used = self.compare_paths(device, [id(shard) in self._used for shard in shards])
        for shard, used_anywhere in zip(shards, used, strict=True):
            if not used_anywhere:
                shard.grad = None

    def compare_paths(self, device: torch.device, flags: list[bool]) -> list[int]:
        """Raises unless all ranks ran the same units. Returns which flags any rank has set."""
        path = hash(tuple(self._path))
        self.restart()
        message = torch.tensor([path, ~path, *flags], device=device)
        dist.all_reduce(message, dist.ReduceOp.MAX)
        highest, inverted_lowest, *anywhere = message.tolist()
        if highest != ~inverted_lowest:
            raise RuntimeError(
                "The ranks ran different blocks in this step, so their sharded weights were mixed "
                "up. If blocks are dropped at random, as by LayerDrop, turn that off or make the "
                'same choice on every rank. Or use strategy="ddp_find_unused_parameters_true".'
            )
        return anywhere

    def _shards(self) -> list[torch.nn.Parameter]:
        return [shard for unit in self._units for shard in unit.shards()]

    @torch.compiler.disable
    def _note_forward(self, index: int, *_: Any) -> None:
        self._path.append(index)
        if torch.is_grad_enabled():
            self._awaiting_gradients.add(index)

    def _note_use(self, shard_id: int, _: torch.Tensor) -> None:
        self._used.add(shard_id)

    def _fill_gradients(self, index: int) -> None:
        if index not in self._awaiting_gradients:
            return
        self._path.append(len(self._units) + index)
        for shard, whole in self._units[index].pairs():
            if whole.grad is not None:
                self._used.add(id(shard))
            elif whole.requires_grad:
                whole.grad = torch.zeros_like(whole)
