"""Chooses the least recomputation whose saved activations fit a budget."""

import warnings
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_fp8.comm.ranks import from_every_rank
from lightning_fp8.recompute.measurement import (
    Measurement,
    Sizes,
    saved_in_graph,
    sizes_of,
    state_of,
)
from lightning_fp8.recompute.options import Budget
from lightning_fp8.recompute.replay import Call
from lightning_fp8.recompute.report import MODES, RecomputeReport


@dataclass
class Profile:
    """The bytes and the cost of one call under each of `MODES`, for inputs up to `shapes`."""

    sizes: list[int]
    costs: list[int]
    calls: int
    shapes: list[list[torch.Size]]

    def merge(self, other: "Profile") -> "Profile":
        sizes, costs = map(max, self.sizes, other.sizes), map(max, self.costs, other.costs)
        shapes = self.shapes + [each for each in other.shapes if not self.covers(each)]
        return Profile(list(sizes), list(costs), max(self.calls, other.calls), shapes)

    def covers(self, shapes: list[torch.Size]) -> bool:
        return any(
            list(map(len, shapes)) == list(map(len, known))
            and all(
                a <= b
                for new, old in zip(shapes, known, strict=True)
                for a, b in zip(new, old, strict=True)
            )
            for known in self.shapes
        )


def cheapest_modes(profiles: list[Profile], room: int) -> list[int] | None:
    """An index into `MODES` for each block. Early blocks go first, which lowers backward's peak."""
    plans: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]  # cost, bytes, negated modes
    for profile in profiles:
        choices = list(enumerate(zip(profile.costs, profile.sizes, strict=True)))
        longer = sorted(
            (cost + profile.calls * more_cost, size + profile.calls * more_size, (*modes, -mode))
            for cost, size, modes in plans
            for mode, (more_cost, more_size) in choices
        )
        plans, smallest = [], room + 1
        for plan in longer:  # a dearer plan is worth keeping only if it is smaller
            if plan[1] < smallest:
                plans.append(plan)
                smallest = plan[1]
    return [-mode for mode in plans[0][2]] if plans else None


class Planner:
    """A block is fully recomputed, and measured, whenever its inputs are larger than any before."""

    def __init__(self, budget: Budget, report: RecomputeReport) -> None:
        self.budget, self.report, self.has_plan = budget, report, False
        # Turned off by front ends with a hook that even a rank that ran no block reaches.
        self.agrees_after_backward = True
        # Each has its mode as an attribute. Looking it up by name would compile each block anew.
        self.forwards: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._profiles: dict[str, Profile] = {}
        self._measured: weakref.WeakSet[Measurement] = weakref.WeakSet()
        # The bytes saved outside the blocks, and those of inputs that blocks share, such as masks.
        self._outside: Sizes = {}
        self._outside_bytes = self._shared_bytes = 0

    def forget(self) -> None:
        self.has_plan, self._profiles, self._shared_bytes = False, {}, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.budget, self.report)

    def measurement(self, call: Call, is_safe: dict[int, bool]) -> Measurement | None:
        trained = [
            sum(t.requires_grad for t in part) for part in (call.inputs, call.block.parameters())
        ]
        # Unfreezing makes a block save more, just as a larger input does.
        shapes = [torch.Size(trained), *(t.shape for t in call.inputs if not t.is_nested)]
        profile = self._profiles.get(call.name)
        if not any(trained) or (profile and profile.covers(shapes)):
            return None
        measurement = Measurement(is_safe, call.name, shapes, self._plan_after_backward)
        self._measured.add(measurement)
        return measurement

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        """A hook for the modules around the blocks."""
        if not self.has_plan and torch.is_grad_enabled():
            self.count_outside(module, output)

    @torch.compiler.disable
    def count_outside(self, module: nn.Module, output: Any) -> None:
        found, state = self._outside | sizes_of(saved_in_graph(output)), state_of(module)
        self._outside = {
            key: n for key, n in found.items() if key() is not None and key not in state
        }

    def _plan_after_backward(self) -> None:
        if measured := list(self._measured):  # only the calls whose graph is still alive
            self._measured.clear()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._plan(measured))

    def _plan(self, measured: list[Measurement]) -> None:
        is_first, before = not self.has_plan, dict(self._profiles)
        self._learn(*_profiles_of(measured))
        if is_first:
            self._outside_bytes, self._outside = sum(self._outside.values()), {}
        else:  # what is saved outside the blocks grows as their inputs do
            growth = [self._profiles[n].sizes[-1] / (p.sizes[-1] or 1) for n, p in before.items()]
            self._outside_bytes = round(self._outside_bytes * max(1, *growth))
        self.has_plan = True
        self._choose(is_first)
        if is_first and self.agrees_after_backward:
            self.agree()

    def agree(self) -> None:
        """Makes one plan from what all ranks have measured. All of them must call it."""
        if not dist.is_initialized():
            return
        own = self._profiles, self._shared_bytes, self._outside_bytes
        for profiles, shared_bytes, outside_bytes in from_every_rank(own):
            self._learn(profiles, shared_bytes)
            self._outside_bytes = max(self._outside_bytes, outside_bytes)
        if self._profiles:
            self.has_plan = True
            self._choose(is_first=True)

    def _learn(self, profiles: dict[str, Profile], shared_bytes: int) -> None:
        for name, profile in list(profiles.items()):
            self._profiles[name] = self._profiles.get(name, profile).merge(profile)
        self._shared_bytes = max(self._shared_bytes, shared_bytes)

    def _choose(self, is_first: bool) -> None:
        names = [name for name in self.report.modes if name in self._profiles]
        profiles = [self._profiles[name] for name in names]
        fixed = self._outside_bytes + self._shared_bytes

        def total(modes: list[int]) -> int:
            return fixed + sum(p.calls * p.sizes[m] for p, m in zip(profiles, modes, strict=True))

        plain = total([0] * len(names))
        budget = int(self.budget * plain) if isinstance(self.budget, float) else self.budget
        modes = cheapest_modes(profiles, budget - fixed)
        if modes is None:
            modes = [profile.sizes.index(min(profile.sizes)) for profile in profiles]
            problem = (
                f"memory_budget is {budget:,} bytes, but a step saves {total(modes):,} with every "
                "block recomputed. Raise it, use smaller batches, or recompute in chunks with "
                "num_layers= instead."
            )
            if is_first:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=1)  # a long batch must not end a long run
        for name, mode in zip(names, modes, strict=True):
            self.report.modes[name] = self.forwards[name].mode = MODES[mode]
        self.report.saved_bytes, self.report.plain_bytes = total(modes), plain


def _profiles_of(measured: list[Measurement]) -> tuple[dict[str, Profile], int]:
    """Each block's profile, and the bytes of the inputs that several calls share."""
    uses = Counter(key for each in measured for key in each.inputs)
    shared = {key: size for each in measured for key, size in each.inputs.items() if uses[key] > 1}
    calls = Counter(each.name for each in measured)
    profiles: dict[str, Profile] = {}
    for each in measured:
        held = each.saved, each.inputs | each.kept, each.inputs
        sizes = [sum(size for key, size in part.items() if key not in shared) for part in held]
        costs = [0, each.cheap_cost, each.cheap_cost + each.dear_cost]
        profile = Profile(sizes, costs, calls[each.name], [each.shapes])
        profiles[each.name] = profiles.get(each.name, profile).merge(profile)
    return profiles, sum(shared.values())
