"""Saves during one training loop, such that what reads the disk directly sees no difference."""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_fp8.checkpoint.checkpointer import Checkpointer
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.links import LinkKeeper
from lightning_fp8.plugins import checkpoint_names as names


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
        self._uploaders = [log for log in trainer.loggers if getattr(log, "_log_model", False)]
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
        self._prepares = bool(self._savers) and trainer.is_global_zero and not self._synchronous
        self._first_step = trainer.global_step
        # The callbacks that may save in the current hook, and the last save there.
        self._due: list[ModelCheckpoint] = []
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
        """Call this ahead of each hook in which a `ModelCheckpoint` can save."""
        if not self._trainer.is_global_zero:
            return
        self.after_savers()
        self._checkpointer.check()
        if self._prepares and self._trainer.global_step > self._first_step:
            self._prepare()  # not sooner, since the first step makes the optimizer's state
        self._due = [s for s in self._savers if names.may_save(s, self._trainer, moment)]
        pending = self._checkpointer.pending
        if not pending or (self._due and self._must_be_on_disk(pending)):
            self.wait()

    def after_savers(self) -> None:
        self._due, self._just_saved = [], None
        self._links.fall_back()

    def _must_be_on_disk(self, pending: list[tuple[Location, bool]]) -> bool:
        behind = self._links.is_behind or bool(self._unannounced)
        return behind or any(self._seekers(*job) for job in pending)

    def _sought(self) -> Iterator[re.Pattern[str]]:
        return (name for saver in self._due for name in names.sought_names(saver, self._trainer))

    def _seekers(self, location: Location, will_exist: bool) -> int:
        """How many searches for a free name would go wrong while this job is pending."""
        count = sum(bool(name.fullmatch(location.path)) for name in self._sought())
        return count if count and location.exists() != will_exist else 0

    def save(self, checkpoint: dict[str, Any], location: Location) -> None:
        if self._links.is_behind:
            self.drain()
        owner = next((saver for saver in self._due if location.path in _files_of(saver)), None)
        just_saved, self._just_saved = self._just_saved, None
        if self._must_block(location, owner):
            self.drain()
            self._checkpointer.save_now(checkpoint, location)
            return
        # Only Lightning's code runs between a callback's own save and its save of last.ckpt.
        unchanged = (
            owner is not None
            and owner.save_last is True
            and not self._has_save_hooks
            and _path(owner.last_model_path) == location.path != just_saved
            and _path(names.latest_save(owner)) == just_saved
        )
        overlapped = self._stepped_tensors() if self._overlap else ()
        self._checkpointer.save(checkpoint, location, overlapped, unchanged)
        self._prepares, self._just_saved = False, location.path
        if self._uploaders and owner is not None and owner not in self._unannounced:
            self._unannounced.append(owner)

    def _must_block(self, location: Location, owner: ModelCheckpoint | None) -> bool:
        # Lightning's SLURM handler asks for the requeue straight after its save.
        if self._synchronous or os.path.basename(location.path).startswith("hpc_ckpt_"):
            return True
        if owner is not None and owner.save_last == "link" and owner.save_top_k:
            # The first link shows that links work here. Where they do not, Lightning copies.
            link = Location(owner.last_model_path)
            if not self._links.watch(link.path) or self._seekers(link, False) > 1:
                return True
        return self._seekers(location, True) > (owner is not None)

    def remove(self, location: Location) -> None:
        if self._checkpointer.pending and self._links.postpones(location):
            return
        self._checkpointer.remove(location)
        if self._seekers(location, False) > 1:
            self.wait()

    def wait(self) -> None:
        self.drain()
        self._checkpointer.check()

    def drain(self) -> None:
        """Finishes the writes and all that awaited them, but raises no failure."""
        succeeded = self._checkpointer.drain()
        for removal in self._links.catch_up():
            if succeeded:
                self._checkpointer.remove(removal)
                succeeded = self._checkpointer.drain()
        savers, self._unannounced = self._unannounced, []
        for saver in savers:
            for logger in self._uploaders:
                logger.after_save_checkpoint(saver)

    def _optimizer_state(self) -> Iterator[Tensor]:
        for optimizer in self._trainer.optimizers:
            for state in optimizer.state.values():
                yield from filter(
                    torch.is_tensor, state.values() if isinstance(state, dict) else ()
                )

    def _stepped_tensors(self) -> list[Tensor]:
        groups = [group for each in self._trainer.optimizers for group in each.param_groups]
        params = [param for group in groups for param in group["params"]]
        return [t for t in (*params, *self._optimizer_state()) if t.layout is torch.strided]

    def _prepare(self) -> None:
        self._prepares, module = False, self._trainer.lightning_module
        # A hook most often drops frozen weights. A wrong guess only slows the first save.
        tensors = [p for p in module.parameters() if p.requires_grad or not self._has_save_hooks]
        state = [] if all(s.save_weights_only for s in self._savers) else self._optimizer_state()
        size = sum(t.numel() * t.element_size() for t in (*tensors, *module.buffers(), *state))
        try:
            self._checkpointer.prepare(size, self._trainer.strategy.root_device)
        except MemoryError as error:
            rank_zero_warn(f"The first checkpoint is likely to fail. {error}")


def _path(name: str) -> str:
    return name and Location.of(name).path


def _files_of(saver: ModelCheckpoint) -> Iterator[str]:
    """It notes a file's name before it saves the file."""
    return map(
        _path, (saver.last_model_path, saver.best_model_path, *reversed(saver.best_k_models))
    )
