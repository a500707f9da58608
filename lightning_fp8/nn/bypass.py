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
_ENCODER_FORWARD = nn.TransformerEncoderLayer.forward.__code__


@functools.cache
def bypassed_children(parent: type[nn.Module]) -> frozenset[str]:
    """Children whose weight `forward` reads, if it never calls them or has a product of its own.

    "layers.*" stands for the entries of a container, should `layers` be one.
    """
    read: set[str] = set()
    multiplied: set[str] = set()
    used_whole: set[str] = set()
    for code in _reachable_code(parent):
        if code is _ENCODER_FORWARD:  # reads weights only on its fused path, which we close
            continue
        steps = list(_instructions(code))
        names = [step.argval if step.opname in _ATTRIBUTE_LOADS else None for step in steps]
        has_product = not _PRODUCTS.isdisjoint(
            [*names, *code.co_names, *(s.argrepr for s in steps)]
        )
        triples = zip(steps, names, names[1:], [*names[2:], None], strict=False)
        for step, child, attribute, detail in triples:
            if attribute == "weight" and detail not in _METADATA:
                if child is not None:
                    (multiplied if has_product else read).add(child)
                elif has_product and step.argval != "self":  # a loop's variable, or an index
                    multiplied.update(f"{name}.*" for name in names if name)
            elif child is not None and attribute not in ("weight", "bias"):
                used_whole.add(child)
    return frozenset(multiplied | (read - used_whole))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of comprehensions and inner functions too."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield step


def _reachable_code(cls: type) -> Iterator[CodeType]:
    """The code of `forward`, and of the methods that it names, in turn."""
    pending, seen = ["forward"], {"forward"}
    while pending:
        for code in _definitions(cls, pending.pop()):
            yield code
            fresh = {name for name in code.co_names if not hasattr(nn.Module, name)} - seen
            seen |= fresh
            pending += fresh


def _definitions(cls: type, name: str) -> Iterator[CodeType]:
    """A method's code, and that of the inherited ones that it calls through `super()`."""
    for method in (vars(base)[name] for base in cls.__mro__ if name in vars(base)):
        code = inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None)
        if not code:
            return
        yield code
        if name not in code.co_names:
            return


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
