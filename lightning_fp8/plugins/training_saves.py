"""Saves during one training loop, such that what reads the disk directly sees no difference."""

import os
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_fp8.checkpoint.checkpointer import Checkpointer
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.links import LinkKeeper
from lightning_fp8.plugins import checkpoint_names as names
from lightning_fp8.plugins.trainer_tensors import likely_size, stepped_tensors


class TrainingSaves:
    def __init__(self, trainer: Trainer, checkpointer: Checkpointer, overlap: bool) -> None:
        self._trainer, self._checkpointer, self._links = trainer, checkpointer, LinkKeeper()
        module = trainer.lightning_module
        self._savers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint)]
        if overlap and not module.automatic_optimization:
            raise ValueError(
                "overlap=True holds back Lightning's optimizer step, which manual optimisation can "
                "go around. Leave overlap out."
            )
        self._overlap = overlap
        # Lightning's own loggers skip missing files, so they can be told again later.
        loggers = trainer.loggers if trainer.is_global_zero else []
        self._uploaders = [log for log in loggers if getattr(log, "_log_model", False)]
        self._unannounced: list[ModelCheckpoint] = []
        reader = next(self._immediate_readers(), None)
        if reader:
            rank_zero_warn(
                f"Checkpoints are written synchronously, because {reader} may read a file as soon "
                "as it is saved. To keep them asynchronous, move that work to a callback that "
                "calls the plugin's wait() first."
            )
        self._synchronous = reader is not None
        self._has_save_hooks = is_overridden("on_save_checkpoint", module, LightningModule) or any(
            is_overridden("on_save_checkpoint", callback, Callback)
            for callback in trainer.callbacks  # type: ignore[attr-defined]
        )
        self._is_sharded = getattr(trainer.strategy, "save_distributed_checkpoint", False)
        self._writes = trainer.is_global_zero or self._is_sharded
        self._prepares = bool(self._savers) and not self._synchronous
        self._first_step = trainer.global_step
        # The callbacks that may save in the current hook, and the last save's owner and path.
        self._due: list[ModelCheckpoint] = []
        self._owner: ModelCheckpoint | None = None
        self._just_saved: str | None = None

    def _immediate_readers(self) -> Iterator[str]:
        for saver in self._savers:
            yield from (
                f"{type(saver).__name__}.{name}" for name in names.overridden_methods(saver)
            )
            for logger in self._trainer.loggers:
                if not type(logger).after_save_checkpoint.__module__.startswith("lightning."):
                    yield f"{type(logger).__name__}.after_save_checkpoint"

    def before_savers(self, moment: names.Moment) -> None:
        """Call this just ahead of the checkpoint callbacks, in each hook where they can save."""
        if not self._writes:
            return
        self.after_savers()
        self._checkpointer.check()
        if not self._checkpointer.pending:
            self.wait()
        if self._prepares and self._trainer.global_step > self._first_step:
            self._prepare()  # not sooner, since the first step makes the optimizer's state
        self._due = names.due(self._savers, self._trainer, moment)
        is_behind = self._links.is_behind or self._unannounced
        pending = self._checkpointer.pending
        if self._due and (is_behind or any(self._is_sought(*job) for job in pending)):
            self.wait()
            self._due = names.due(self._savers, self._trainer, moment)

    def after_savers(self) -> None:
        self._due, self._owner, self._just_saved = [], None, None
        self._links.fall_back()

    def _is_sought(self, location: Location, will_exist: bool) -> bool:
        """Whether a search for a free name, still to come in this hook, would be misled."""
        for saver in self._due if self._trainer.is_global_zero else ():
            is_owner = saver is self._owner  # and so it has chosen the name of its own file
            if is_owner and will_exist and location.path == names.path_of(saver.last_model_path):
                continue
            sought = names.sought_names(saver, self._trainer, only_last=is_owner)
            if any(name.fullmatch(location.path) for name in sought):
                return location.exists() != will_exist
        return False

    def save(self, checkpoint: Any, location: Location) -> None:
        if self._links.is_behind:
            self.drain()
        owners = [saver for saver in self._due if location.path in names.files_of(saver)]
        owner = self._owner = owners[0] if len(owners) == 1 else None
        just_saved, self._just_saved = self._just_saved, None
        if len(owners) > 1 or self._must_block(location):
            self.drain()
            self._checkpointer.save_now(checkpoint, location)
            return
        # Only Lightning's code runs between a callback's own save and its save of last.ckpt.
        unchanged = (
            owner is not None
            and owner.save_last is True
            and not self._has_save_hooks
            and names.path_of(owner.last_model_path) == location.path != just_saved
            and names.latest_save(owner) == just_saved
        )
        overlapped = stepped_tensors(self._trainer) if self._overlap else ()
        self._checkpointer.save(checkpoint, location, overlapped, unchanged)
        self._prepares, self._just_saved = False, location.path
        if self._uploaders and owner is not None and owner not in self._unannounced:
            self._unannounced.append(owner)

    def _must_block(self, location: Location) -> bool:
        # Lightning's SLURM handler asks for the requeue straight after its save.
        if self._synchronous or os.path.basename(location.path).startswith("hpc_ckpt_"):
            return True
        if (owner := self._owner) is not None and self._trainer.is_global_zero:
            if names.contests_a_link(owner, self._savers):
                return True
            # The first link shows that links work here. Where they do not, Lightning copies.
            is_linked = owner.save_last == "link" and owner.save_top_k
            if is_linked and not self._links.watch(owner.last_model_path):
                return True
        return self._is_sought(location, True)

    def remove(self, location: Location) -> None:
        # Lightning takes the name of a link whose file has gone as free.
        folders = (str(saver.dirpath) for saver in self._savers if saver.save_last == "link")
        frees_a_name = any(self._links.has_other_link(location, folder) for folder in folders)
        if self._checkpointer.pending and not frees_a_name and self._links.postpones(location):
            return
        self._checkpointer.remove(location)
        if frees_a_name or self._is_sought(location, False):
            self.wait()

    def wait(self) -> None:
        self.drain()
        self._checkpointer.check()

    def drain(self) -> None:
        """Finishes the writes and all that awaited them, but raises no failure."""
        self._links.fall_back()
        succeeded = self._checkpointer.drain()
        for removal in self._links.catch_up():
            if succeeded:
                self._checkpointer.remove(removal)
                succeeded = self._checkpointer.drain()
        savers, self._unannounced = self._unannounced, []
        for saver in savers:
            for logger in self._uploaders:
                logger.after_save_checkpoint(saver)

    def _prepare(self) -> None:
        self._prepares, strategy = False, self._trainer.strategy
        goes_around = isinstance(strategy, FSDPStrategy | DeepSpeedStrategy)
        if goes_around or type(strategy) is ModelParallelStrategy:
            return
        weights_only = all(saver.save_weights_only for saver in self._savers)
        # A hook most often drops frozen weights. A wrong guess only slows the first save.
        size = likely_size(
            self._trainer, not self._has_save_hooks, not weights_only, self._is_sharded
        )
        try:
            self._checkpointer.prepare(size, strategy.root_device)
        except MemoryError as error:
            rank_zero_warn(f"The first checkpoint is likely to fail. {error}")
