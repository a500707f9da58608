"""`compile=True`: compiles a model block by block, so that its blocks share their graphs."""

import warnings
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.recompute.other_libraries import makes_cache, skip_unasked_cache


class _DynamicCall:
    """Compiles for any batch and length at once. `dynamic=True` would make widths symbolic too."""

    def __init__(self, block: nn.Module) -> None:
        block.compile()
        self._compiled: Any = block._compiled_call_impl
        self._eager = block._call_impl

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            leaves = tree_leaves((args, kwargs))
            # Each block would need a graph for its place in the cache, and use up torch's limit.
            if any(type(leaf).__name__.endswith("Cache") for leaf in leaves):
                if torch.is_grad_enabled():
                    warnings.warn(
                        "Blocks that get a key-value cache run uncompiled. Pass use_cache=False.",
                        stacklevel=1,
                    )
                return self._eager(*args, **kwargs)
            for tensor in filter(torch.is_tensor, leaves):
                ends_in_width = tensor.is_floating_point() and tensor.ndim < 4  # unlike a mask
                for dim in range(tensor.ndim - ends_in_width):
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return self._compiled(*args, **kwargs)


def blocks_to_compile(model: nn.Module) -> list[nn.Module]:
    if not (blocks := find_blocks(model)):
        raise ValueError(
            f"compile=True compiles repeated blocks, and {type(model).__name__} has none. Call "
            "compile() on the modules that you want compiled."
        )
    return list(blocks.values())


def compile_only(model: nn.Module, blocks: list[nn.Module]) -> None:
    """It wraps their calls and not their code, so recomputation and sharding can come later."""
    for module in model.modules():
        if isinstance(module._compiled_call_impl, _DynamicCall):
            module._compiled_call_impl = None
    for block in blocks:
        if block._compiled_call_impl is None:
            block._compiled_call_impl = _DynamicCall(block)
    for module in filter(makes_cache, model.modules() if blocks else ()):
        if skip_unasked_cache not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(skip_unasked_cache, with_kwargs=True)
