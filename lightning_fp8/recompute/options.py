"""The options of activation checkpointing, declared and checked once for every front end."""

import math
import re
from dataclasses import dataclass
from typing import Any

from lightning_fp8.nn.choices import check_choice
from lightning_fp8.nn.patterns import Pattern, Patterns, parse_patterns

Budget = int | float  # bytes, or as a float the share of what the plain model saves
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    granularity: str
    method: str
    num_layers: int
    modules: tuple[Pattern, ...]
    blocks: tuple[Pattern, ...]
    memory_budget: Budget | None

    @classmethod
    def parse(
        cls,
        granularity: str = "full",
        method: str | None = None,
        num_layers: int | None = None,
        modules: Patterns = None,
        blocks: Patterns = None,
        memory_budget: Budget | str | None = None,
    ) -> "Options":
        check_choice("granularity", granularity, ("full", "selective"))
        if method is not None:
            check_choice("method", method, ("uniform", "block"))
        if num_layers is not None and (type(num_layers) is not int or num_layers < 1):
            raise ValueError(f"num_layers must be an integer, 1 or more, not {num_layers!r}.")
        if memory_budget is not None:
            selective = None if granularity == "full" else granularity
            others = {"method": method, "num_layers": num_layers, "modules": modules}
            _refuse("memory_budget chooses what to recompute", granularity=selective, **others)
        elif granularity == "selective":
            _refuse(
                'granularity="selective" covers every block', method=method, num_layers=num_layers
            )
        elif modules is not None:
            raise ValueError('modules would do nothing here. Add granularity="selective".')
        return cls(
            granularity,
            method or "uniform",
            num_layers or 1,
            parse_patterns("modules", modules),
            parse_patterns("blocks", blocks),
            None if memory_budget is None else _budget(memory_budget),
        )


def _refuse(reason: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{reason}, so {' and '.join(given)} would do nothing. Leave that out.")


def _budget(value: Any) -> Budget:
    size = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if type(size) not in (int, float) or not 0 < size < math.inf:
        raise ValueError(
            'memory_budget takes bytes, a size such as "20GB", or a share of the plain run such as '
            f"0.5, not {value!r}."
        )
    return size if size <= 1 else int(size)
