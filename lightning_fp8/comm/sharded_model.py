"""Runs a sharded model: decides when the parameters outside its blocks are gathered."""

import contextlib
import weakref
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
from lightning_fp8.nn.conversion import Conversion

# For torch's errors, which do not say what to do.
_ADVICE = {
    "mixed torch.Tensor and DTensor": (
        "A sharded parameter was used outside the call of its block. Call the block itself, use "
        "param.full_tensor(), or name other modules in Fp8FSDPStrategy(blocks=)."
    ),
    "storage of size 0": (
        "Backward reached a block before the block's output, as a loss that it keeps in an "
        "attribute can. Return that from its forward, or pass reshard_after_forward=False."
    ),
}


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
        for unit in self.units:
            unit.before_reduction(unit.run_gradient_hooks)
        self.manual = ManualSteps(self)
        # Any that the user sharded too.
        self._sharding_modules = [m for m in root.module.modules() if isinstance(m, FSDPModule)]
        self.is_open, self._announced = False, ""
        # Whether calling the model is how it is trained, so that a backward is to follow.
        self.serves_a_loop = False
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

    def prepare(self, options: Options, conversion: Conversion) -> None:
        """Call this before each run, once the model is converted and on its device."""
        self._refusal = None if options.fp8_all_gather else "fp8_all_gather=False"
        self._conversion, self._gathered_depth = conversion, 0
        conversion.after_change = weakref.WeakMethod(self._follow_conversion)
        self.root.follow_moves()
        for block in self.blocks:
            block.module.set_reshard_after_forward(options.reshard_after_forward, recurse=False)
        for reduce_scatter in self._reduce_scatters:
            reduce_scatter.configure(options.fp16_gradients, options.scale)
        self._follow_conversion()
        params = self.model.named_parameters()
        self._storages = [(name, p, p.untyped_storage()) for name, p in params if p.ndim]

    def _follow_conversion(self) -> None:
        if not self._gathered_depth:  # or else it is done on leaving
            self._shard_as_usual()
            report = self._conversion.report
            if report.converted and (summary := report.all_gather_summary()) != self._announced:
                self._conversion.announce(summary)
                self._announced = summary

    def _shard_as_usual(self) -> None:
        self._abandon_step()
        self.all_gather.start(self.model, self._conversion.report, self._refusal)

    def _abandon_step(self) -> None:
        self.is_open, self._called_directly = False, None
        for unit in self.units:
            unit.abandon_step()
            unit.is_pinned = self._gathered_depth > 0
        self.reshard()
        if self.lockstep is not None:
            self.lockstep.restart()

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon_step()
            for symptom, advice in _ADVICE.items():
                if symptom in str(error):
                    error.add_note(advice)
            raise

    def open(self) -> None:
        self.root.enter()
        self.is_open = self.root.is_pinned = True

    def close(self, output: Any) -> None:
        """A backward from `output` will find the parameters gathered."""
        self.is_open, self.root.is_pinned = False, self._gathered_depth > 0
        self.root.leave(output)

    def reshard(self) -> None:
        """Only backward drops gathered weights by itself, and a kept one would go stale."""
        self.all_gather.forget_scales()
        for module in self._sharding_modules:
            module.reshard()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self._conversion.settle()
        self.all_gather.start_step()
        with self._recovering():
            yield
        for name, shard, storage in self._storages:
            if shard.untyped_storage() is not storage:
                raise RuntimeError(
                    f"`.data` of parameter {name!r} was assigned to, which has no effect on a "
                    "sharded tensor. Write `param.data.copy_(value)` instead."
                )

    def run_step(self, step: Callable[[], Any]) -> Any:
        """Follow this with a backward, or with `finish_without_backward`."""
        with self.stepping():
            self.open()
            output = step()
            self.close(output)
        return output

    @contextlib.contextmanager
    def backward_from(self, loss: torch.Tensor) -> Iterator[None]:
        with self._recovering():
            if self.manual.is_running:
                self.manual.open()  # the loss may be older than the last backward
                self.manual.close(loss)
            self.root.gather_after_current_work()
            if self.lockstep is not None:
                self.lockstep.start_backward()
            yield
            if self.lockstep is not None:
                # A loop's backward may be another model's, and some ranks may have freed this one.
                is_idle = self.serves_a_loop and not self.lockstep.had_backward
                self.lockstep.restart() if is_idle else self.lockstep.finish_backward()
        if self.manual.is_running:
            self.manual.wait()
        else:
            self.reshard()

    def finish_without_backward(self) -> None:
        self.reshard()
        if self.lockstep is not None and not self._gathered_depth:
            self.lockstep.compare_paths([])

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """For saving at any time, also in the middle of a step."""
        units = [unit for unit in self.units if unit.is_pinned and unit.shows_copies]
        for unit in units:
            unit.keep_writes()
            unit.show(copies=False)
        try:
            yield
        finally:
            for unit in units:
                unit.show(copies=True)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """In here all weights are whole and unchanged, so running the model needs no other rank."""
        if not self._gathered_depth:
            if self.is_open or self.manual.is_running:
                raise RuntimeError("gathered() is for hooks. Inside a step, just call the model.")
            self.reshard()
            self.all_gather.stop()
            self.open()  # which sets FSDP2 up, if nothing has run yet
            self.close(None)
            for unit in self.units:
                unit.module.unshard()
                unit.is_pinned = True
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
        if in_backward():
            return
        if self.manual.is_running:
            self.manual.open()
        else:
            self.reshard()
            self.open()
            self._called_directly = module

    @torch.compiler.disable
    def _close_after(self, module: nn.Module, output: Any) -> None:
        if module is self._called_directly:
            self._called_directly = None
            self.close(output)
            if not (self.serves_a_loop and torch.is_grad_enabled()):
                self.reshard()
