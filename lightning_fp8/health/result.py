"""What an audit found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_fp8.health.chart import Bar, bar_chart

_ROWS = 15


class LayerShares(NamedTuple):
    error: float
    flops: float
    is_left_out: bool


class RecipeError(NamedTuple):
    """Against the audited recipe with every layer in fp8."""

    all_layers: float
    within_budget: float


@dataclass(frozen=True, repr=False)
class Audit:
    """Prints as a table, and shows as a chart in a notebook.

    Attributes:
        skip: What to pass as `skip=`: the chosen layers, after any globs that the audit was given.
        layers: Each layer's share of the error and of the FLOPs, the most sensitive first.
        recipes: Each recipe's estimated error, the audited one first.
    """

    skip: list[str]
    layers: dict[str, LayerShares]
    recipes: dict[str, RecipeError]
    budget: float

    @classmethod
    def of(
        cls,
        flops: Mapping[str, float],
        scores: Mapping[str, Mapping[str, float]],
        chosen: Mapping[str, list[str]],
        globs: tuple[str, ...],
        budget: float,
    ) -> "Audit":
        """`scores` and `chosen` are by recipe."""
        audited = next(iter(scores))
        own, left_out = scores[audited], set(chosen[audited])
        error, work = sum(own.values()) or 1.0, sum(flops.values())
        order = sorted(own, key=lambda name: -own[name] / (flops[name] or 1))
        layers = {n: LayerShares(own[n] / error, flops[n] / work, n in left_out) for n in order}
        recipes = {}
        for recipe, each in scores.items():
            total, removed = sum(each.values()), sum(each[name] for name in chosen[recipe])
            recipes[recipe] = RecipeError(total / error, (total - removed) / error)
        return cls([*globs, *chosen[audited]], layers, recipes, budget)

    def _summary(self) -> str:
        chosen = [shares for shares in self.layers.values() if shares.is_left_out]
        return (
            f"Leaving out {len(chosen)} of {len(self.layers)} layers, with "
            f"{sum(shares.flops for shares in chosen):.1%} of the FLOPs, removes about "
            f"{sum(shares.error for shares in chosen):.0%} of the error."
        )

    def __repr__(self) -> str:
        shown = list(self.layers.items())[:_ROWS]
        width = max(map(len, [*dict(shown), *self.recipes, "Recipe"]))
        lines = [self._summary(), "", f"{'Layer':{width}}   Error   FLOPs"]
        for name, (error, flops, is_left_out) in shown:
            lines.append(f"{name:{width}} {error:7.1%} {flops:7.1%}" + "  left out" * is_left_out)
        if hidden := len(self.layers) - len(shown):
            lines.append(f"and {hidden} less sensitive layers")
        lines += ["", f"{'Recipe':{width}}   Error   With a budget of {self.budget:.0%}"]
        for name, (whole, rest) in self.recipes.items():
            lines.append(f"{name:{width}} {whole:7.2f} {rest:6.2f}")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        layers = [
            Bar(name, error, 0 if is_left_out else error, f"{error:.1%} ({flops:.1%} of FLOPs)")
            for name, (error, flops, is_left_out) in list(self.layers.items())[:_ROWS]
        ]
        recipes = [
            Bar(name, whole, rest, f"{whole:.2f}, of which {rest:.2f} stays")
            for name, (whole, rest) in self.recipes.items()
        ]
        panels = {
            "Share of the error, in the layers with the most for their FLOPs": layers,
            f"Estimated error of each recipe, with a budget of {self.budget:.0%}": recipes,
        }
        return bar_chart(self._summary(), panels)
