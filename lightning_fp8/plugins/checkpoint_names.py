"""Foresees which names a `ModelCheckpoint` will look for on disk, to find one that is free.

Every private name of `ModelCheckpoint` that the package uses is here.
"""

import inspect
import math
import re
import time
from collections.abc import Iterator
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fp8.checkpoint.files import Location

Moment = Literal["batch", "validation", "epoch"]
_HARMLESS_OVERRIDES = ("__init__", "setup", "state_dict", "load_state_dict")
_SECONDS_TO_NEXT_CALLBACK = 1.0  # at most
_WILDCARD = "\x01"


def overridden_methods(callback: ModelCheckpoint) -> list[str]:
    """With one of these, it may save at any time or read a file straight after saving it."""
    return [
        name
        for name, stock in inspect.getmembers(ModelCheckpoint, inspect.isfunction)
        if name not in _HARMLESS_OVERRIDES and getattr(type(callback), name) is not stock
    ]


def due(
    callbacks: list[ModelCheckpoint], trainer: Trainer, moment: Moment
) -> list[ModelCheckpoint]:
    """Those that may save in the hook that is about to run."""
    found: list[ModelCheckpoint] = []
    for callback in callbacks:
        # A timer can run out at any time during an earlier callback's save.
        if _may_save(callback, trainer, moment, math.inf if found else _SECONDS_TO_NEXT_CALLBACK):
            found.append(callback)
    return found


def _may_save(callback: ModelCheckpoint, trainer: Trainer, moment: Moment, lead: float) -> bool:
    if callback._should_skip_saving_checkpoint(trainer):
        return False
    if moment == "batch":
        steps = callback._every_n_train_steps
        interval, since = callback._train_time_interval, callback._last_time_checked
        if interval is not None:
            return since is None or time.monotonic() + lead >= since + interval.total_seconds()
        return steps > 0 and trainer.global_step % steps == 0
    if (moment == "epoch") != callback._should_save_on_train_epoch_end(trainer):
        return False
    return bool(callback.every_n_epochs) or callback._defer_save_until_validation


def files_of(callback: ModelCheckpoint) -> Iterator[str]:
    """It notes a file's name before it saves the file."""
    best = callback.best_model_path, *reversed(callback.best_k_models)
    return map(path_of, (callback.last_model_path, *best))


def path_of(name: str) -> str:
    return name and Location.of(name).path


def contests_a_link(callback: ModelCheckpoint, callbacks: list[ModelCheckpoint]) -> bool:
    """Whether it is one of several that keep a last.ckpt in one folder, one of them as a link."""
    kinds = [c.save_last for c in callbacks if c.save_last and c.dirpath == callback.dirpath]
    return bool(callback.save_last) and len(kinds) > 1 and "link" in kinds


def latest_save(callback: ModelCheckpoint) -> str:
    return path_of(callback._last_checkpoint_saved)


class _AnyValue:
    def __format__(self, spec: str) -> str:
        return _WILDCARD


class _AnyMetrics(dict[str, Any]):
    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> _AnyValue:
        return _AnyValue()


def sought_names(
    callback: ModelCheckpoint, trainer: Trainer, only_last: bool
) -> list[re.Pattern[str]]:
    """Patterns for the paths whose existence could change the name of its next files."""
    if not callback._enable_version_counter:
        return []
    counters = {"step": trainer.global_step, "epoch": trainer.current_epoch}
    # A logged metric of the same name takes a counter's place.
    known = _AnyMetrics({n: v for n, v in counters.items() if n not in trainer.callback_metrics})
    templates = [callback.filename] if callback.save_top_k and not only_last else []
    templates += [callback.CHECKPOINT_NAME_LAST] if callback.save_last else []
    patterns = []
    for template in templates:
        path = path_of(callback.format_checkpoint_name(known, template))
        stem = re.escape(path.removesuffix(callback.FILE_EXTENSION)).replace(_WILDCARD, ".*")
        version = re.escape(callback.CHECKPOINT_JOIN_CHAR) + r"v\d+"
        patterns.append(re.compile(f"{stem}({version})?{re.escape(callback.FILE_EXTENSION)}"))
    return patterns
