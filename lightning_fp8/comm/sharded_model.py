"""Runs a sharded model: decides when the parameters outside its blocks are gathered."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_fp8.comm.fp8_weights import Fp8AllGather
from lightning_fp8.comm.fp16_gradients import Fp16ReduceScatter
from lightning_fp8.comm.lockstep import Lockstep
from lightning_fp8.comm.manual_steps import ManualSteps
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.comm.units import Unit, in_backward
from lightning_fp8.nn.report import Report


class ShardedModel:
    """`root` holds the parameters outside the blocks. It is open while model code may run.

    The model itself cannot be the root. A step that called `self(x)` would enter the root again,
    and FSDP2 would reduce the root's gradients before all of them exist.
    """

    def __init__(
        self, model: nn.Module, root: Unit, stacks: list[list[Unit]], device: torch.device
    ) -> None:
        self.model, self.root = model, root
        self.blocks = [unit for stack in stacks for unit in stack]
        self.units = [*self.blocks, root]
        self.all_gather = Fp8AllGather([*stacks, [root]])
        # Made first, so that they see the gradients that `Lockstep` adds.
        self._reduce_scatters = [Fp16ReduceScatter(unit) for unit in self.units]
        self.lockstep: Lockstep | None = None
        if torch.distributed.get_world_size() > 1:
            scalars = [param for param in model.parameters() if param.ndim == 0]
            self.lockstep = Lockstep(self.units, scalars, device)
        self.manual = ManualSteps(self)
        self.is_open = False
        self._gathered_depth = 0
        self._called_directly: nn.Module | None = None
        for module in self._outside_blocks(model):
            module.register_forward_pre_hook(self._before_call, prepend=True)
            module.register_forward_hook(self._after_call, always_call=True)

    def _outside_blocks(self, module: nn.Module) -> set[nn.Module]:
        """The blocks, and the modules with parameters that are not inside one."""
        if next(module.parameters(), None) is None:
            return set()
        children = () if isinstance(module, FSDPModule) else module.children()
        return {module}.union(*map(self._outside_blocks, children))

    def prepare(self, options: Options, report: Report) -> None:
        """Call this before each run, once the model is converted and on its device."""
        self._options, self._report = options, report
        self._storages = [
            (n, p, p.untyped_storage()) for n, p in self.model.named_parameters() if p.ndim
        ]
        self._gathered_depth = 0
        self._shard_as_usual()
        for reduce_scatter in self._reduce_scatters:
            reduce_scatter.configure(options.fp16_gradients, options.scale)

    def _shard_as_usual(self) -> None:
        self.reshard()
        for block in self.blocks:
            block.module.set_reshard_after_forward(
                self._options.reshard_after_forward, recurse=False
            )
        refusal = None if self._options.fp8_all_gather else "fp8_all_gather=False"
        self.all_gather.start(self.model, self._report, refusal)
        if self.lockstep is not None:
            self.lockstep.restart()

    def open(self) -> None:
        self.root.enter()
        # A gradient that the step takes by itself must not take the root's parameters away.
        self.root.module.set_reshard_after_backward(False, recurse=False)
        self.is_open = True

    def close(self, output: Any, reshard_after_backward: bool = True) -> None:
        """A backward from `output` will find the parameters gathered."""
        self.is_open = False
        self.root.module.set_reshard_after_backward(reshard_after_backward, recurse=False)
        for block in self.blocks:
            block.keep_writes()
        self.root.leave(output)

    def reshard(self) -> None:
        """Only backward drops gathered weights by itself, and a kept one would go stale."""
        self.all_gather.forget_scales()
        if not self._gathered_depth:
            for module in self.root.module.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def run_step(self, step: Callable[[], Any]) -> Any:
        """Follow this with a backward, or with `finish_without_backward`."""
        self.all_gather.start_step()
        self.open()
        try:
            output = step()
        except BaseException:
            self.close(None)
            self.reshard()
            raise
        self.close(output)
        self.check_shards()
        return output

    @contextlib.contextmanager
    def backward_from(self, loss: torch.Tensor) -> Iterator[None]:
        is_manual = self.is_open
        if is_manual:
            self.manual.close(loss)
        if self.lockstep is not None:
            self.lockstep.start_backward()
        yield
        if self.lockstep is not None:
            self.lockstep.finish_backward()
        if is_manual:
            self.manual.open()
        else:
            self.reshard()

    def check_shards(self) -> None:
        for name, shard, storage in self._storages:
            if shard.untyped_storage() is not storage:
                raise RuntimeError(
                    f"`.data` of parameter {name!r} was assigned to, which has no effect on a "
                    "sharded tensor. Write `param.data.copy_(value)` instead."
                )

    def finish_without_backward(self) -> None:
        self.reshard()
        if self.lockstep is not None and not self._gathered_depth:
            self.lockstep.compare_paths([])

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """In here all weights are whole and unchanged, so running the model needs no other rank."""
        if not self._gathered_depth:
            if self.is_open:
                raise RuntimeError("gathered() is for hooks. Inside a step, just call the model.")
            self.reshard()
            self.all_gather.stop()
            self.open()
            self.close(None)
            for block in self.blocks:
                block.module.set_reshard_after_forward(False, recurse=False)
                block.module.unshard()
        self._gathered_depth += 1
        try:
            yield
        finally:
            self._gathered_depth -= 1
            if not self._gathered_depth:
                for unit in self.units:
                    unit.keep_writes()
                self._shard_as_usual()

    # These two let code outside a step, such as a callback, call the model or a part of it.
    def _before_call(self, module: nn.Module, _: Any) -> None:
        if not self.is_open:
            self._open_for(module)

    def _after_call(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._called_directly is not None:
            self._close_after(module, output)

    @torch.compiler.disable
    def _open_for(self, module: nn.Module) -> None:
        if not in_backward():
            self.all_gather.forget_scales()
            self.open()
            self._called_directly = module

    @torch.compiler.disable
    def _close_after(self, module: nn.Module, output: Any) -> None:
        if module is self._called_directly:
            self._called_directly = None
            self.close(output)
            self.reshard()
