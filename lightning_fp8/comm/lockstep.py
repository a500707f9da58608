"""Keeps ranks that take different paths through a model from mixing up their tensors.

FSDP2 pairs collectives by their order alone, and packs only the gradients that exist.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_fp8.comm.units import Unit


class Lockstep:
    """Lets ranks use different parameters of a unit, and notices if they run different units.

    It also averages the gradients of `scalars`, which every rank holds whole.
    """

    def __init__(self, units: list[Unit], scalars: list[nn.Parameter], device: torch.device):
        self._units, self._scalars, self._device = units, scalars, device
        self._path: list[int] = []
        self._used: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        for index, unit in enumerate(units):
            unit.before_forward.append(partial(self._path.append, index))
            unit.before_reduction(partial(self._fill_gradients, index))

    def restart(self) -> None:
        self._path.clear()
        while self._hooks:
            self._hooks.pop().remove()

    def start_backward(self) -> None:
        self._used = {id(param) for param in self._params() if param.grad is not None}
        # A penalty on the weights reaches a shard without passing through its unit.
        self._hooks = [
            param.register_hook(partial(self._note_use, id(param)))
            for param in self._params()
            if param.requires_grad and param.grad is None
        ]

    @property
    def had_backward(self) -> bool:
        return any(index >= len(self._units) for index in self._path)

    def finish_backward(self) -> None:
        """A parameter that no rank used keeps no gradient, so the optimizer leaves it alone."""
        params = self._params()
        used = self.compare_paths([id(param) in self._used for param in params])
        for param, used_anywhere in zip(params, used, strict=True):
            if not used_anywhere:
                param.grad = None
        if scalars := [
            scalar for scalar, is_used in zip(self._scalars, used, strict=False) if is_used
        ]:
            _average_gradients(scalars)

    def compare_paths(self, flags: list[bool]) -> list[int]:
        """Raises unless all ranks ran the same units. Returns which flags any rank has set."""
        path = hash(tuple(self._path))
        self.restart()
        message = torch.tensor([path, ~path, *flags], device=self._device)
        dist.all_reduce(message, dist.ReduceOp.MAX)
        highest, inverted_lowest, *anywhere = message.tolist()
        if highest != ~inverted_lowest:
            raise RuntimeError(
                "The ranks ran different blocks in this step, so their sharded weights were mixed "
                "up. If blocks are dropped at random, as by LayerDrop, turn that off or make the "
                'same choice on every rank. Or use strategy="ddp_find_unused_parameters_true".'
            )
        return anywhere

    def _params(self) -> list[nn.Parameter]:
        return [*self._scalars, *(param.shard for unit in self._units for param in unit.params)]

    def _note_use(self, param_id: int, _: torch.Tensor) -> None:
        self._used.add(param_id)

    def _fill_gradients(self, index: int) -> None:
        unit = self._units[index]
        if not unit.had_backward:
            return
        self._path.append(len(self._units) + index)
        for param in unit.params:
            if param.whole.grad is not None:
                self._used.add(id(param.shard))
            elif param.whole.requires_grad:
                param.whole.grad = param.whole.new_zeros(param.shard.shape)


@torch.no_grad()
def _average_gradients(scalars: list[nn.Parameter]) -> None:
    """What earlier micro-batches added is alike on all ranks, and so stays as it is."""
    mean = torch.stack([s.new_zeros(()) if s.grad is None else s.grad for s in scalars]).double()
    dist.all_reduce(mean.div_(dist.get_world_size()))
    for scalar, gradient in zip(scalars, mean, strict=True):
        scalar.grad = gradient.to(scalar.dtype, copy=True)
