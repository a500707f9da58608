"""Finds a model's repeated blocks, such as the layers of a transformer."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule

_STACK_NAMES = ("blocks", "layers", "layer", "h")
_NUMBERED_BLOCK = re.compile(r"\w*(block|layer|stage)_?\d+")


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated modules that have parameters and children, by name, in order.

    A block is repeated if a container holds two or more of its class. Experts are not blocks:
    which of them run depends on the data.
    """
    return dict(_blocks_in(model, "", ""))


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _blocks_in(module: nn.Module, own_name: str, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    children = dict(_entries(module))
    classes = Counter(_kind(child) for child in children.values() if _could_be_block(child))
    for name, child in children.items():
        if "expert" in name and not name.endswith("_expert"):
            continue
        inner = dict(_blocks_in(child, name, f"{prefix}{name}."))
        # In a list called "layers", even the only one of its class is a block.
        listed = isinstance(module, nn.ModuleList) and own_name in _STACK_NAMES and not inner
        repeated = _could_be_block(child) and (classes[_kind(child)] > 1 or listed)
        if repeated and _is_numbered(module, name) and not _is_stage(child, inner, prefix + name):
            yield prefix + name, child
        else:
            yield from inner.items()


def _entries(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Its children. A list of lists, as of [attention, feed-forward] pairs, is one list."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and isinstance(child, nn.ModuleList):
            yield from ((f"{name}.{inner}", entry) for inner, entry in _entries(child))
        else:
            yield name, child


def _is_numbered(parent: nn.Module, name: str) -> bool:
    """Named entries and attributes are usually alternatives, such as one head for each task."""
    if isinstance(parent, nn.ModuleList | nn.Sequential):
        return True
    return name.isdigit() or _NUMBERED_BLOCK.fullmatch(name) is not None


def _is_stage(module: nn.Module, inner: dict[str, nn.Module], name: str) -> bool:
    """Whether it is little more than a stack of its own, as in Swin, ConvNeXt and ResNet."""
    stack = rf"{re.escape(name)}(\.({'|'.join(_STACK_NAMES)}))?\.\d+"
    stacked = [block for inner_name, block in inner.items() if re.fullmatch(stack, inner_name)]
    repeats = len(set(map(_kind, stacked))) < len(stacked)
    return repeats and 3 * sum(map(_size, stacked)) > 2 * _size(module)


def _size(module: nn.Module) -> int:
    return sum(0 if nn.parameter.is_lazy(param) else param.numel() for param in module.parameters())


def _kind(module: nn.Module) -> type:
    """Its class before sharding and fusion."""
    cls = next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))
    return vars(cls).get("original_class", cls)


def _could_be_block(module: nn.Module) -> bool:
    return has_forward(module) and any(
        True for child in module.children() for _ in child.parameters()
    )
