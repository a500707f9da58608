"""The fused modules for hand-written models, and through them each fused kernel."""

import copy
import math

import pytest
import torch
from torch import nn

from lightning_fp8 import FusedLinears, FusedMLP, convert
from lightning_fp8.fusion import parts, rotary
from lightning_fp8.kernels import tiles
from tests.support.helpers import assert_equal, decibels, fp8_copy, output_and_grads

NORMS = {
    "none": lambda width: None,
    "rms": lambda width: nn.RMSNorm(width),
    "layer": lambda width: nn.LayerNorm(width),
    "bare": lambda width: nn.LayerNorm(width, elementwise_affine=False),
}


def randomised(module, device):
    for param in module.parameters():
        param.data.add_(0.3 * torch.randn_like(param) if param.ndim == 1 else 0)
    return module.to(device)


def mlp(device, norm="rms", activation=None, gated=True, width=48, inner=144):
    layers = {"up": nn.Linear(width, inner), "down": nn.Linear(inner, width)}
    layers["gate"] = nn.Linear(width, inner) if gated else None
    options = {"activation": activation or nn.SiLU(), "norm": NORMS[norm](width), "residual": True}
    return randomised(FusedMLP(**layers, **options), device)


def assert_like_unfused(module, recipe, x, run=lambda module: module, **options):
    fused, plain = copy.deepcopy(module), fp8_copy(module, recipe, fuse=False, **options)
    assert convert(fused, recipe, min_width=0, **options).fused
    grad = torch.randn_like(run(module)(x))
    # The later steps of "delayed" have a history, which first serves and then does not.
    for size in (1, 1, 100) if recipe == "delayed" else (1,):
        results = (output_and_grads(run(each), x, size * grad) for each in (fused, plain))
        for got, expected in zip(*results, strict=True):
            assert decibels(got, expected) > 45
        for each in (fused, plain):
            torch.optim.SGD(each.parameters(), lr=0).step()


@pytest.mark.parametrize(
    ("norm", "activation", "gated"),
    [
        ("rms", nn.SiLU(), True),
        ("layer", nn.GELU(), False),
        ("none", nn.GELU("tanh"), True),
        ("bare", nn.SiLU(), False),
    ],
    ids=str,
)
def test_an_mlp(device, recipe, norm, activation, gated):
    x = 3 * torch.randn(2, 67, 48, device=device) + 1
    assert_like_unfused(mlp(device, norm, activation, gated), recipe, x)


def test_a_mixed_recipe(device):
    options = {"input_scaling": "tensor", "grad_format": "e5m2", "power_of_two": True}
    assert_like_unfused(mlp(device), "rowwise", torch.randn(20, 48, device=device), **options)


class Joined(nn.Module):
    def __init__(self, linears):
        super().__init__()
        self.linears = linears

    def forward(self, x):
        return torch.cat(self.linears(x), -1)


@pytest.mark.parametrize("norm", NORMS)
def test_linears_that_share_an_input(device, recipe, norm):
    layers = {"q": nn.Linear(48, 32), "k": nn.Linear(48, 16, bias=False), "v": nn.Linear(48, 16)}
    module = randomised(Joined(FusedLinears(NORMS[norm](48), **layers)), device)
    assert_like_unfused(module, recipe, torch.randn(48, 19, device=device).T)


def test_more_rows_than_a_norm_has_programs(device, monkeypatch):
    monkeypatch.setattr(tiles, "NORM_BACKWARD_WARPS", 7)
    assert_like_unfused(
        mlp(device, "layer", width=16, inner=16), "tensorwise", torch.randn(600, 16, device=device)
    )


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_what_is_not_finite_reaches_the_result(device, recipe, value):
    module, (x, grad) = fp8_copy(mlp(device), recipe), torch.randn(2, 5, 48, device=device)
    module.residual = False
    assert not module(x.index_fill(1, x.new_ones(1).long(), value)).isfinite().any()
    grad[2, 3] = value
    assert not any(found.isfinite().all() for found in output_and_grads(module, x, grad)[1:])


def test_sizes_that_do_not_fit_are_errors(device):
    x = torch.randn(2, 48, device=device)
    for name, part, message in [
        ("norm", nn.RMSNorm(96), "norm takes 96"),
        ("norm", nn.LayerNorm(32, elementwise_affine=False), "norm takes 32"),
        ("up", nn.Linear(48, 64), "before it gives 64"),
        ("down", nn.Linear(64, 48), "last layer takes 64"),
    ]:
        module = mlp(device)
        setattr(module, name, part.to(device))
        with pytest.raises(RuntimeError, match=message):
            fp8_copy(module)(x)
    module = fp8_copy(mlp(device))
    expected = module(x)
    module.norm.weight.data = module.norm.weight.data.repeat_interleave(2)[::2]
    assert_equal(module(x), expected)


def test_edges():
    module = fp8_copy(mlp("cpu"))
    assert module(torch.empty(0, 48)).shape == (0, 48)
    x = torch.randn(3, 48)
    with torch.no_grad():
        without_grad = module(x)
    assert_equal(without_grad, module(x))
    with pytest.raises(RuntimeError, match="takes 48 features"):
        module(torch.ones(2, 32))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(module(x.requires_grad_()).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="one to three layers"):
        FusedLinears()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_without_an_eps_takes_that_of_torch(dtype):
    norm, x = nn.RMSNorm(16, dtype=dtype), torch.full((16,), 1e-4, dtype=dtype)
    expected = 1e-4 / math.sqrt(1e-8 + parts.norm_operands(norm).eps)
    assert norm(x)[0].item() == pytest.approx(expected, rel=0.01)


def test_the_activations_are_what_their_names_say():
    from transformers.activations import ACT2FN

    ours = {"silu": nn.SiLU(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}
    known = [
        ACT2FN[name] for name in ACT2FN if name != "xielu" and parts.activation_kind(ACT2FN[name])
    ]
    assert len({type(module) for module in known}) >= 4
    x = torch.linspace(-8, 8, 101)
    for module in known:
        torch.testing.assert_close(module(x), ours[parts.activation_kind(module)](x))


@pytest.mark.parametrize(("heads", "width", "tables"), [(4, 16, 1), (3, 20, 2)])
def test_the_rotary_embedding(device, heads, width, tables):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    x = torch.randn(2, 5, heads, width, device=device).transpose(1, 2).requires_grad_()
    cos, sin = torch.randn(2, tables, 5, width, device=device)
    results = rotary.rotate(x, cos, sin, False), apply_rotary_pos_emb(x, x, cos, sin)[0]
    torch.testing.assert_close(*results)
    for grad in (
        torch.randn(x.shape, device=device),
        torch.ones((), device=device).expand(x.shape),
    ):
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, grad, retain_graph=True) for y in results)
        )


@pytest.mark.routes("cuda")
def test_a_step_replays_from_a_cuda_graph(device, recipe):
    module, (x, grad) = fp8_copy(mlp(device), recipe), torch.randn(2, 32, 48, device=device)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        output_and_grads(module, x, grad)
    with torch.cuda.graph(graph, stream=side):
        captured = [result.detach() for result in output_and_grads(module, x, grad)]
    x.mul_(3)
    graph.replay()
    assert_equal(captured, list(output_and_grads(module, x, grad)))
