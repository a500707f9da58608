"""Turns the options into the modules to recompute."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

from torch import nn

from lightning_fp8.nn.blocks import find_blocks, has_forward
from lightning_fp8.nn.linear import stock_class
from lightning_fp8.recompute.options import Options, Pattern

Named = dict[str, nn.Module]


def choose_chunks(model: nn.Module, options: Options) -> list[Named]:
    """Each chunk is recomputed as one, from its input."""
    everything = dict(model.named_modules())
    del everything[""]
    blocks = _match("blocks", options.blocks, everything) if options.blocks else find_blocks(model)
    if options.modules:
        if options.blocks:
            everything = {n: m for n, m in everything.items() if any(within(n, b) for b in blocks)}
        return [{name: m} for name, m in _match("modules", options.modules, everything).items()]
    if not blocks:
        raise ValueError(
            f"{type(model).__name__} has no repeated blocks to recompute. Name the modules with "
            "blocks=, by class or by glob."
        )
    stacks, size = _stacks(blocks), options.num_layers
    longest = max(map(len, stacks))
    if size > longest and (options.method == "block" or longest == 1):
        raise ValueError(f"num_layers is {size}, but the longest stack has only {longest} blocks.")
    if options.method == "uniform":
        return [dict(s[start : start + size]) for s in stacks for start in range(0, len(s), size)]
    return [dict([block]) for stack in stacks for block in stack[:size]]


def within(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _stacks(blocks: Named) -> list[list[tuple[str, nn.Module]]]:
    """Blocks whose names differ only in their indices form a stack."""
    stacks = defaultdict(list)
    for name, block in blocks.items():
        stacks[re.sub(r"\b\d+\.|[\d.]+$", "", name)].append((name, block))
    return list(stacks.values())


def _match(option: str, patterns: tuple[Pattern, ...], candidates: Named) -> Named:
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
    if linear := next((name for name, module in chosen.items() if stock_class(module)), None):
        raise ValueError(
            f"{option} matches {linear}, a linear layer. Recomputing it alone would free nothing, "
            "since its input is all that it saves. Name a module around it."
        )
    return chosen


def _examples(candidates: Named) -> list[str]:
    return [name for name, module in candidates.items() if any(module.children())] or [*candidates]


def _fits(pattern: Pattern, name: str, module: nn.Module) -> bool:
    if isinstance(pattern, str):
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
    return isinstance(module, pattern)
