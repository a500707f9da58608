"""Bytes moved and saved by one Llama-3-8B block, counted on tensors that have no values.

An operator moves each of its inputs and outputs once. Ours count each pass that they make.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from benchmarks.peers import convert_torchao
from benchmarks.timing import rounded
from lightning_fp8 import convert
from lightning_fp8.kernels.routing import as_operators

LLAMA_3_8B_BLOCK = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
CONTENDERS = ["bf16", "torchao", "fuse=False", "ours"]
_PRODUCT = re.compile(r"::(_scaled_)?(mm|addmm|matmul)|attention")


def _bytes(values: Any) -> int:
    tensors = {id(t): t for t in tree_leaves(values) if torch.is_tensor(t)}.values()
    return sum(min(t.numel() * t.itemsize, t.untyped_storage().nbytes()) for t in tensors)


class Traffic(TorchDispatchMode):
    """For the tensorwise recipe, outside the products and attention."""

    bytes = operators = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # torchao's classes turn into the operators that count
        result, name = op(*args, **kwargs or {}), op.name()
        if op.is_view or _PRODUCT.search(name) or re.search("empty|view|prim::|profiler", name):
            return result
        read = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        read.pop("after", None)
        self.operators += 1
        self.bytes += _bytes(read) + _bytes(result)
        if name.endswith("cast_activation_gradients"):
            self.bytes += _bytes([read["x"], read["up"], read["grad"]])
        elif name.endswith("cast_source") and read["maxima"] is None:
            self.bytes += _bytes([read["x"], read["up"]])
        return result


def meta_block(contender: str, mixed: bool, sizes: dict[str, int]) -> LlamaDecoderLayer:
    with torch.device("meta"):
        block = LlamaDecoderLayer(LlamaConfig(**sizes, attn_implementation="sdpa"), 0)
    if contender == "torchao":
        convert_torchao(block, "tensorwise", emulate=False)
    elif contender != "bf16":
        convert(block, fuse=contender == "ours", min_width=0, device="cpu")
    return block.to(torch.float32 if mixed else torch.bfloat16)


def block_step(block: LlamaDecoderLayer, batch: tuple[int, int]) -> Callable[[], Any]:
    """Gives the block weights. The result runs forward, and returns a function for backward."""
    dtype = next(block.parameters()).dtype
    for module in block.modules():
        for name, param in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.randn(param.shape, dtype=dtype) / 16))
    x, grad = (torch.randn(*batch, block.hidden_size, dtype=dtype) for _ in range(2))
    angles = [torch.randn(1, batch[1], block.self_attn.head_dim, dtype=dtype) for _ in range(2)]
    x.requires_grad_()

    def forward() -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            out = block(x, position_embeddings=angles)
        return lambda: torch.autograd.grad(out, [x, *block.parameters()], grad)

    return forward


def kilobytes_a_token(contender: str, mixed: bool) -> dict[str, float]:
    saved, batch = {}, (4, 4096)

    def note(tensor: Any) -> Any:
        for part in (
            [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            if hasattr(tensor, "__tensor_flatten__")
            else [tensor]
        ):
            saved[part.untyped_storage()] = part.untyped_storage().nbytes()
        return tensor

    block = meta_block(contender, mixed, LLAMA_3_8B_BLOCK)
    with FakeTensorMode():
        forward = block_step(block, batch)
        with as_operators(), Traffic() as traffic:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                backward = forward()
            backward()
    for param in block.parameters():
        saved.pop(param.untyped_storage(), None)
    thousands = 1000 * batch[0] * batch[1]
    return {
        "moved": traffic.bytes / thousands,
        "saved": sum(saved.values()) / thousands,
        "operators": traffic.operators,
    }


if __name__ == "__main__":
    for precision in ("bf16-true", "bf16-mixed"):
        for name in CONTENDERS:
            figures = kilobytes_a_token(name, precision == "bf16-mixed")
            print(json.dumps({f"{precision}, {name}": rounded(figures)}))
