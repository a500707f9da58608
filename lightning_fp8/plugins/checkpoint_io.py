"""The Lightning plugin for asynchronous checkpoints."""

import contextlib
import os
import weakref
from importlib.metadata import entry_points
from typing import Any

from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_fp8.checkpoint.checkpointer import Checkpointer
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.loading import load_verified
from lightning_fp8.checkpoint.sharded import failing_together, holds_shards, lay_out
from lightning_fp8.checkpoint.sharded_loading import is_folder, load_sharded
from lightning_fp8.nn.choices import check_flags
from lightning_fp8.plugins.training_saves import TrainingSaves

live_plugins: "weakref.WeakSet[SharedMemoryCheckpointIO]" = weakref.WeakSet()


class SharedMemoryCheckpointIO(CheckpointIO):
    """Copies each checkpoint to shared memory, and writes it from another process.

    With `overlap=True`, parameters and optimizer state are copied beside the next forward and
    backward. Nothing but the optimizer's step may then change them during training.
    """

    def __init__(self, *, overlap: bool = False) -> None:
        check_flags(overlap=overlap)
        self.overlap = overlap
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self._pid, self._checkpointer = os.getpid(), Checkpointer()
        # Set by the companion callback, for as long as the training loop runs.
        self.training: TrainingSaves | None = None
        live_plugins.add(self)

    @property
    def checkpointer(self) -> Checkpointer:
        if self._pid != os.getpid():  # a fork must leave its parent's writer and arena alone
            self._start_in_this_process()
        return self._checkpointer

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any | None = None
    ) -> None:
        """`storage_options` go to the fsspec file system of a URL."""
        checkpointer, location = self.checkpointer, Location.of(path, **(storage_options or {}))
        is_sharded = holds_shards(checkpoint)

        def state() -> Any:
            return lay_out(checkpoint, location) if is_sharded else checkpoint

        if self.training is not None:
            self.training.save(state(), location)
        elif isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint:
            # A Trainer's save outside its loop has no work to overlap, and is often read at once.
            _warn_unless_installed()
            with failing_together() if is_sharded else contextlib.nullcontext():
                checkpointer.save_now(state(), location)
        else:
            checkpointer.save(state(), location)

    @override
    def load_checkpoint(
        self,
        path: _PATH,
        map_location: Any | None = "cpu",
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """A folder always loads onto the CPU."""
        self.wait()
        if is_folder(location := Location.of(path)):
            return load_sharded(location, weights_only)
        return load_verified(location, map_location=map_location, weights_only=weights_only)

    @override
    def remove_checkpoint(self, path: _PATH) -> None:
        checkpointer = self.checkpointer
        (self.training or checkpointer).remove(Location.of(path))

    def wait(self) -> None:
        """Returns once every rank's saves are on disk. Raises `CheckpointError` if one failed."""
        checkpointer = self.checkpointer
        if self.training is not None:
            self.training.drain()
        checkpointer.wait()

    def end_training(self) -> None:
        """Waits, but leaves a failure for the next call to raise."""
        if self.training is not None and self._pid == os.getpid():
            self.training.drain()
        self.training = None

    @override
    def teardown(self) -> None:
        self.end_training()
        self.checkpointer.close()

    def __getstate__(self) -> dict[str, Any]:
        local = ("_pid", "_checkpointer", "training")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_in_this_process()


def _warn_unless_installed() -> None:
    if not entry_points(group="lightning.pytorch.callbacks_factory", name="lightning_fp8"):
        rank_zero_warn(
            "Checkpoints are written synchronously, because lightning_fp8 is imported but not "
            "installed, so Lightning cannot find its callback. Install it with pip."
        )
