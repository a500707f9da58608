"""Fabric's "fp8_fsdp" strategy."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO, Precision
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from lightning.fabric.utilities.types import _PATH
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_fp8.checkpoint.sharded import as_sharded
from lightning_fp8.checkpoint.sharded_loading import loading_onto
from lightning_fp8.comm import full_state
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.fabric.precision import Fp8Precision
from lightning_fp8.loops import sharded
from lightning_fp8.nn.patterns import Patterns, parse_patterns
from lightning_fp8.plugins.sharded_io import ShardedCheckpointIO
from lightning_fp8.strategies.refusals import check_saves_shards


class Fp8FSDPStrategy(DDPStrategy):
    """Takes the arguments of `lightning_fp8.Fp8FSDPStrategy`.

    From its parent it has the processes and the collectives, and no wrapper.
    """

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        blocks: Patterns = None,
        **options: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        self.options = Options(blocks=parse_patterns("blocks", blocks), **options)
        self._backward_sync_control = None

    @property
    @override
    def precision(self) -> Fp8Precision:
        assert isinstance(self._precision, Fp8Precision)
        return self._precision

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        self._precision = plugin and Fp8Precision.in_place_of(plugin)

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        self._checkpoint_io = self._checkpoint_io or ShardedCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def gathered(self) -> AbstractContextManager[None]:
        """Every rank enters it. Inside, all weights are whole, and one rank can work alone."""
        return sharded.gathered(self.precision.run.models)

    @override
    def _configure_launcher(self) -> None:
        self.options.mesh_shape(self.num_nodes * self.num_processes)  # before any process starts
        if self.options.save_distributed_checkpoint:
            check_saves_shards(self.checkpoint_io)
        if self.num_nodes * self.num_processes > 1:  # notebooks refuse the launcher
            super()._configure_launcher()

    @override
    def _get_process_group_backend(self) -> str:
        needed = self.options.backend(self.root_device.type)
        return self._process_group_backend or needed or super()._get_process_group_backend()

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._mesh = self.options.mesh(self.root_device.type)

    @override
    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        stack = contextlib.ExitStack()
        if empty_init:
            stack.enter_context(torch.device("meta"))
        stack.enter_context(self.precision.module_init_context())
        return stack

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves it, a block at a time."""

    @override
    def setup_module(self, module: nn.Module) -> Any:
        conversion = self.precision.convert(module, self.root_device)
        sharded.shard(module, conversion, self.root_device, self.options)
        return module

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        sharded.adopt(optimizer)
        return optimizer

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        params = list(self.precision.main_params(optimizer))
        # Only the foreach form can scale a plain scalar's gradient by a sharded norm.
        norm = nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite, True)
        return full_state.whole(norm)

    @override
    def save_checkpoint(
        self,
        path: _PATH,
        state: dict[str, Any],
        storage_options: Any | None = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        is_sharded = self.options.save_distributed_checkpoint

        def state_of(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return full_state.model_state(value, gathered=not is_sharded)
            is_gathered = isinstance(value, Optimizer) and not is_sharded
            return full_state.gather_optimizer(value) if is_gathered else value

        states = {name: state_of(value) for name, value in state.items()}
        checkpoint = self._convert_stateful_objects_in_state(states, filter or {})
        if is_sharded:
            path = self.broadcast(path)
            self.checkpoint_io.save_checkpoint(as_sharded(checkpoint), path, storage_options)
        else:
            super().save_checkpoint(path, full_state.gather_leftovers(checkpoint), storage_options)

    @override
    def load_checkpoint(self, path: _PATH, *args: Any, **options: Any) -> dict[str, Any]:
        with loading_onto(self._mesh):
            return super().load_checkpoint(self.broadcast(path), *args, **options)

    @override
    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        module.load_state_dict(full_state.shard_model_state(state_dict, module), strict)


STRATEGY_REGISTRY.register("fp8_fsdp", Fp8FSDPStrategy, "FSDP2 with fp8 linear layers", True)
