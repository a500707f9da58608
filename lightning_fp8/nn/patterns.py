"""Picks modules by class or by glob, for the options that name blocks."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_fp8.nn.blocks import has_forward

Pattern = str | type[nn.Module]
Patterns = Pattern | Iterable[Pattern] | None
Named = dict[str, nn.Module]


def parse_patterns(option: str, value: Any) -> tuple[Pattern, ...]:
    if value is None:
        return ()
    several = isinstance(value, Iterable) and not isinstance(value, str)
    patterns = tuple(value) if several else (value,)
    if not patterns or not all(
        isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module))
        for each in patterns
    ):
        got = type(value).__name__ if isinstance(value, nn.Module) else repr(value)
        raise TypeError(f"{option} takes module classes or name globs, but got {got}.")
    return patterns


def within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def stacks_of(blocks: Named) -> list[list[tuple[str, nn.Module]]]:
    """Blocks whose names differ only in their indices form a stack."""
    stacks = defaultdict(list)
    for name, block in blocks.items():
        stacks[re.sub(r"\b\d+\.|[\d.]+$", "", name)].append((name, block))
    return list(stacks.values())


def match_modules(option: str, patterns: tuple[Pattern, ...], candidates: Named) -> Named:
    """The outermost matches. A list of modules stands for its entries."""
    roots: list[str] = []
    for pattern in patterns:
        if not (found := [n for n, module in candidates.items() if _fits(pattern, n, module)]):
            examples = ", ".join(_examples(candidates)[:8])
            raise ValueError(f"{option}={pattern!r} matches no module. Some names: {examples}.")
        roots += found
    chosen: Named = {}
    outermost, last = set(roots), None
    for name, module in candidates.items():  # parents come before their children
        if last is not None and within(name, last):
            continue
        if name in outermost or name.rpartition(".")[0] in outermost:
            outermost.add(name)
            if has_forward(module):
                chosen[last := name] = module
    if not chosen:
        raise ValueError(f"{option}={list(patterns)} matches no module that has a forward.")
    return chosen


def _examples(candidates: Named) -> list[str]:
    return [name for name, module in candidates.items() if any(module.children())] or [*candidates]


def _fits(pattern: Pattern, name: str, module: nn.Module) -> bool:
    if isinstance(pattern, str):
        # A config file can only name a class.
        classes = (f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__)
        is_class = pattern.rpartition(".")[2][:1].isupper() and any(
            f".{path}".endswith(f".{pattern}") for path in classes
        )
        return is_class or fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    return isinstance(module, pattern)
