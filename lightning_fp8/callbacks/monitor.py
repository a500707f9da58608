"""The Lightning callback that logs fp8's health."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from typing_extensions import override

from lightning_fp8.health.monitor import Monitor
from lightning_fp8.health.watch import Figures
from lightning_fp8.nn.linear import Fp8Layer
from lightning_fp8.plugins.precision import Fp8Precision


class Fp8Monitor(Callback):
    """Logs what each fp8 layer's casts lose, and names the layer where an inf or NaN begins.

    Args:
        every_n_steps: How often it measures. `latest[layer][operand]` holds the last figures.
        min_snr_db: It warns of a cast whose signal-to-noise ratio is lower.
        max_flushed: It warns of a cast that turns a larger share of its values to zero.
    """

    def __init__(
        self, every_n_steps: int = 250, *, min_snr_db: float = 20.0, max_flushed: float = 0.5
    ) -> None:
        self._monitor = Monitor(every_n_steps, min_snr_db, max_flushed)
        self.latest: Figures = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module, step: int) -> Iterator[dict[str, float]]:
        """For your own loop: every rank puts it around a batch's forward and backward.

        It gives a dict, which holds the figures to log once a measured batch has ended.
        """
        metrics: dict[str, float] = {}
        self._monitor.start_batch(model, step)
        try:
            yield metrics
        finally:
            self._monitor.abort_batch()
        metrics |= self._end_batch(next(model.parameters()).device)

    def _end_batch(self, device: torch.device) -> dict[str, float]:
        figures = self._monitor.end_batch(device)
        self.latest = figures or self.latest
        return {
            f"fp8/{name}/{operand}_{figure}": value
            for name, operands in figures.items()
            for operand, found in operands.items()
            for figure, value in found.items()
        }

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if sum(isinstance(c, Fp8Monitor) for c in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            raise ValueError("A second Fp8Monitor would take the layers from the first. Use one.")
        has_fp8 = any(isinstance(module, Fp8Layer) for module in pl_module.modules())
        if not (has_fp8 or isinstance(trainer.precision_plugin, Fp8Precision)):
            raise ValueError(
                "Fp8Monitor would do nothing, since no layer runs in fp8. Add "
                "plugins=[Fp8Precision()], or leave it out."
            )

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._monitor.start_batch(pl_module, _logged_step(trainer))

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if metrics := self._end_batch(trainer.strategy.root_device):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, _logged_step(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.abort_batch()  # which the module may have skipped

    def close(self, *_: Any, **__: Any) -> None:
        """Ends your own loop: it reads the last batch, and lets go of the model."""
        self._monitor.stop()

    on_train_end = on_exception = close


def _logged_step(trainer: Trainer) -> int:
    # What `self.log` uses. `global_step` counts the steps of each optimizer.
    return trainer.fit_loop.epoch_loop._batches_that_stepped
