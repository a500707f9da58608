"""A model's conversion for the length of a run: what every front end keeps, saves and restores."""

import warnings
import weakref
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_fp8.health.keeping import Keeper
from lightning_fp8.nn.convert import convert_with, judge_layers
from lightning_fp8.nn.options import Options
from lightning_fp8.nn.report import Report
from lightning_fp8.recompute.apply import forget_plans


class Conversion:
    """Converts the model at once. With `keep_sensitive`, it does so again after the audit.

    Args:
        is_shared: Whether all ranks step this model together.
        announce: Prints each report that is news.
        earlier: The last report that was announced.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        device: torch.device,
        is_shared: bool,
        announce: Callable[[str], None],
        earlier: Report | None = None,
    ) -> None:
        self._options, self._device, self.announce = options, device, announce
        self._model: Callable[[], Any] = weakref.ref(model)
        self._group = dist.group.WORLD if is_shared else None
        self._optimizers: Container[Optimizer] | None = None
        self.after_change: weakref.WeakMethod | None = None
        self._keeper: Keeper | None = None
        if options.keep_sensitive is not None:
            reasons = judge_layers(model, options, device)[0]
            names = [name for name, why in reasons.items() if why is None]
            self._keeper = Keeper(model, names, options, device, self._group)
        self._convert(earlier)

    def _convert(self, earlier: Report | None) -> None:
        self._held_back = {} if self._keeper is None else self._keeper.held_back
        self.is_auditing = self._keeper is not None and not self._keeper.has_chosen
        self.report = convert_with(self._model(), self._options, self._device, self._held_back)
        if self.report != earlier and (self.report.converted or self._held_back):
            self.announce(str(self.report))
        self.follow(self._optimizers)

    def follow(self, optimizers: Container[Optimizer] | None) -> None:
        """Tells it which optimizers belong to the run."""
        self._optimizers = optimizers
        if (history := self.report.history) is not None:
            history.process_group, history.optimizers = self._group, optimizers

    def settle(self) -> None:
        """Puts the audit's choice into effect, once there is one. Call it between steps."""
        if self._keeper is not None and self._keeper.held_back != self._held_back:
            with torch.inference_mode(False):  # this step may be one of evaluation
                self._convert(self.report)
                forget_plans(self._model())
                if self.after_change is not None and (follow_change := self.after_change()):
                    follow_change()

    def forward(self) -> AbstractContextManager[None]:
        """Put it around each forward."""
        self.settle()
        return self._auditing(is_backward=False)

    def backward(self) -> AbstractContextManager[None]:
        return self._auditing(is_backward=True)

    def _auditing(self, is_backward: bool) -> AbstractContextManager[None]:
        if self._keeper is None or not self.is_auditing:
            return nullcontext()
        return self._keeper.auditing(is_backward)

    def warn_if_unchosen(self, consequence: str) -> None:
        if self._keeper is not None and not self._keeper.has_chosen:
            warnings.warn(f"keep_sensitive has made no choice, so {consequence}", stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        parts = {"sensitive": self._keeper, "amax_history": self.report.history}
        return {name: part.state_dict() for name, part in parts.items() if part is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._keeper is not None and "sensitive" in state:
            self._keeper.load_state_dict(state["sensitive"])
            self.settle()
        if self.report.history is not None and "amax_history" in state:
            self.report.history.load_state_dict(state["amax_history"])

    def close(self) -> None:
        self._group = self.after_change = None
        self.follow(None)
        if self._keeper is not None:
            self._keeper.group = None

    def __getstate__(self) -> dict[str, Any]:
        # A Trainer is pickled to start processes, each of which converts the model again.
        return {"report": self.report, "_keeper": None}
