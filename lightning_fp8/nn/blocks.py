"""Finds a model's repeated blocks, such as the layers of a transformer."""

from collections import Counter

from torch import nn


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated modules that have parameters and children, by name, in order.

    A block is repeated if a container holds two or more of its class. Experts are not blocks:
    which of them run depends on the data.
    """
    blocks: dict[str, nn.Module] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        children = dict(module.named_children())
        classes = Counter(type(child) for child in children.values() if _could_be_block(child))
        for name, child in children.items():
            repeated = _could_be_block(child) and classes[type(child)] > 1
            # A dictionary with named entries holds alternatives, such as one head for each task.
            numbered = isinstance(module, nn.ModuleDict) and name.isdigit()
            if repeated and (numbered or isinstance(module, nn.ModuleList | nn.Sequential)):
                blocks[prefix + name] = child
            elif "expert" not in name:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return blocks


def _could_be_block(module: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return has_forward and any(True for child in module.children() for _ in child.parameters())
