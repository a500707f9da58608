"""The "fp8_fsdp" strategy: FSDP2 on an unmodified LightningModule."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_fp8.checkpoint.sharded import as_sharded
from lightning_fp8.checkpoint.sharded_loading import loading_onto
from lightning_fp8.comm import full_state
from lightning_fp8.comm.meta_init import has_meta_tensors
from lightning_fp8.comm.ranks import disagreement
from lightning_fp8.comm.sharded_model import ShardedModel
from lightning_fp8.comm.sharding import (
    check_groups,
    keeping_attributes,
    move_all_but_shards,
    shard,
)
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.nn.patterns import Patterns, parse_patterns
from lightning_fp8.plugins.precision import Fp8Precision
from lightning_fp8.plugins.sharded_io import ShardedCheckpointIO
from lightning_fp8.strategies import refusals


class Fp8FSDPStrategy(ModelParallelStrategy):
    """Shards a module's repeated blocks over all processes, and runs its linear layers in fp8.

    Without a precision plugin it uses `Fp8Precision()`.

    Args:
        blocks: Classes or name globs of the modules to gather one at a time.
        shard_size: Shards within groups of this many ranks, each of which holds a whole replica.
        reshard_after_forward: False keeps each block gathered until its backward.
        cpu_offload: Keeps shards, their gradients and the optimizer on the CPU.
        fp8_all_gather: False gathers all weights in their own dtype.
        fp16_gradients, scale: Sends gradients as fp16, as `Fp16DDPStrategy(scale=)` does.
        save_distributed_checkpoint: Each rank writes its shards to a folder, in place of one file.
    """

    strategy_name = "fp8_fsdp"

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        blocks: Patterns = None,
        shard_size: int | None = None,
        reshard_after_forward: bool = True,
        cpu_offload: bool = False,
        fp8_all_gather: bool = True,
        fp16_gradients: bool = False,
        scale: bool = True,
        save_distributed_checkpoint: bool = False,
    ) -> None:
        super().__init__(
            tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout
        )
        self.options = Options(
            blocks=parse_patterns("blocks", blocks),
            shard_size=shard_size,
            reshard_after_forward=reshard_after_forward,
            cpu_offload=cpu_offload,
            fp8_all_gather=fp8_all_gather,
            fp16_gradients=fp16_gradients,
            scale=scale,
            save_distributed_checkpoint=save_distributed_checkpoint,
        )
        self._evaluation = contextlib.ExitStack()
        self._sharded_model: ShardedModel | None = None

    @property
    def save_distributed_checkpoint(self) -> bool:
        return self.options.save_distributed_checkpoint

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _sharded(self) -> ShardedModel:
        if self._sharded_model is None:
            raise RuntimeError("The model is not sharded yet. Do this in on_fit_start or later.")
        return self._sharded_model

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Every rank enters it. Inside, all weights are whole, and one rank can work alone."""
        return self._sharded.gathered()

    @property
    @override
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = plugin and Fp8Precision.in_place_of(plugin)

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        if type(super().checkpoint_io) is TorchCheckpointIO:
            self._checkpoint_io = ShardedCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def _configure_launcher(self) -> None:
        self.options.mesh_shape(self.num_nodes * self.num_processes)  # before any process starts
        if self.save_distributed_checkpoint:
            refusals.check_saves_shards(self.checkpoint_io)
        if self.num_nodes * self.num_processes > 1:  # notebooks refuse the launcher
            super()._configure_launcher()

    @override
    def _get_process_group_backend(self) -> str:
        needed = self.options.backend(self.root_device.type)
        return self._process_group_backend or needed or super()._get_process_group_backend()

    @override
    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()
        self._mesh = self.options.mesh(self.root_device.type)

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            refusals.check_trainable(self._module, callbacks, self.options.cpu_offload)
        if self.save_distributed_checkpoint:
            refusals.check_loggers(trainer.loggers)
        self.accelerator.setup(trainer)
        self._shard()
        # DTensor has no full support for inference mode.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if fitting:
            self.setup_optimizers(trainer)
            check_groups(group for each in self.optimizers for group in each.param_groups)
        self.setup_precision_plugin()

    def _shard(self, to_be_loaded: Collection[str] = ()) -> None:
        module, plugin = self._module, self.precision_plugin
        assert isinstance(plugin, Fp8Precision)
        refusals.check_precision(module, plugin.precision)
        if self._layer_sync is not None:
            self._layer_sync.apply(module)
        with keeping_attributes(module):
            plugin.convert_module(module)
            device = self.root_device
            self._sharded_model = shard(module, self._mesh, device, self.options, to_be_loaded)
            self.model_to_device()
        assert plugin.conversion is not None
        self._sharded.prepare(self.options, plugin.conversion)

    @override
    def model_to_device(self) -> None:
        if self.options.cpu_offload:
            move_all_but_shards(self._module, self.root_device)
            _update_properties(self._module, device=self.root_device)
        else:
            self._module.to(self.root_device)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, *args, **kwargs)
        if not self._module.automatic_optimization:
            with self._sharded.manual.step(self.optimizers), self._sharing_toggles():
                return step()
        if (output := self._sharded.run_step(step)) is None:
            self._sharded.finish_without_backward()
        return output

    @contextlib.contextmanager
    def _sharing_toggles(self) -> Iterator[None]:
        """Toggling an optimizer freezes shards, and the step runs on gathered copies."""

        def toggle_both(toggle: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
            self._sharded.manual.share_flags()
            toggle(optimizer)
            self._sharded.manual.share_flags()

        with contextlib.ExitStack() as undo:
            for name in ("toggle_optimizer", "untoggle_optimizer"):
                setattr(self._module, name, partial(toggle_both, getattr(self._module, name)))
                undo.callback(delattr, self._module, name)
            yield

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().validation_step, *args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().test_step, *args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(partial(super().predict_step, *args, **kwargs))

    def _evaluate(self, step: Callable[[], Any]) -> Any:
        output = self._sharded.run_step(step)
        self._sharded.finish_without_backward()
        return output

    @override
    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("inputs") is not None:
            raise ValueError(
                "backward(inputs=) cannot name sharded parameters, since their gathered copies get "
                "the gradients. Freeze the others in its place, as self.toggle_optimizer does."
            )
        with self._sharded.backward_from(closure_loss):
            return super().backward(closure_loss, *args, **kwargs)

    def _start_evaluation(self) -> None:
        """A rank with fewer batches would leave the others waiting for its shards."""
        trainer = self._module.trainer
        if trainer.predicting:
            batches: Any = trainer.num_predict_batches
        else:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        if disagreement(batches):
            self._evaluation.enter_context(self.gathered())

    def _end_evaluation(self) -> None:
        self._evaluation.close()

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_validation_end = on_test_end = on_predict_end = _end_evaluation

    @override
    def teardown(self) -> None:
        self._end_evaluation()
        super().teardown()
        self.checkpoint_io.teardown()

    # The parent class goes around `CheckpointIO`; the base class saves and loads through it.
    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any | None = None
    ) -> None:
        if self.save_distributed_checkpoint:
            path = self.broadcast(filepath)  # a metric in the name can differ between ranks
            self.checkpoint_io.save_checkpoint(as_sharded(checkpoint), path, storage_options)
        else:
            whole = full_state.gather_leftovers(checkpoint)
            Strategy.save_checkpoint(self, whole, filepath, storage_options)

    @override
    def load_checkpoint(
        self, checkpoint_path: _PATH, weights_only: bool | None = None
    ) -> dict[str, Any]:
        with loading_onto(self._mesh):
            return Strategy.load_checkpoint(self, self.broadcast(checkpoint_path), weights_only)

    restore_checkpoint_after_setup = Strategy.restore_checkpoint_after_setup
    lightning_restore_optimizer = Strategy.lightning_restore_optimizer

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        with self._sharded.showing_shards() if self._sharded_model else contextlib.nullcontext():
            return full_state.model_state(self._module, not self.save_distributed_checkpoint)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.save_distributed_checkpoint:
            return optimizer.state_dict()
        return full_state.gather_optimizer(optimizer)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        state = checkpoint["state_dict"]
        if has_meta_tensors(self._module) or any(isinstance(v, DTensor) for v in state.values()):
            self._shard(to_be_loaded=state.keys())
        self._module.load_state_dict(full_state.shard_model_state(state, self._module), strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(full_state.shard_optimizer_state(state, optimizer))


StrategyRegistry.register(
    Fp8FSDPStrategy.strategy_name,
    Fp8FSDPStrategy,
    description="FSDP2 with fp8 linear layers",
    override=True,
)
