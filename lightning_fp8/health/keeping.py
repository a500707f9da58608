"""`keep_sensitive`: audits a run's first batches, and holds the most sensitive layers back."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_fp8.health.sensitivity import Sensitivity, most_sensitive
from lightning_fp8.nn.history import check_version
from lightning_fp8.nn.options import Options
from lightning_fp8.nn.products import Plan

AUDITED_BATCHES = 8
STATE_VERSION = 1
_ATTRIBUTE = "_fp8_sensitive"


class Keeper:
    """`held_back` has each layer that stays in high precision for now, with its reason.

    Its state stays with the model, so that a later run of that model needs no second audit.
    """

    def __init__(
        self,
        model: nn.Module,
        names: list[str],
        options: Options,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        assert options.keep_sensitive is not None
        self._budget, self.group = float(options.keep_sensitive), group
        layers = {name: model.get_submodule(name) for name in names}
        self._sensitivity = Sensitivity(layers, [Plan.of(options.recipe, options.emulate)], device)
        self._state: dict[str, Any] = vars(model).setdefault(_ATTRIBUTE, {})
        self.load_state_dict(dict(self._state))

    @property
    def has_chosen(self) -> bool:
        return self._state["kept"] is not None

    @contextlib.contextmanager
    def auditing(self, is_backward: bool) -> Iterator[None]:
        """Each backward counts as a batch, so a model that gets no gradient is done as well."""
        with self._sensitivity.measuring():
            yield
        if is_backward or self._sensitivity.has_scores:
            self._add_batch()

    def _add_batch(self) -> None:
        totals = self._sensitivity.take()
        if self.has_chosen:
            return
        if self.group is not None:
            dist.all_reduce(totals, group=self.group)
        if not totals.isfinite().all():
            warnings.warn(
                "A batch gave an inf or NaN in bf16, before fp8 had started. keep_sensitive does "
                "not count such batches.",
                stacklevel=1,
            )
            return
        for name, (flops, score) in zip(self._sensitivity.layers, totals.tolist(), strict=True):
            self._state["flops"][name] += flops
            self._state["scores"][name] += score
        self._state["batches"] += 1
        if self._state["batches"] == AUDITED_BATCHES:
            self._choose()

    def _choose(self) -> None:
        kept = most_sensitive(self._state["scores"], self._state["flops"], self._budget)
        self._state.update(kept=kept, budget=self._budget)
        self._hold_back()

    def _hold_back(self) -> None:
        names, reason = self._state["kept"], f"sensitive: chosen by keep_sensitive={self._budget}"
        if names is None:
            names = self._sensitivity.layers
            reason = f"being audited: fp8 starts after {AUDITED_BATCHES} training batches"
        self.held_back = dict.fromkeys(names, reason)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Another budget, or fewer layers, chooses again. New layers start another audit."""
        check_version(state.get("version", STATE_VERSION), STATE_VERSION)
        names = self._sensitivity.layers
        if not (state and names.keys() <= state["scores"].keys()):
            zeros = dict.fromkeys(names, 0.0)
            state = {"batches": 0, "flops": zeros, "scores": zeros, "kept": None, "budget": None}
        own = {key: {name: state[key][name] for name in names} for key in ("flops", "scores")}
        self._state.update(state, **own, version=STATE_VERSION)
        is_other = state["budget"] != self._budget or names.keys() != state["scores"].keys()
        if self.has_chosen and is_other:
            self._choose()
        else:
            self._hold_back()
