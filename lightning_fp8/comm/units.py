"""Reaches into one FSDP2 unit. Every private name of FSDP2 that the package uses is here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _EncodedParam(FSDPParam):
    """FSDP2's own extension needs a tensor class on the shard, for optimizers and files to meet."""

    encode: Callable[[Tensor], Tensor]

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        return [self.encode(*super().all_gather_inputs)]


class Param:
    """One parameter of a unit: its shard, and `whole`, which the module shows while it runs."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.owner: nn.Module = param._module_info.module
        self.is_tied = any(other is not self.owner for other in param._module_info.shared_modules)
        self.device: torch.device = param.device
        self.group = param.mesh_info.shard_process_group
        self.whole = param._unsharded_param = nn.Parameter(torch.empty(0, device=self.device))
        self.whole.requires_grad = False  # FSDP2 sets this from the shard
        # The gathered values and this rank's part of them, unless they travel encoded.
        self.unchanged: tuple[Tensor, Tensor] | None = None

    @property
    def shard(self) -> Any:
        return self._param.sharded_param

    @property
    def padded_shard(self) -> Tensor:
        """All ranks' have one shape."""
        return self._param._sharded_param_data.data.view(self._param.padded_sharded_param_size)

    def gather_unchanged(self) -> None:
        """Gives `whole` new, zeroed room. Follow this with `free` while the unit is sharded."""
        self._param.__class__ = FSDPParam
        self.unchanged = self._make_room(self.shard.dtype)
        self.whole.data = self.unchanged[0]

    def gather_encoded(self, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Sends `encode(flat shard)`, a byte for each element. Returns where they will arrive."""
        self._param.__class__, self._param.encode = _EncodedParam, encode
        self.unchanged = None
        return self._make_room(torch.uint8)[0]

    def _make_room(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Not left to FSDP2, which cannot train with room that it made in inference mode."""
        parts, shape = (self.group.size(), *self.padded_shard.shape), self.shard.shape
        with torch.inference_mode(False):
            room = torch.zeros(parts, dtype=dtype, device=self.device)
            self._param.all_gather_outputs = [room.view(-1)]
            return room.data.flatten(0, 1)[: shape[0]], room.data[self.group.rank()]

    def free(self) -> None:
        self._param.free_unsharded_param()


class Unit:
    """A module that `fully_shard` was applied to, whose writes to its own parameters last.

    While the module runs, its parameters are gathered copies. FSDP2 alone would drop a change to
    those, such as a clamped temperature or a moving average.
    """

    def __init__(self, module: Any) -> None:
        self.module, self._state = module, module._get_fsdp_state()
        self._group = self._state._fsdp_param_group
        self.params = [Param(param) for param in (self._group.fsdp_params if self._group else ())]
        self.default_reduce_scatter = self._group and self._group._reduce_scatter_comm
        # Called ahead of each forward, but not when backward runs the module again.
        self.before_forward: list[Callable[[], None]] = []
        module.register_forward_pre_hook(self._announce_forward, prepend=True)
        module.register_forward_hook(self.keep_writes, prepend=True)

    @property
    def is_gathered(self) -> bool:
        return self._group is not None and self._group.is_unsharded

    @property
    def had_backward(self) -> bool:
        """Whether this backward has reached the module. It holds until the reduction."""
        return self._group._training_state is TrainingState.PRE_BACKWARD

    def enter(self) -> None:
        """With `leave`, does what calling the module does around its `forward`."""
        self._announce_forward()
        # With no inputs, FSDP2 reduces the gradients at the end of backward and no sooner.
        self._state._pre_forward(self.module, (), {})

    def leave(self, output: Any) -> None:
        self.keep_writes()
        self._state._post_forward(self.module, (), output)

    def gather_after_current_work(self) -> None:
        """FSDP2 reads the shards on a stream that waits only at the start of a step."""
        if stream := getattr(
            self._group and self._group.comm_ctx, "all_gather_copy_in_stream", None
        ):
            stream.wait_stream(self._group.device_handle.current_stream())

    def before_reduction(self, hook: Callable[[], None]) -> None:
        """Calls `hook` just before the copies' gradients are reduced, ahead of earlier hooks."""
        if self._group is not None:
            reduce = self._group.post_backward

            def hook_and_reduce(*args: Any) -> None:
                hook()
                reduce(*args)

            self._group.post_backward = torch.compiler.disable(hook_and_reduce)

    @torch.compiler.disable
    def _announce_forward(self, *_: Any) -> None:
        if not in_backward():
            for hook in self.before_forward:
                hook()

    @torch.compiler.disable
    @torch.no_grad()
    def keep_writes(self, *_: Any) -> None:
        # Writes through `.data` leave no trace, so every shard is copied back.
        targets, sources = [], []
        for param in self.params if self.is_gathered else ():
            if param.unchanged is not None:
                values, own_part = param.unchanged
                if param.whole.data_ptr() != values.data_ptr():  # `.data` was assigned to
                    param.whole.data = values.copy_(param.whole)
                targets.append(param.padded_shard)
                sources.append(own_part)
        if targets:
            torch._foreach_copy_(targets, sources)
