"""Recipes: how each operand of a linear layer's three products is scaled and rounded."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, get_args

import torch

from lightning_fp8.kernels.layout import BLOCK_SCALINGS, WIDEST_HEADROOM, Scaling
from lightning_fp8.nn.choices import check_choice

Format = Literal["e4m3", "e5m2"]
Product = Literal["output", "grad_input", "grad_weight"]

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
OPERANDS = ("input", "weight", "grad")
# The two operands of each product, in the order that cuBLAS gets them.
PRODUCTS = {
    "output": ("input", "weight"),
    "grad_input": ("grad", "weight"),
    "grad_weight": ("grad", "input"),
}
_LONGEST_HISTORY = 4096
# With more, the remembered amax would seldom serve.
_LARGEST_MARGIN = int(math.log2(WIDEST_HEADROOM)) - 1


class Operand(NamedTuple):
    scaling: str
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a linear layer uses fp8. The defaults are the "tensorwise" recipe.

    Args:
        input_scaling, weight_scaling, grad_scaling: What shares one scale: the whole "tensor", a
            "row" along the reduced axis, or a block of "1x128" or "128x128".
        input_format, weight_format, grad_format: "e4m3" is more precise, "e5m2" has more range.
        high_precision: One product to keep out of fp8: "output", "grad_input" or "grad_weight".
        power_of_two: Rounds scales to powers of two.
        fast_accumulation: Lets the forward product use the tensor cores' short accumulator.
        history_length: If not 0, scales come from the amaxes of this many past optimizer steps.
        margin: Leaves room for values `2**margin` times larger than any in the history.
    """

    input_scaling: Scaling = "tensor"
    weight_scaling: Scaling = "tensor"
    grad_scaling: Scaling = "tensor"
    input_format: Format = "e4m3"
    weight_format: Format = "e4m3"
    grad_format: Format = "e4m3"
    high_precision: Product | None = None
    power_of_two: bool = False
    fast_accumulation: bool = True
    history_length: int = 0
    margin: int = 0

    def __post_init__(self) -> None:
        for name in OPERANDS:
            check_choice(f"{name}_scaling", getattr(self, f"{name}_scaling"), get_args(Scaling))
            check_choice(f"{name}_format", getattr(self, f"{name}_format"), DTYPES)
        check_choice("high_precision", self.high_precision, (None, *PRODUCTS))
        check_choice("power_of_two", self.power_of_two, (False, True))
        check_choice("fast_accumulation", self.fast_accumulation, (False, True))
        for product, (first, second) in PRODUCTS.items():
            if product != self.high_precision and (cause := self._unserved(first, second)):
                raise ValueError(
                    f"No kernel serves the {product} product ({first} times {second}): {cause}. "
                    f"Change one of them, or pass high_precision={product!r}."
                )
        self._check_history()

    def operand(self, name: str) -> Operand:
        return Operand(getattr(self, f"{name}_scaling"), DTYPES[getattr(self, f"{name}_format")])

    def __str__(self) -> str:
        """The nearest named recipe, and how this one differs from it."""
        changes = {
            name: [
                f"{field.name}={getattr(self, field.name)!r}"
                for field in fields(self)
                if getattr(self, field.name) != getattr(named, field.name)
            ]
            for name, named in RECIPES.items()
        }
        nearest = min(changes, key=lambda name: len(changes[name]))
        return ", ".join([nearest, *changes[nearest]])

    def _unserved(self, first: str, second: str) -> str | None:
        a, b = self.operand(first), self.operand(second)
        if a.dtype == b.dtype == torch.float8_e5m2:
            return "e5m2 cannot be multiplied by e5m2"
        if (a.scaling in BLOCK_SCALINGS) != (b.scaling in BLOCK_SCALINGS):
            return (
                f"{a.scaling!r} scales cannot meet {b.scaling!r}, as blocks pair only with blocks"
            )
        if a.scaling == b.scaling == "128x128":
            return "at most one of the two can have '128x128' scales"
        if "row" in (a.scaling, b.scaling) and b.dtype == torch.float8_e5m2:
            return f"with 'row' scales the {second} must be e4m3"
        return None

    def _check_history(self) -> None:
        for name, limit in (("history_length", _LONGEST_HISTORY), ("margin", _LARGEST_MARGIN)):
            value = getattr(self, name)
            if type(value) is not int or not 0 <= value <= limit:
                raise ValueError(f"{name} must be an integer from 0 to {limit}, not {value!r}.")
        if self.margin and not self.history_length:
            raise ValueError("margin does nothing without an amax history. Use recipe='delayed'.")
        if self.history_length and any(self.operand(name).scaling != "tensor" for name in OPERANDS):
            raise ValueError(
                "An amax history gives one scale for a whole tensor, so history_length needs "
                "'tensor' scaling for every operand. Use recipe='delayed'."
            )


RECIPES = {
    "tensorwise": Recipe(),
    "delayed": Recipe(history_length=16, margin=1),
    "rowwise": Recipe(input_scaling="row", weight_scaling="row", grad_scaling="row"),
    "blockwise": Recipe(input_scaling="1x128", weight_scaling="128x128", grad_scaling="1x128"),
}


def resolve_recipe(recipe: str | Recipe, **changes: Any) -> Recipe:
    """A recipe, given by name or as an object, with some of its fields changed."""
    if not isinstance(recipe, Recipe):
        check_choice("recipe", recipe, RECIPES)
        recipe = RECIPES[recipe]
    for name in changes:
        check_choice("option", name, [field.name for field in fields(Recipe)])
    return replace(recipe, **changes)
