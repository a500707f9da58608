"""Reaches into one FSDP2 unit. Every private name of FSDP2 that the package uses is here."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fp8.kernels.layout import ceil_div


class Unit:
    """A module that `fully_shard` was applied to, whose writes to its own parameters last.

    While the module runs, its parameters are gathered copies. FSDP2 alone would drop a change to
    those, such as a clamped temperature or a moving average.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._group = module._get_fsdp_state()._fsdp_param_group  # type: ignore[operator]
        self._params: list[Any] = self._group.fsdp_params if self._group else []
        self._buffers: list[Tensor] = []
        module.register_forward_pre_hook(self._note_buffers)
        module.register_forward_hook(self._keep_writes, prepend=True)

    def shards(self) -> list[nn.Parameter]:
        return [param.sharded_param for param in self._params]

    def pairs(self) -> Iterator[tuple[Any, nn.Parameter]]:
        """Each shard with its gathered copy. The module must have run."""
        return ((param.sharded_param, param.unsharded_param) for param in self._params)

    def before_reduction(self, hook: Callable[[], None]) -> None:
        """Calls `hook` in backward, just before the gathered copies' gradients are reduced."""
        if self._group is not None:
            reduce = self._group.post_backward

            def hook_and_reduce(*args: Any) -> None:
                hook()
                reduce(*args)

            self._group.post_backward = torch.compiler.disable(hook_and_reduce)

    @torch.compiler.disable
    def _note_buffers(self, *_: Any) -> None:
        self._buffers = [whole.data for _, whole in self.pairs()]

    @torch.compiler.disable
    @torch.no_grad()
    def _keep_writes(self, *_: Any) -> None:
        # Writes through `.data` leave no trace, so every shard is copied back.
        targets, sources = [], []
        for (shard, whole), buffer in zip(self.pairs(), self._buffers, strict=True):
            if whole.data_ptr() != buffer.data_ptr():  # `.data` was assigned to
                whole.data = buffer.copy_(whole)
            local, mesh = shard.to_local().data, shard.device_mesh
            start = mesh.get_local_rank() * ceil_div(len(buffer), mesh.size())
            targets.append(local)
            sources.append(buffer[start : start + len(local)])
        if targets:
            torch._foreach_copy_(targets, sources)
