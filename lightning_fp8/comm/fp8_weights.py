"""Sends converted layers' weights between ranks in fp8, as the bytes that one device casts."""

import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_fp8.comm import stand_in
from lightning_fp8.comm.ranks import all_ranks_reach
from lightning_fp8.comm.units import Param, Unit
from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import BLOCK, Layouts, ceil_div, empty_layouts
from lightning_fp8.nn.linear import Fp8Layer
from lightning_fp8.nn.products import Fp8Weight
from lightning_fp8.nn.report import Report

_USED_DIRECTLY = "used directly: other code than the layer reads or writes its weight"


def _obstacle(layer: Fp8Layer, param: Param) -> str | None:
    scaling, kept = layer.fp8_plan.weight.scaling, layer.fp8_plan.high_precision
    if kept in ("output", "grad_input"):
        return f"recipe: its {kept} product needs the weight in high precision"
    if scaling not in ("tensor", "128x128"):
        return f"recipe: {scaling!r} scales give forward and backward different fp8 values"
    if len(param.owners) > 1:
        return "tied weight"
    rows = len(param.padded_shard)
    if scaling == "128x128" and param.group.size() > 1 and rows % BLOCK:
        return f"unaligned shards: {rows} rows on each rank do not divide by {BLOCK}"
    return None


class _Weight:
    """One layer's weight, for as long as it travels in fp8."""

    def __init__(self, name: str, layer: Fp8Layer, param: Param, unit: Unit, report: Report):
        self.name, self.layer, self.param = name, layer, param
        self._unit, self._report, self._plan = unit, report, layer.fp8_plan
        self.has_blocks = self._plan.weight.scaling != "tensor"
        self.amax: Tensor | None = None
        self.is_fetched = False
        shaped = torch.empty(param.shard.shape, dtype=param.shard.dtype, device="meta")
        layouts = empty_layouts(
            shaped, self._plan.weight.dtype, self._plan.weight.scaling, True, True
        )
        scale, scale_t = (
            torch.zeros_like(s, device=param.device) for s in layouts[1::2] if s is not None
        )
        data = param.gather_encoded(self._encode).view(self._plan.weight.dtype)
        self.ready = Fp8Weight(
            data, scale, scale_t if self.has_blocks else scale, layer.stores_transposed
        )
        param.free()
        stand_in.hollow(param.whole, shaped, self._fetch)
        layer.fp8_gathered = self.operands

    def operands(self) -> tuple[Tensor, Fp8Weight | None]:
        weight = self.layer.weight
        if self.is_fetched:
            return weight, self._cast_whole(weight)
        if not isinstance(weight, stand_in.StandIn):  # a shard, or a caller's own tensor
            return weight, None
        return stand_in.for_autograd(weight), self.ready

    def _cast(self, values: Tensor, amax: Tensor | None, transposed: bool = False) -> Layouts:
        weight, plan = self._plan.weight, self._plan
        return ops.cast(
            values, amax, weight.dtype, weight.scaling, plan.power_of_two, True, transposed, None,
            plan.emulate,
        )  # fmt: skip

    def _encode(self, flat_shard: Tensor) -> Tensor:
        data, scale, *_ = self._cast(flat_shard.view(-1, self.ready.data.shape[1]), self.amax)
        assert data is not None
        assert scale is not None
        if not self.has_blocks:
            self.ready.scale.data.copy_(scale)
        return data.view(torch.uint8).view(-1)

    def own_block_scales(self) -> Tensor:
        """The scales of all ranks' blocks, with zeros for those of the others."""
        shard, group = self.param.padded_shard.to(self.param.device), self.param.group
        own = self._cast(shard, None)[1]
        assert own is not None
        own = own[:, : ceil_div(shard.shape[1], BLOCK)]
        grid = own.new_zeros(group.size(), *own.shape)
        grid[group.rank()] = own
        return grid.view(-1)

    def set_block_scales(self, flat: Tensor) -> None:
        scale, scale_t = self.ready.scale.data, self.ready.scale_t.data
        rows, cols = len(scale), len(scale_t)
        scale[:, :cols] = flat.view(-1, cols)[:rows]
        scale_t[:, :rows] = scale[:, :cols].T

    @torch.no_grad()
    def _fetch(self) -> None:
        if not self._unit.shows_copies:
            raise RuntimeError(
                f"A reference to the weight of {self.name} was kept from an earlier forward, and "
                "its values have gone. Keep a clone, or look the weight up where it is used."
            )
        if not all_ranks_reach(f"weight/{self.name}"):
            raise RuntimeError(
                f"This rank uses the weight of {self.name} directly and the others do not, so it "
                "cannot be gathered in high precision. Use it on every rank, or pass "
                "Fp8FSDPStrategy(fp8_all_gather=False)."
            )
        stand_in.restore(self.param.whole)
        self.param.gather_unchanged()  # this step's graph keeps the fp8 values alive
        self.param.whole.data.copy_(self.param.shard.full_tensor())
        self.is_fetched = True
        self._report.gathered_in_fp8.remove(self.name)
        self._report.gathered_unchanged[self.name] = _USED_DIRECTLY
        warnings.warn(
            "A weight of an fp8 layer is used directly, so from now on it is gathered in its own "
            "dtype. The precision plugin's report lists all such layers.",
            stacklevel=1,
        )

    @torch.compiler.disable
    def _cast_whole(self, weight: Tensor) -> Fp8Weight:
        """For the rest of the step, since a recomputation must take the path that forward took."""
        values, amax = weight.detach(), None
        if not self.has_blocks:
            amax = _amaxes_to_cast_with([self], values.abs().amax().float().view(1))
        data, scale, _, scale_t = self._cast(values, amax, transposed=True)
        return self.ready._replace(data=data, scale=scale, scale_t=scale_t)  # type: ignore[arg-type]

    def detach(self) -> None:
        vars(self.layer).pop("fp8_gathered", None)
        stand_in.restore(self.param.whole)


def _amaxes_to_cast_with(weights: list[_Weight], true: Tensor) -> Tensor:
    history = weights[0].layer.fp8_history
    training = [index for index, weight in enumerate(weights) if weight.layer.training]
    if history is not None and training:
        chosen = slice(None) if len(training) == len(weights) else training
        layers = [weights[index].layer for index in training]
        true[chosen] = history.weight_amaxes(layers, true[chosen], torch.is_grad_enabled())
    return true


def _agree_on_scales(weights: list[_Weight]) -> None:
    """In one collective. The weights share a recipe."""
    first = weights[0]
    if first.has_blocks:
        parts = [weight.own_block_scales() for weight in weights]
        message = torch.cat(parts)
    else:
        norms = torch._foreach_norm([weight.param.padded_shard for weight in weights], torch.inf)
        message = torch.stack(norms).to(first.param.device, torch.float32)
    # As integers, so that a NaN on one rank wins on all.
    dist.all_reduce(message.abs_().view(torch.int32), dist.ReduceOp.MAX, first.param.group)
    if first.has_blocks:
        for weight, scales in zip(weights, message.split(list(map(len, parts))), strict=True):
            weight.set_block_scales(scales)
    else:
        for weight, amax in zip(
            weights, _amaxes_to_cast_with(weights, message)[:, None], strict=True
        ):
            weight.amax = amax


class Fp8AllGather:
    """Each stack of blocks gets its scales just before it runs.

    Scales from the start of the step would miss what the step then writes to the shards, as a
    moving average or a manual optimizer step does.
    """

    def __init__(self, stacks: list[list[Unit]]) -> None:
        self._weights: dict[Unit, list[_Weight]] = {unit: [] for s in stacks for unit in s}
        self._has_scales: set[Unit] = set()
        self._used_directly: set[str] = set()
        for stack in stacks:
            for unit in stack:
                unit.before_forward.append(partial(self._before_forward, unit, stack))

    def start(self, model: nn.Module, report: Report, refusal: str | None) -> None:
        """Lists in `report` how each layer's weight travels. With a `refusal`, none does in fp8."""
        self.stop()
        report.gathered_in_fp8.clear()
        report.gathered_unchanged.clear()
        places = {id(p.shard): (p, unit) for unit in self._weights for p in unit.params}
        for name in report.converted:
            layer = model.get_submodule(name)
            if not isinstance(layer, Fp8Layer) or id(layer.weight) not in places:
                report.gathered_unchanged[name] = "changed: other code sharded or converted it"
                continue
            param, unit = places[id(layer.weight)]
            directly = _USED_DIRECTLY if name in self._used_directly else None
            if reason := refusal or _obstacle(layer, param) or directly:
                report.gathered_unchanged[name] = reason
            else:
                report.gathered_in_fp8.append(name)
                self._weights[unit].append(_Weight(name, layer, param, unit, report))

    def stop(self) -> None:
        """From now on all weights travel unchanged. The units must be sharded."""
        self.start_step()
        for unit, weights in self._weights.items():
            while weights:
                weights.pop().detach()
            for param in unit.params:
                param.gather_unchanged()
                param.free()

    def start_step(self) -> None:
        self.forget_scales()
        for weights in self._weights.values():
            for weight in [weight for weight in weights if weight.is_fetched]:
                self._used_directly.add(weight.name)
                weights.remove(weight)
                weight.detach()

    def forget_scales(self) -> None:
        self._has_scales.clear()

    def _before_forward(self, unit: Unit, stack: list[Unit]) -> None:
        if unit.is_gathered:
            return
        if unit not in self._has_scales:
            due = [u for u in stack if u not in self._has_scales and not u.is_gathered]
            if weights := [w for u in due for w in self._weights[u] if not w.is_fetched]:
                _agree_on_scales(weights)
            self._has_scales.update(due)
            unit.gather_after_current_work()
        self._has_scales.remove(unit)
