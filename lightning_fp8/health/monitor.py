"""Decides which batches are measured, and what is worth a warning."""

import contextlib
import warnings

import torch
import torch.distributed as dist
from torch import nn

from lightning_fp8.health.trail import Trail
from lightning_fp8.health.watch import Figures, Watch

_OPERAND_NAMES = {"input": "input", "weight": "weight", "grad": "gradient"}


class Monitor:
    """Call `start_batch` and `end_batch` around each training batch, on every rank."""

    def __init__(self, every_n_steps: int, min_snr_db: float, max_flushed: float) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(f"every_n_steps must be an integer, 1 or more, not {every_n_steps!r}.")
        if type(min_snr_db) not in (int, float) or not 0 <= min_snr_db <= 100:
            raise ValueError(f"min_snr_db must be from 0 to 100 decibels, not {min_snr_db!r}.")
        if type(max_flushed) not in (int, float) or not 0 <= max_flushed <= 1:
            raise ValueError(f"max_flushed must be a share from 0 to 1, not {max_flushed!r}.")
        self.every_n_steps = every_n_steps
        self.min_snr_db, self.max_flushed = min_snr_db, max_flushed
        self._watch: Watch | None = None
        self._eager = contextlib.ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._measured_step: int | None = None
        self._unread: list[Trail] = []
        self._last_read: Trail | None = None
        self._warned: set[str] = set()
        self._has_found_fault = False

    def start_batch(self, model: nn.Module, step: int) -> None:
        """Of the batches that accumulate into one step, it measures the first."""
        self.abort_batch()  # a skipped one has no end
        is_due = step % self.every_n_steps == 0 and step != self._measured_step
        if self._watch is None or not self._watch.layers:
            self._watch, is_due = Watch(model), True
        elif model is not self._watch.model:
            raise ValueError("A monitor watches one model. Make another Fp8Monitor for this one.")
        if measures := is_due and bool(self._watch.layers):
            self._measured_step = step
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        self._watch.start(Trail(step), measures)

    def end_batch(self, device: torch.device) -> Figures:
        """Empty, unless this batch was measured."""
        assert self._watch is not None
        self.abort_batch()
        figures = self._watch.finish(device)
        self._warn_of_losses(figures)
        # The newest is left for the next batch if reading it would wait for the GPU.
        self._read_trails(leaves_newest=not all(trail.has_arrived for trail in self._unread))
        return figures

    def abort_batch(self) -> None:
        """Stops watching it, with no collective."""
        self._eager.close()
        if self._watch is not None and (trail := self._watch.trail) is not None:
            self._watch.trail = None
            trail.end()
            self._unread.append(trail)

    def stop(self) -> None:
        """Also after an exception, which a NaN may have caused."""
        self.abort_batch()
        if self._watch is not None:
            self._watch.close()
            self._read_trails(leaves_newest=False)
        self._watch = None
        self._reset()

    def _read_trails(self, leaves_newest: bool) -> None:
        while len(self._unread) > leaves_newest:
            earlier, self._last_read = self._last_read, self._unread.pop(0)
            if not self._has_found_fault and (fault := self._last_read.first_fault()):
                self._has_found_fault = True
                rank = f"Rank {dist.get_rank()}: " if dist.is_initialized() else ""
                warnings.warn(rank + fault + self._doubt(earlier), stacklevel=1)

    def _doubt(self, earlier: Trail | None) -> str:
        assert self._watch is not None
        for trail in filter(None, (earlier, self._last_read)):
            if self._watch.layers.keys() - {name for name, _ in trail.casts}:
                return (
                    " Not every layer was seen. If some are compiled, it may have begun earlier: "
                    "resume from a checkpoint with every_n_steps=1."
                )
        return ""

    def _warn_of_losses(self, figures: Figures) -> None:
        bad = [
            (found["snr_db"], name, operand, found["flushed"])
            for name, operands in figures.items()
            for operand, found in operands.items()
            if name not in self._warned
            and 0 < found["amax"] < torch.inf
            and "snr_db" in found
            and (found["snr_db"] < self.min_snr_db or found["flushed"] > self.max_flushed)
        ]
        names = dict.fromkeys(name for _, name, _, _ in sorted(bad))
        self._warned.update(names)
        if bad and not (dist.is_initialized() and dist.get_rank()):
            snr, name, operand, flushed = min(bad)
            others = f" The same goes for {', '.join(list(names)[1:])}." if len(names) > 1 else ""
            warnings.warn(
                f"fp8 loses much of the {_OPERAND_NAMES[operand]} of {name}: {flushed:.0%} of its "
                f"values flush to zero, and its signal-to-noise ratio is {snr:.0f} dB. Try "
                f"{self._remedies(name, operand)}.{others}",
                stacklevel=1,
            )

    def _remedies(self, name: str, operand: str) -> str:
        assert self._watch is not None
        recipe = self._watch.layers[name].fp8_recipe
        scaling = recipe.operand(operand).scaling
        remedies = {
            'recipe="rowwise"': scaling == "tensor",
            'recipe="blockwise"': scaling == "row",
            'grad_format="e5m2"': operand == "grad" and recipe.grad_format == "e4m3",
            f"skip=[{name!r}]": True,
        }
        return " or ".join(remedy for remedy, helps in remedies.items() if helps)
