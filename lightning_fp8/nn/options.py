"""The options of a conversion, declared and checked once for every front end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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

    @classmethod
    def parse(
        cls,
        recipe: str | Recipe,
        skip: str | Iterable[str],
        emulate: bool,
        min_width: int,
        fuse: bool,
        compile: bool,
        recipe_changes: dict[str, Any],
    ) -> "Options":
        globs = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"skip takes module-name globs such as '*.down_proj', not {skip!r}.")
        for name, value in {"emulate": emulate, "fuse": fuse, "compile": compile}.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if type(min_width) is not int or min_width < 0:
            raise ValueError(f"min_width must be an integer, 0 or more, not {min_width!r}.")
        return cls(
            resolve_recipe(recipe, **recipe_changes), globs, emulate, min_width, fuse, compile
        )
