"""Reaches into one FSDP2 unit. Every private name of FSDP2 that the package uses is here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _EncodedParam(FSDPParam):
    """FSDP2's own extension would put a tensor class of ours into optimizers and checkpoints."""

    encode: Callable[[Tensor], Tensor]

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        return [self.encode(*super().all_gather_inputs)]


class Param:
    """One parameter of a unit: its shard, and `whole`, which the module shows while it runs."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.owners: set[nn.Module] = {
            param._module_info.module,
            *param._module_info.shared_modules,
        }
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


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the method that it replaces, and then that method's arguments."""
    setattr(owner, name, torch.compiler.disable(partial(wrapper, getattr(owner, name))))


class Unit:
    """A module that `fully_shard` was applied to. It shows shards, except while it runs.

    Then its parameters are gathered copies. FSDP2 alone would drop a change to those, such as a
    clamped temperature, and would go on showing any that it keeps for backward.
    """

    def __init__(self, module: Any, is_root: bool) -> None:
        self.module, self._state, self._is_root = module, module._get_fsdp_state(), is_root
        self._group = self._state._fsdp_param_group
        self.params = [Param(param) for param in (self._group.fsdp_params if self._group else ())]
        self.default_reduce_scatter = self._group and self._group._reduce_scatter_comm
        # Called ahead of each forward, but not when backward runs the module again.
        self.before_forward: list[Callable[[], None]] = []
        # While this is set nothing shards it, not even `state_dict()` or a backward.
        self.is_pinned = False
        self._is_hidden = False
        self._versions: list[int] = []
        module.register_forward_pre_hook(self._announce_forward, prepend=True)
        module.register_forward_hook(self._after_forward, prepend=True)
        module.register_forward_hook(self._hide_unless_needed)
        if self._group is not None:
            _wrap(self._group, "wait_for_unshard", self._gather_and_show)
            _wrap(self._group, "_to_sharded", self._shard_unless_pinned)
            _wrap(self._group, "pre_backward", self._before_backward)
        for param in self.params:
            _wrap(param._param, "reset_sharded_param", self._follow_move)

    @property
    def is_gathered(self) -> bool:
        return self._group is not None and self._group.is_unsharded

    @property
    def shows_copies(self) -> bool:
        return self.is_gathered and not self._is_hidden

    @property
    def had_backward(self) -> bool:
        """Whether this backward has reached the module. It holds until the reduction."""
        return self._group._training_state is TrainingState.PRE_BACKWARD

    def enter(self) -> None:
        """With `leave`, does what calling the module does around its `forward`."""
        self.follow_moves()
        self._announce_forward()
        # With no inputs, FSDP2 reduces the gradients at the end of backward and no sooner.
        self._state._pre_forward(self.module, (), {})

    def leave(self, output: Any) -> None:
        self.keep_writes()
        self._state._post_forward(self.module, (), output)
        self._hide_unless_needed()

    def follow_moves(self) -> None:
        """FSDP2 notices a `to()` only if that passes through the unit's own module."""
        for param in self.params:
            param._param.reset_sharded_param()

    def show(self, copies: bool) -> None:
        if self.is_gathered and self._is_hidden == copies:
            self._is_hidden = not copies
            for param in self.params:
                param._param._setattr_on_modules(param.whole if copies else param.shard)

    def abandon_step(self) -> None:
        """After an exception. FSDP2 would go on waiting for the end of that backward."""
        context = self._state._state_ctx
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        self._state._training_state = TrainingState.IDLE
        if self._group is not None:
            self._group._training_state, self._group._all_gather_result = TrainingState.IDLE, None
        for param in self.params:
            param.whole.grad = None

    def gather_after_current_work(self) -> None:
        """FSDP2 reads the shards on a stream that waits only at the start of a step."""
        if self._state._is_root is not None:  # the streams are made in the first forward
            context = self._state._comm_ctx
            context.all_gather_copy_in_stream.wait_stream(context.device_handle.current_stream())

    def before_reduction(self, hook: Callable[[], None]) -> None:
        """Calls `hook` just before the copies' gradients are reduced, ahead of earlier hooks."""

        def hook_and_reduce(reduce: Callable[..., None], *args: Any) -> None:
            hook()
            reduce(*args)

        if self._group is not None:
            _wrap(self._group, "post_backward", hook_and_reduce)

    def run_gradient_hooks(self) -> None:
        """Those from `register_hook` on the shards, which no gradient passes through."""
        for param in self.params:
            for hook in (param.shard._backward_hooks or {}).values():
                if param.whole.grad is not None and (changed := hook(param.whole.grad)) is not None:
                    param.whole.grad = changed

    def _follow_move(self, reset: Callable[[], None]) -> None:
        if not self.shows_copies:  # FSDP2 would take a copy for a new shard
            reset()

    def _gather_and_show(self, wait: Callable[[], None]) -> None:
        showed_copies = self.shows_copies
        wait()
        self.show(copies=True)
        if not showed_copies:
            self._versions = [param.shard._version for param in self.params]

    def _shard_unless_pinned(self, shard: Callable[[], None]) -> None:
        if not self.is_pinned:
            shard()
            self._is_hidden = False

    def _before_backward(self, prepare: Callable[..., None], *args: Any) -> None:
        if torch.is_grad_enabled() and not self._is_root:
            raise RuntimeError(
                "create_graph=True cannot pass through a sharded block, whose weights are freed "
                "after its backward. Name only other modules in blocks=, or use DDP."
            )
        prepare(*args)

    @torch.compiler.disable
    def _announce_forward(self, *_: Any) -> None:
        if not in_backward():
            if self._is_hidden:  # the shards may have changed since it was gathered
                self.module.reshard()
            for hook in self.before_forward:
                hook()

    @torch.compiler.disable
    def _after_forward(self, *_: Any) -> None:
        if not (self.is_pinned or in_backward()):
            self.keep_writes()

    @torch.compiler.disable
    def _hide_unless_needed(self, *_: Any) -> None:
        if not (self.is_pinned or in_backward()):
            self.show(copies=False)

    @torch.no_grad()
    def keep_writes(self) -> None:
        # Writes through `.data` leave no trace, so every shard is copied back.
        targets, sources = [], []
        for param, version in (
            zip(self.params, self._versions, strict=True) if self.shows_copies else ()
        ):
            if param.shard._version != version:
                raise RuntimeError(
                    "A shard was written to while the model ran on its gathered copy. In a step, "
                    "take parameters from the module, and not from an optimizer or an earlier list."
                )
            if param.unchanged is not None:
                values, own_part = param.unchanged
                if param.whole.data_ptr() != values.data_ptr():  # `.data` was assigned to
                    param.whole.data = values.copy_(param.whole)
                targets.append(param.padded_shard)
                sources.append(own_part)
        if targets:
            torch._foreach_copy_(targets, sources)
