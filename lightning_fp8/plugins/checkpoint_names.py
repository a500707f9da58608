"""Foresees which names a `ModelCheckpoint` will look for on disk, to find one that is free.

Every private name of `ModelCheckpoint` that the package uses is here.
"""

import inspect
import re
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fp8.checkpoint.files import Location

Moment = Literal["batch", "validation", "epoch"]
_HARMLESS_OVERRIDES = ("__init__", "setup", "state_dict", "load_state_dict")
_WILDCARD = "\x01"


def overridden_methods(callback: ModelCheckpoint) -> list[str]:
    """With one of these, it may save at any time or read a file straight after saving it."""
    return [
        name
        for name, stock in inspect.getmembers(ModelCheckpoint, inspect.isfunction)
        if name not in _HARMLESS_OVERRIDES and getattr(type(callback), name) is not stock
    ]


def may_save(callback: ModelCheckpoint, trainer: Trainer, moment: Moment) -> bool:
    if callback._should_skip_saving_checkpoint(trainer):
        return False
    if moment == "batch":
        steps = callback._every_n_train_steps
        timed = callback._train_time_interval is not None
        return timed or (steps > 0 and trainer.global_step % steps == 0)
    if (moment == "epoch") != callback._should_save_on_train_epoch_end(trainer):
        return False
    return bool(callback.every_n_epochs) or callback._defer_save_until_validation


def latest_save(callback: ModelCheckpoint) -> str:
    return callback._last_checkpoint_saved


class _AnyValue:
    def __format__(self, spec: str) -> str:
        return _WILDCARD


class _AnyMetrics(dict[str, Any]):
    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> _AnyValue:
        return _AnyValue()


def sought_names(callback: ModelCheckpoint, trainer: Trainer) -> list[re.Pattern[str]]:
    """Patterns for the paths whose existence could change the name of its next files."""
    if not callback._enable_version_counter:
        return []
    counters = {"step": trainer.global_step, "epoch": trainer.current_epoch}
    # A logged metric of the same name takes a counter's place.
    known = _AnyMetrics({n: v for n, v in counters.items() if n not in trainer.callback_metrics})
    templates = [callback.filename] if callback.save_top_k else []
    templates += [callback.CHECKPOINT_NAME_LAST] if callback.save_last else []
    patterns = []
    for template in templates:
        path = Location.of(callback.format_checkpoint_name(known, template)).path
        stem = re.escape(path.removesuffix(callback.FILE_EXTENSION)).replace(_WILDCARD, ".*")
        version = re.escape(callback.CHECKPOINT_JOIN_CHAR) + r"v\d+"
        patterns.append(re.compile(f"{stem}({version})?{re.escape(callback.FILE_EXTENSION)}"))
    return patterns
