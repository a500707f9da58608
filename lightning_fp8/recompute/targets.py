"""Turns the options into the modules to recompute."""

from torch import nn

from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.nn.linear import stock_class
from lightning_fp8.nn.patterns import Named, Pattern, match_modules, stacks_of, within
from lightning_fp8.recompute.options import Options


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
    stacks, size = stacks_of(blocks), options.num_layers
    longest = max(map(len, stacks))
    if size > longest and (options.method == "block" or longest == 1):
        raise ValueError(f"num_layers is {size}, but the longest stack has only {longest} blocks.")
    if options.method == "uniform":
        return [dict(s[start : start + size]) for s in stacks for start in range(0, len(s), size)]
    return [dict([block]) for stack in stacks for block in stack[:size]]


def _match(option: str, patterns: tuple[Pattern, ...], candidates: Named) -> Named:
    chosen = match_modules(option, patterns, candidates)
    if linear := next((name for name, module in chosen.items() if stock_class(module)), None):
        raise ValueError(
            f"{option} matches {linear}, a linear layer. Recomputing it alone would free nothing, "
            "since its input is all that it saves. Name a module around it."
        )
    return chosen
