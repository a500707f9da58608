"""The fp16 kernels give their twins' values, and `cast_fp16` those of clamping first."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.profiler import profile

from lightning_fp8 import cast_fp16
from lightning_fp8.kernels import fp16
from tests.support.helpers import assert_equal

EDGES = [0, -0.0, 1e-8, 6e-8, 65504, 65519, 65520, 1e5, 3e38, math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_cast_equals_clamping_in_fp32_first(device, dtype):
    spread = torch.randn(4100) * 10 ** torch.linspace(-9, 9, 4100)
    x = torch.cat([torch.tensor(EDGES), -torch.tensor(EDGES), spread]).to(device, dtype)
    before = x.clone()
    for view in (x, x[1:], x.view(2, -1).T, x[::3], x[:0], x[7]):
        assert_equal(cast_fp16(view), view.float().clamp(-65504, 65504).half())
    assert_equal(x, before)


def test_the_cast_allocates_only_its_result():
    x = torch.randn(100_000)
    with profile(profile_memory=True) as run:
        cast_fp16(x)
    assert sum(max(0, event.self_cpu_memory_usage) for event in run.events()) == 2 * len(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_embedding_upstream_stays_trainable(device, compiled):
    embedding = nn.Embedding.from_pretrained(torch.tensor([[1.0, 1e6]]), freeze=False).to(device)

    def lookup(tokens):
        return cast_fp16(embedding(tokens))

    run = torch.compile(lookup, backend="aot_eager", fullgraph=True) if compiled else lookup
    out = run(torch.tensor([0], device=device))
    out.backward(torch.tensor([[2.0, 3.0]], device=device).half())
    assert out.tolist() == [[1, 65504]]
    assert embedding.weight.grad.tolist() == [[2, 3]]


def test_the_cast_refuses_integers():
    with pytest.raises(TypeError, match=r"floating-point tensor, not torch\.int64"):
        cast_fp16(torch.arange(3))


def test_segments_match_a_plain_reference(device):
    sizes = st.lists(st.sampled_from([0, 1, 5, 2047, 2048, 5000]), min_size=1, max_size=6)

    @given(sizes.filter(sum), st.sampled_from(EDGES), st.sampled_from([100.0, 3e38]))
    def check(sizes, special, bound):
        flat = torch.randn(sum(sizes), device=device) * 300
        flat[len(flat) // 2] = -special
        maxima = [torch.cat([part, flat.new_zeros(1)]).abs().max() for part in flat.split(sizes)]
        assert_equal(fp16.segment_amax(flat, sizes), torch.stack(maxima))

        factors = 2.0 ** -torch.arange(len(sizes), device=device) / 3
        source = flat if bound == 100 else flat.half()
        scaled = source.float() * factors.repeat_interleave(torch.tensor(sizes, device=device))
        expected = torch.where(source.isfinite(), scaled.clamp(-bound, bound), math.nan)
        target = torch.empty_like(flat, dtype=torch.float16 if bound == 100 else torch.float32)
        fp16.rescale(source, target, sizes, factors, bound)
        assert_equal(target.where(target.isfinite(), math.nan), expected.to(target.dtype))

    check()
