"""Watches the casts of a model's fp8 layers, batch by batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_fp8.comm.units import in_backward
from lightning_fp8.health import statistics
from lightning_fp8.health.trail import Trail
from lightning_fp8.kernels import fused_twins, twins
from lightning_fp8.kernels.layout import Source, ceil_div
from lightning_fp8.nn.linear import Fp8Layer
from lightning_fp8.nn.products import Fp8Weight
from lightning_fp8.nn.recipe import OPERANDS

# For each layer and operand, each figure.
Figures = dict[str, dict[str, dict[str, float]]]


class Watch:
    """Between `start` and `finish`, `trail` notes each cast's scale. If asked, it also measures."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers = {n: m for n, m in model.named_modules() if isinstance(m, Fp8Layer)}
        self.trail: Trail | None = None
        self.tallies: dict[tuple[str, str], list[Tensor]] | None = None
        self.shards: dict[str, DTensor] = {}
        for name, layer in self.layers.items():
            layer.fp8_probe = _Probe(self, name)

    def close(self) -> None:
        for layer in self.layers.values():
            vars(layer).pop("fp8_probe", None)

    def start(self, trail: Trail, measures: bool) -> None:
        self.trail, self.tallies = trail, {} if measures else None
        if measures:  # inside a step, layers show gathered weights
            weights = {name: layer.weight for name, layer in self.layers.items()}
            self.shards = {n: weight for n, weight in weights.items() if type(weight) is DTensor}

    def finish(self, device: torch.device) -> Figures:
        """What it measured, on all ranks together."""
        tallies, self.tallies, self.trail = self.tallies, None, None
        if tallies is None:
            return {}
        places = [(name, operand) for name in self.layers for operand in OPERANDS]
        unseen = torch.zeros(statistics.TALLY_SIZE, dtype=torch.float64, device=device)
        unseen[0] = -1
        rows = (statistics.merged(torch.stack(tallies.get(place, [unseen]))) for place in places)
        table = torch.stack([row.to(device) for row in rows])
        if dist.is_initialized():
            by_rank = [torch.empty_like(table) for _ in range(dist.get_world_size())]
            dist.all_gather(by_rank, table)
            table = statistics.merged(torch.stack(by_rank))
        found: Figures = {}
        for (name, operand), row in zip(places, table.tolist(), strict=True):
            if not row[0] < 0:
                found.setdefault(name, {})[operand] = statistics.figures(row)
        return found


class _Probe(NamedTuple):
    watch: Watch
    name: str

    def see(self, operand: str, layouts: Any, source: Source, sharers: Sequence[Any] = ()) -> None:
        if self._note(operand, layouts):
            names = [probe.name for probe in sharers if probe is not None]
            self._measure(
                operand, layouts, lambda at: twins.produce(_rows(source, at)), source.x, *names
            )

    def see_gradient_inside(self, layouts: Any, source: Source, grad: Tensor, is_up: bool) -> None:
        gradient = fused_twins.up_gradient if is_up else fused_twins.gate_gradient
        if self._note("grad", layouts):
            self._measure("grad", layouts, lambda at: gradient(_rows(source, at), grad[at]), grad)

    def see_gathered_weight(self, weight: Fp8Weight) -> None:
        """Only this rank's shard is here in high precision."""
        if not self._note("weight", weight):
            return
        shard = self.watch.shards[self.name]
        mesh, own = shard.device_mesh, shard._local_tensor
        first_row = mesh.get_local_rank(mesh.ndim - 1) * ceil_div(len(shard), mesh.shape[-1])
        if len(own):
            self._measure("weight", weight, own.__getitem__, own, first_row=first_row)

    def _note(self, operand: str, layouts: Any) -> bool:
        """Tells whether to measure it too."""
        trail, scale = self.watch.trail, layouts[3] if layouts[1] is None else layouts[1]
        is_recomputed = operand != "grad" and in_backward()
        if trail is None or scale is None or is_recomputed:
            return False
        trail.note(self.name, operand, scale)
        return self.watch.tallies is not None

    def _measure(
        self,
        operand: str,
        layouts: Any,
        values: statistics.Rows,
        like: Tensor,
        *sharers: str,
        first_row: int = 0,
    ) -> None:
        assert self.watch.tallies is not None
        scaling = getattr(self.watch.layers[self.name].fp8_plan, operand).scaling
        # Selective recomputation would expect to meet these operators again.
        with torch.no_grad(), _disable_current_modes():
            tally = statistics.tally(values, like.shape, layouts, scaling, first_row)
        for name in (self.name, *sharers):
            self.watch.tallies.setdefault((name, operand), []).append(tally)


def _rows(source: Source, at: Any) -> Source:
    x, up, mean, rstd = (None if part is None else part[at] for part in source[:4])
    assert x is not None
    return source._replace(x=x, up=up, mean=mean, rstd=rstd)
