"""The Lightning callback for activation checkpointing."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from typing_extensions import override

from lightning_fp8.nn.patterns import Patterns
from lightning_fp8.recompute.apply import apply_options
from lightning_fp8.recompute.budget import Planner
from lightning_fp8.recompute.options import Budget, Options
from lightning_fp8.recompute.report import RecomputeReport


class ActivationCheckpointing(Callback):
    """Calls `checkpoint_activations` when `fit` starts, with the same options."""

    def __init__(
        self,
        granularity: str = "full",
        method: str | None = None,
        num_layers: int | None = None,
        *,
        modules: Patterns = None,
        blocks: Patterns = None,
        memory_budget: Budget | str | None = None,
    ) -> None:
        self.options = Options.parse(
            granularity, method, num_layers, modules, blocks, memory_budget
        )
        self.report: RecomputeReport | None = None
        self._planner: Planner | None = None
        self._announced: dict[str, str] | None = None
        self._has_agreed = False

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, ActivationCheckpointing) for callback in callbacks) > 1:
            raise ValueError(
                "A second ActivationCheckpointing would replace the first. Use one, with a list "
                "for blocks= or modules=."
            )
        # Not in `setup`, which comes before `configure_model`.
        self.report, self._planner = apply_options(pl_module, self.options)
        if self._planner is not None:
            self._planner.agrees_after_backward = False
        self._announced, self._has_agreed = None, False
        self._announce()

    @override
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._planner is not None:
            self._planner.after_forward(pl_module, (), loss)

    @override
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._planner is not None and not self._has_agreed:
            self._has_agreed = True
            self._planner.agree()
        self._announce()

    def _announce(self) -> None:
        is_chosen = self._planner is None or self._planner.has_plan
        if self.report is not None and is_chosen and self.report.modes != self._announced:
            self._announced = dict(self.report.modes)
            rank_zero_info(str(self.report))
