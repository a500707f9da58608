"""Shards a model with FSDP2, block by block."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from lightning_fp8.comm.lockstep import Lockstep
from lightning_fp8.comm.units import Unit
from lightning_fp8.nn.blocks import find_blocks

_ROOT_ATTRIBUTE = "_fp8_sharding_root"


class Root(nn.Module):
    """Owns the parameters outside the blocks, and gathers them for as long as it is called.

    The model itself cannot be the root. A step that called `self(x)` would enter the root again,
    and FSDP2 would reduce the root's gradients before all of them exist.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.module = model
        self.blocks: list[FSDPModule] = []
        self.lockstep: Lockstep | None = None
        self._kept_gathered = False
        self._storages: list[tuple[str, nn.Parameter, torch.UntypedStorage]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        for name, shard, storage in self._storages:
            if shard.untyped_storage() is not storage:
                raise RuntimeError(
                    f"`.data` of parameter {name!r} was assigned to, which has no effect on a "
                    "sharded tensor. Write `param.data.copy_(value)` instead."
                )
        return output

    def watch_shards(self) -> None:
        """Call this once the shards are on their device."""
        self._storages = [(n, p, p.untyped_storage()) for n, p in self.module.named_parameters()]

    def keep_gathered(self) -> None:
        """Until `release`, all weights stay gathered, so a step needs no other rank."""
        assert isinstance(self, FSDPModule)
        self._kept_gathered = True
        for block in self.blocks:
            block.set_reshard_after_forward(False, recurse=False)
            block.unshard()
        self.unshard()

    def release(self) -> None:
        if not self._kept_gathered:
            return
        self._kept_gathered = False
        for block in self.blocks:
            block.set_reshard_after_forward(True, recurse=False)
        self._reshard_all()
        if self.lockstep is not None:
            self.lockstep.restart()

    def finish_without_backward(self, device: torch.device) -> None:
        if not self._kept_gathered:
            self._reshard_all()
            if self.lockstep is not None:
                self.lockstep.compare_paths(device, [])

    def _reshard_all(self) -> None:
        """Only backward drops gathered weights by itself, and a kept one would go stale."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def shard(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> Root:
    """Shards rank 0's weights over `mesh`, unless that is done already. Call the returned root."""
    if (root := vars(model).get(_ROOT_ATTRIBUTE)) is not None:
        _refuse(model, lambda p: not isinstance(p, DTensor), _ADDED_LATER)
        return root
    _refuse(model, lambda p: p.is_meta, _ON_META)
    _refuse(model, lambda p: p.ndim == 0, _SCALAR)
    root, units = Root(model), []
    for unit in (*_independent_blocks(model), root):
        _copy_from_rank_zero(unit, device)
        if not isinstance(unit, FSDPModule):
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not root)
            units.append(Unit(unit))
    root.blocks = [cast(FSDPModule, unit.module) for unit in units[:-1]]
    root.lockstep = Lockstep(units) if mesh.size() > 1 else None
    # Not as an attribute, which would make the root a child of its own child.
    vars(model)[_ROOT_ATTRIBUTE] = root
    return root


_ADDED_LATER = "was added after the model was sharded. Load a checkpoint into a new model instead"
_ON_META = "is on the meta device. Build the model with real weights"
_SCALAR = "is a scalar, which FSDP2 cannot shard. Give it the shape (1,)"


def _refuse(model: nn.Module, test: Callable[[nn.Parameter], bool], problem: str) -> None:
    for name, param in model.named_parameters():
        if test(param):
            raise ValueError(f"Parameter {name!r} {problem}.")


def _independent_blocks(model: nn.Module) -> list[nn.Module]:
    """Blocks that share no parameter with the rest. The root takes the others, ties and all."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    overall = uses(model)
    return [
        block
        for block in find_blocks(model).values()
        if all(overall[param] == count for param, count in uses(block).items())
    ]


def _copy_from_rank_zero(unit: nn.Module, device: torch.device) -> None:
    """FSDP2 assumes that all ranks start alike. One unit at a time is whole on the device."""
    unit.to(device)
    for tensor in (*unit.parameters(), *unit.buffers()):
        if not isinstance(tensor, DTensor):
            tensor.data = tensor.data.contiguous()
            # As bytes, since the backends take few dtypes.
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), src=0)
