"""The options of a conversion, declared and checked once for every front end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lightning_fp8.nn.choices import check_flags
from lightning_fp8.nn.recipe import Recipe, resolve_recipe

# An estimate of where fp8 saves more than its casts cost; see docs/benchmarks.md.
MIN_WIDTH = 2048


@dataclass(frozen=True)
class Options:
    recipe: Recipe
    skip: tuple[str, ...]
    emulate: bool
    min_width: int
    fuse: bool
    compile: bool
    keep_sensitive: float | None

    @classmethod
    def parse(
        cls,
        recipe: str | Recipe = "tensorwise",
        skip: str | Iterable[str] = (),
        emulate: bool = False,
        min_width: int = MIN_WIDTH,
        fuse: bool = True,
        compile: bool = False,
        keep_sensitive: float | None = None,
        **recipe_changes: Any,
    ) -> "Options":
        globs = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"skip takes module-name globs such as '*.down_proj', not {skip!r}.")
        check_flags(emulate=emulate, fuse=fuse, compile=compile)
        if type(min_width) is not int or min_width < 0:
            raise ValueError(f"min_width must be an integer, 0 or more, not {min_width!r}.")
        recipe = resolve_recipe(recipe, **recipe_changes)
        if keep_sensitive is not None:
            check_budget("keep_sensitive", keep_sensitive, recipe)
        return cls(recipe, globs, emulate, min_width, fuse, compile, keep_sensitive or None)


def check_budget(name: str, share: float, recipe: Recipe) -> None:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share < 1:
        raise ValueError(
            f"{name} is a share of the linear layers' FLOPs, from 0 to under 1 such as 0.1, and "
            f"not {share!r}."
        )
    if recipe.high_precision == "output":
        raise ValueError(
            "Sensitivity is that of the forward product, which high_precision='output' keeps out "
            "of fp8 in every layer. Leave one of the two out."
        )
