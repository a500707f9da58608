"""Finds layers whose parent multiplies by their weight itself, where converting would do nothing.

`nn.MultiheadAttention` does that with `out_proj`, and so do Swin, BEiT and Mamba with theirs.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

_PRODUCTS = frozenset(
    {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "multi_head_attention_forward", "@"}
)
_METADATA = frozenset({"dtype", "device", "shape", "size", "ndim", "requires_grad", "is_cuda"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


@functools.cache
def bypassed_children(parent: type[nn.Module]) -> frozenset[str]:
    """Children whose weight `forward` reads, if it never calls them or has a product of its own."""
    read: set[str] = set()
    multiplied: set[str] = set()
    used_whole: set[str] = set()
    for code in _reachable_code(parent):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names = [step.argval if step.opname in _ATTRIBUTE_LOADS else None for step in steps]
        has_product = not _PRODUCTS.isdisjoint([*code.co_names, *(step.argrepr for step in steps)])
        for child, attribute, detail in zip(names, names[1:], [*names[2:], None], strict=False):
            if child is not None and attribute == "weight" and detail not in _METADATA:
                (multiplied if has_product else read).add(child)
            elif child is not None and attribute not in ("weight", "bias"):
                used_whole.add(child)
    return frozenset(multiplied | (read - used_whole))


def _reachable_code(cls: type) -> Iterator[CodeType]:
    """The code of `forward`, and of the methods that it names, in turn."""
    pending, seen = ["forward"], {"forward"}
    while pending:
        method = inspect.getattr_static(cls, pending.pop(), None)
        if inspect.isfunction(method) and (
            code := getattr(inspect.unwrap(method), "__code__", None)
        ):
            yield code
            fresh = {name for name in code.co_names if not hasattr(nn.Module, name)} - seen
            seen |= fresh
            pending += fresh


def close_fast_paths(model: nn.Module, converted: set[nn.Module]) -> None:
    """In evaluation, torch's encoders have a fused path that calls no linear layer."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        if converted.isdisjoint(module.modules()):
            continue
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        else:
            module.activation_relu_or_gelu = 0  # only the fused path reads this
