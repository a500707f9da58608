"""The kernels build for each GPU, into the instructions that make them fast."""

import pytest
import torch
from torch import nn

from lightning_fp8 import cast_fp16, convert
from lightning_fp8.kernels import fp16, ops
from lightning_fp8.nn import products
from lightning_fp8.nn.recipe import RECIPES
from tests.support.families import blocks_of, small_model

pytest.importorskip("triton")

from tests.support.offline import compile_launches, opcodes

SHARED_MEMORY_KIB = {89: 99, 90: 227, 100: 227, 120: 99}


def train_step(recipe, tokens, weight_dtype=torch.float32):
    """Meta tensors have no values, so this also fails on any read back to the host."""
    layer = nn.Linear(4096, 14336, device="meta", dtype=weight_dtype)
    report = convert(layer, recipe)
    x = torch.empty(tokens, 4096, device="meta", dtype=weight_dtype, requires_grad=True)
    out = layer(x)
    out.backward(torch.empty_like(out))
    if report.history is not None:
        report.history.advance()


@pytest.mark.parametrize("arch", SHARED_MEMORY_KIB)
def test_builds_within_shared_memory(monkeypatch, recipe, arch):
    launches = compile_launches(monkeypatch, arch)
    train_step(recipe, 16384, torch.bfloat16)
    assert len(launches) >= 7
    for kernel in launches:
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[arch] * 1024, kernel.name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_hopper_code_is_wide_and_does_not_spill(monkeypatch, tmp_path, recipe, dtype):
    launches = compile_launches(monkeypatch, 90)
    train_step(recipe, 16383, dtype)
    wanted = {
        "amax_kernel": ["LDG.E.128"],
        "cast_kernel": ["LDG.E.128", "STG.E.128", "F2FP.SATFINITE.E4M3"],
        "block_matmul_kernel": ["QGMMA"],
        "advance_history_kernel": [],
    }
    for kernel in set(launches):
        found = opcodes(kernel, tmp_path)
        for prefix in wanted[kernel.name]:
            assert any(op.startswith(prefix) for op in found), (kernel.name, prefix)
        narrow_or_spilled = ("STL", "LDL", "STG.E.U8", "LDG.E.U16")
        if kernel.name == "block_matmul_kernel":
            narrow_or_spilled = narrow_or_spilled[:3]  # it reads its bias in single elements
        assert not [op for op in found if op.startswith(narrow_or_spilled)], kernel.name


@pytest.mark.parametrize("arch", [80, *SHARED_MEMORY_KIB])
def test_fp16_kernels_build_and_are_wide_at_odd_lengths(monkeypatch, tmp_path, arch):
    launches, sizes = compile_launches(monkeypatch, arch), [3, 1_000_001, 77]
    flat = torch.empty(sum(sizes), device="meta")
    half, maxima = cast_fp16(flat), fp16.segment_amax(flat, sizes)
    fp16.rescale(flat, half, sizes, maxima, 1.0)
    fp16.rescale(half, flat, sizes, maxima, 1.0)
    assert len(launches) == 4
    for kernel in launches if arch == 90 else ():
        found = opcodes(kernel, tmp_path)
        wanted = ["LDG.E.128"] + ["STG.E.128"] * ("amax" not in kernel.name)
        assert all(any(op.startswith(prefix) for op in found) for prefix in wanted), kernel.name
        assert not [op for op in found if op.startswith(("STL", "LDL"))], kernel.name


@pytest.mark.parametrize("arch", SHARED_MEMORY_KIB)
def test_the_transpose_builds_and_is_wide(monkeypatch, tmp_path, arch):
    launches = compile_launches(monkeypatch, arch)
    ops.transpose(torch.empty(14336, 4096, dtype=torch.float8_e4m3fn, device="meta"), None, False)
    (kernel,) = launches
    assert kernel.metadata.shared <= SHARED_MEMORY_KIB[arch] * 1024
    if arch == 90:
        accesses = [op for op in opcodes(kernel, tmp_path) if op.startswith(("LDG", "STG", "STL"))]
        assert sorted(accesses) == ["LDG.E.128", "STG.E.128"]


def fused_step(recipe, family, dtype, tokens=16383):
    """A block of Llama-3-8B's sizes, with its own dtype for the products as under autocast."""
    sizes = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 1}
    inner = (
        {"n_inner": 14336}
        if family == "gpt2"
        else {"intermediate_size": 14336, "num_key_value_heads": 8}
    )
    with torch.device("meta"):
        block = blocks_of(small_model(family, **sizes, **inner).to(dtype))[0]
        x = torch.empty(1, tokens, 4096, dtype=dtype, requires_grad=True)
        angles = torch.empty(
            2, 1, tokens, getattr(getattr(block, "self_attn", 0), "head_dim", 0), dtype=dtype
        )
    assert convert(block, recipe).fused == [""]
    out = block(x) if family == "gpt2" else block(x, position_embeddings=angles.unbind())
    out.backward(torch.empty_like(out))


@pytest.mark.parametrize(
    ("family", "recipe", "dtype"),
    [
        *(("llama", recipe, torch.float32) for recipe in RECIPES),
        *((family, "tensorwise", torch.bfloat16) for family in ("llama", "gemma", "gpt2")),
    ],
    ids=str,
)
def test_fused_kernels_are_wide_and_do_not_spill_on_hopper(
    monkeypatch, tmp_path, family, recipe, dtype
):
    launches = compile_launches(monkeypatch, 90)
    monkeypatch.setattr(products, "output_dtype", lambda *_: torch.bfloat16)
    fused_step(recipe, family, dtype)
    assert {"activation_gradients_kernel", "norm_backward_kernel"} <= {k.name for k in launches}
    for kernel in set(launches) - {k for k in launches if k.name == "block_matmul_kernel"}:
        found = opcodes(kernel, tmp_path)
        assert not [op for op in found if op.startswith(("STL", "LDL", "STG.E.U8"))], kernel.name
        assert any(op.startswith("LDG.E.128") for op in found), kernel.name


@pytest.mark.parametrize("arch", [89, 100, 120])
def test_fused_kernels_build(monkeypatch, arch):
    launches = compile_launches(monkeypatch, arch)
    for family, recipe in [("llama", "tensorwise"), ("llama", "blockwise"), ("gpt2", "delayed")]:
        fused_step(recipe, family, torch.bfloat16)
    assert max(kernel.metadata.shared for kernel in launches) <= SHARED_MEMORY_KIB[arch] * 1024


def test_new_token_counts_compile_no_fused_kernel(monkeypatch):
    launches = compile_launches(monkeypatch, 90)
    fused_step("tensorwise", "llama", torch.bfloat16, 4096)
    first = set(launches)
    for tokens in (7, 17, 1000):
        fused_step("tensorwise", "llama", torch.bfloat16, tokens)
    assert set(launches) == first


def test_new_token_counts_compile_nothing(monkeypatch, recipe):
    launches = compile_launches(monkeypatch, 90)
    train_step(recipe, 4096)
    first = set(launches)
    for tokens in (1, 7, 16, 17, 1000, 16384):
        train_step(recipe, tokens)
    assert set(launches) == first
