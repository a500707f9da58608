"""The "fp8_fsdp" strategy: FSDP2 on an unmodified LightningModule."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.precision import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_fp8.comm import full_state
from lightning_fp8.comm.ranks import disagreement
from lightning_fp8.comm.sharding import Root, shard
from lightning_fp8.plugins.precision import PRECISIONS, Fp8Precision
from lightning_fp8.strategies import refusals


class Fp8FSDPStrategy(ModelParallelStrategy):
    """Shards a module's repeated blocks over all processes, and runs its linear layers in fp8.

    Without a precision plugin it uses `Fp8Precision()`. A checkpoint is one ordinary file, the same
    as one device would write, and goes through the `CheckpointIO` plugin.
    """

    strategy_name = "fp8_fsdp"

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(
            tensor_parallel_size=1, process_group_backend=process_group_backend, timeout=timeout
        )

    @property
    def _root(self) -> Root:
        assert isinstance(self.model, Root)
        return self.model

    @property
    @override
    def precision_plugin(self) -> Precision:
        return super().precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # Lightning hands over its stock plugin for `precision=`, whose default is 32-true.
        if type(plugin) is Precision:
            plugin = Fp8Precision()
        elif type(plugin) in (MixedPrecision, HalfPrecision):
            asked: Any = plugin and plugin.precision
            if asked in PRECISIONS:
                plugin = Fp8Precision(precision=asked)
        if plugin is not None and not isinstance(plugin, Fp8Precision):
            raise ValueError(
                f'"fp8_fsdp" trains in fp8 and bf16, but got {type(plugin).__name__} '
                f"({plugin.precision}). Leave out `precision=`, or pass plugins=[Fp8Precision()]."
            )
        self._precision_plugin = plugin

    @override
    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    @override
    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        assert module is not None
        assert self.accelerator is not None
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            refusals.check_trainable(module, trainer.callbacks)  # type: ignore[attr-defined]
        self.accelerator.setup(trainer)
        if self._layer_sync is not None:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self.model = shard(module, self.device_mesh["data_parallel"], self.root_device)
        self.model_to_device()
        self._root.watch_shards()
        # FSDP2 reuses its buffers, and could not train with ones made in inference mode.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        if fitting:
            self.setup_optimizers(trainer)
            refusals.check_optimizers(self.optimizers)
        self.setup_precision_plugin()

    @override
    def model_to_device(self) -> None:
        # On the module and not the root, so that `self.device` follows.
        assert self.lightning_module is not None
        self.lightning_module.to(self.root_device)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        return self._without_backward(output) if output is None else output

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._without_backward(super().validation_step(*args, **kwargs))

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._without_backward(super().test_step(*args, **kwargs))

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._without_backward(super().predict_step(*args, **kwargs))

    def _without_backward(self, output: Any) -> Any:
        self._root.finish_without_backward(self.root_device)
        return output

    @override
    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._root.lockstep is not None:
            self._root.lockstep.start_backward()

    @override
    def post_backward(self, closure_loss: Tensor) -> None:
        if self._root.lockstep is not None:
            self._root.lockstep.finish_backward(self.root_device)

    def _start_evaluation(self) -> None:
        """A rank with fewer batches would leave the others waiting for its shards."""
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if trainer.predicting:
            batches: Any = trainer.num_predict_batches
        else:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        if disagreement(batches):
            self._root.keep_gathered()

    def _end_evaluation(self) -> None:
        if isinstance(self.model, Root):  # teardown also follows a refused set-up
            self.model.release()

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
        whole = full_state.gather_leftovers(checkpoint)
        Strategy.save_checkpoint(self, whole, filepath, storage_options)

    load_checkpoint = Strategy.load_checkpoint
    restore_checkpoint_after_setup = Strategy.restore_checkpoint_after_setup
    lightning_restore_optimizer = Strategy.lightning_restore_optimizer

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return full_state.gather_model(self.lightning_module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return full_state.gather_optimizer(optimizer)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        state = full_state.shard_model_state(checkpoint["state_dict"], self.lightning_module)
        self.lightning_module.load_state_dict(state, strict=strict)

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
