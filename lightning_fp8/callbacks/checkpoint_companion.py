"""Tells `SharedMemoryCheckpointIO` where the training loop is. Lightning installs it by itself."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from typing_extensions import override

from lightning_fp8.plugins.checkpoint_io import SharedMemoryCheckpointIO, live_plugins
from lightning_fp8.plugins.checkpoint_names import Moment
from lightning_fp8.plugins.training_saves import TrainingSaves


def companions() -> list[Callback]:
    """The entry point that every new Trainer calls. Programs without the plugin get nothing."""
    return [CheckpointCompanion()] if live_plugins else []


def _plugin(trainer: Trainer) -> SharedMemoryCheckpointIO | None:
    plugin = trainer.strategy.checkpoint_io
    return plugin if isinstance(plugin, SharedMemoryCheckpointIO) else None


def _saves(trainer: Trainer) -> TrainingSaves | None:
    return plugin.training if (plugin := _plugin(trainer)) else None


class CheckpointCompanion(Callback):
    """Runs ahead of all other callbacks."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _plugin(trainer) is None:
            return
        owner: Any = trainer
        ours = CheckpointCompanion, _BeforeSavers, _AfterSavers
        others = [callback for callback in owner.callbacks if not isinstance(callback, ours)]
        savers = trainer.checkpoint_callbacks
        first = others.index(savers[0]) if savers else len(others)
        links = any(getattr(saver, "save_last", None) == "link" for saver in savers)
        last = [_AfterSavers()] if links else []
        owner.callbacks = [self, *others[:first], _BeforeSavers(), *others[first:], *last]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if plugin := _plugin(trainer):
            plugin.training = TrainingSaves(trainer, plugin.checkpointer, plugin.overlap)

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # At an epoch's end the savers run last, whatever the order of the callbacks.
        _after_savers(trainer)
        if any(isinstance(c, StochasticWeightAveraging) for c in trainer.callbacks):  # type: ignore[attr-defined]
            self._hold(trainer)

    def _hold(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if plugin := _plugin(trainer):
            plugin.checkpointer.hold()

    # Callbacks that average weights swap them in for validation.
    on_before_optimizer_step = on_validation_start = _hold

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if plugin := _plugin(trainer):
            plugin.end_training()
            plugin.wait()
            trainer.strategy.barrier("checkpoints written")

    @override
    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # A failed write is raised later, once the other callbacks have had their chance to save.
        if plugin := _plugin(trainer):
            plugin.end_training()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if plugin := _plugin(trainer):
            plugin.teardown()  # not every strategy does


class _BeforeSavers(Callback):
    """Runs just ahead of the checkpoint callbacks."""

    def _announce(self, trainer: Trainer, moment: Moment) -> None:
        if saves := _saves(trainer):
            saves.before_savers(moment)

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._announce(trainer, "batch")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._announce(trainer, "validation")

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._announce(trainer, "epoch")


def _after_savers(trainer: Trainer) -> None:
    if saves := _saves(trainer):
        saves.after_savers()


class _AfterSavers(Callback):
    """Runs last, to mend a link that `ModelCheckpoint` has just made to an unwritten file."""

    def _mend(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        _after_savers(trainer)

    on_train_batch_end = on_validation_end = _mend
