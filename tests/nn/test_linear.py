"""One fp8 layer, under every recipe and on every route."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import assert_equal, decibels, fp8_copy, output_and_grads

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture
def plain(device):
    return nn.Linear(144, 48, device=device)


@pytest.fixture
def layer(plain, recipe):
    """Past its first step, so that delayed scaling has a history."""
    layer = fp8_copy(plain, recipe)
    layer(4 * torch.randn(32, 144, device=plain.weight.device)).mul(8).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0).step()
    layer.zero_grad()
    return layer


def sample(layer, *lead, dtype=torch.float32):
    device = layer.weight.device
    x = torch.randn(*lead, layer.in_features, device=device, dtype=dtype)
    return x, torch.randn(*lead, layer.out_features, device=device)


def assert_near(layer, plain, x, grad, floor=24):
    pairs = zip(output_and_grads(layer, x, grad), output_and_grads(plain, x, grad), strict=True)
    for got, true in pairs:
        assert got.dtype == true.dtype
        assert decibels(got, true) > floor


@pytest.mark.parametrize(("grad_format", "grad_floor"), [("e4m3", 28), ("e5m2", 24)])
def test_error_on_gaussian_data(device, recipe, grad_format, grad_floor):
    plain = nn.Linear(576, 256, bias=False, device=device)
    nn.init.normal_(plain.weight)
    x, grad = sample(plain, 256)
    got = output_and_grads(fp8_copy(plain, recipe, grad_format=grad_format), x, grad)
    out, *grads = map(decibels, got, output_and_grads(plain, x, grad))
    # The upper bounds show that each of the three products did run in that format.
    assert 28 < out < 30
    assert all(grad_floor < value < grad_floor + 2 for value in grads)


@pytest.mark.parametrize("lead", [(), (1,), (7,), (17,), (2, 3, 5)], ids=str)
def test_token_counts_and_leading_dimensions(layer, plain, lead):
    assert_near(layer, plain, *sample(plain, *lead))


@pytest.mark.parametrize("lead", [(0,), (3, 0)], ids=str)
def test_no_tokens(layer, plain, lead):
    x, grad = sample(plain, *lead)
    assert_equal(output_and_grads(layer, x, grad), output_and_grads(plain, x, grad))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(layer, plain, dtype):
    assert_near(layer.to(dtype), plain.to(dtype), *sample(plain, 20, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("autocast", DTYPES[1:], ids=str)
def test_autocast(device, layer, plain, dtype, autocast):
    with torch.autocast(device, autocast):
        assert_near(layer, plain, *sample(plain, 20, dtype=dtype))


@settings(max_examples=6)
@given(
    tokens=st.integers(1, 140),
    widths=st.tuples(st.integers(2, 10), st.integers(2, 10)),
    size=st.sampled_from([1e-12, 1.0, 1e12]),
    stride=st.sampled_from([lambda t: t.T.contiguous().T, lambda t: t.repeat(1, 2)[:, 1::2]]),
)
def test_any_shape_strides_and_magnitude(device, recipe, tokens, widths, size, stride):
    torch.manual_seed(tokens)
    plain = nn.Linear(16 * widths[0], 16 * widths[1], bias=False, device=device)
    x, grad = sample(plain, tokens)
    assert_near(fp8_copy(plain, recipe), plain, stride(x * size), stride(grad * size))


def test_a_strided_bias(layer, plain):
    for module in (layer, plain):
        module.bfloat16()
        module.bias.data = torch.arange(96.0).to(module.bias)[::2]
    assert_near(layer, plain, *sample(plain, 5, dtype=torch.bfloat16))


def test_zeros_stay_zero(layer, plain):
    x, grad = sample(plain, 20)
    x[3] = grad[5] = 0
    out, grad_x, _, _ = output_and_grads(layer, x, grad)
    assert_equal(out[3], plain.bias)
    assert not grad_x[5].any()
    assert_near(layer, plain, x, grad)
    assert_equal(output_and_grads(layer, x * 0, grad * 0), output_and_grads(plain, x * 0, grad * 0))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["input", "weight", "grad"])
def test_non_finite_values_come_out(layer, plain, where, value):
    x, grad = sample(plain, 20)
    for module in (layer, plain):
        {"input": x, "weight": module.weight.data, "grad": grad}[where][3, 5] = value
    pairs = zip(output_and_grads(layer, x, grad), output_and_grads(plain, x, grad), strict=True)
    for got, true in pairs:
        assert not got[~true.isfinite()].isfinite().any()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_huge_row_spares_the_others(plain, recipe):
    x, _ = sample(plain, 200)
    x[0] *= 1e6
    assert decibels(fp8_copy(plain, recipe)(x)[1:], plain(x)[1:]) > 28


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(layer, mode):
    x, _ = sample(layer, 9)
    with mode():
        out = layer(x)
    assert not out.requires_grad
    assert_equal(out, layer(x))


def test_the_output_can_be_changed_in_place(layer):
    x, grad = sample(layer, 2, 7)
    in_place, out_of_place = (nn.Sequential(layer, nn.ReLU(flag)) for flag in (True, False))
    assert_equal(output_and_grads(in_place, x, grad), output_and_grads(out_of_place, x, grad))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_exact(layer, reentrant):
    x, grad = sample(layer, 9)
    expected = output_and_grads(layer, x, grad)
    out = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)
    out.backward(grad)
    assert_equal((out, x.grad, layer.weight.grad, layer.bias.grad), expected)


@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_one_gradient_alone(layer, frozen):
    x, grad = sample(layer, 9)
    _, grad_x, grad_weight, _ = output_and_grads(layer, x, grad)
    layer.weight.requires_grad_(frozen != "weight")
    layer(x.requires_grad_(frozen != "input")).backward(grad)
    expected = (None, grad_weight) if frozen == "input" else (grad_x, None)
    assert_equal((x.grad, layer.weight.grad), expected)


def test_compiles_to_one_graph_for_all_token_counts(layer, route):
    backend = "aot_eager" if route == "interpreted" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((20, "default"), (32, "fail_on_recompile"), (7, "fail_on_recompile")):
        x, grad = sample(layer, tokens)
        with torch.compiler.set_stance(stance):
            *products, grad_bias = output_and_grads(compiled, x, grad)
        *expected, true_grad_bias = output_and_grads(layer, x, grad)
        assert_equal(products, expected)
        torch.testing.assert_close(grad_bias, true_grad_bias)
    with torch.no_grad():
        assert_equal(compiled(x), expected[0])


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_run_in_fp8(layer, clone):
    twin, (x, grad) = clone(layer), sample(layer, 9)
    assert type(twin) is type(layer)
    assert twin.weight is not layer.weight
    assert_equal(output_and_grads(twin, x, grad), output_and_grads(layer, x, grad))


def test_second_derivatives_are_refused(layer):
    x = sample(layer, 4)[0].requires_grad_()
    with pytest.raises(RuntimeError, match=r"second derivative.*skip="):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.view(8, 72), "takes 144 features"),
        (torch.Tensor.double, "float32, bfloat16 or float16"),
        (torch.Tensor.bfloat16, "use autocast"),
        (lambda x: x.to("meta"), "input is on meta"),
    ],
)
def test_bad_inputs(plain, change, message):
    with pytest.raises(RuntimeError, match=message):
        fp8_copy(plain)(change(sample(plain, 4)[0]))


@pytest.mark.routes("cuda")
def test_a_step_never_waits_for_the_gpu_and_fits_a_cuda_graph(layer):
    x, grad = sample(layer, 40)
    output_and_grads(layer, x, grad)
    # Capture fails on any synchronisation.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = output_and_grads(layer, x, grad)
    x.normal_()
    graph.replay()
    replayed = [tensor.detach() for tensor in replayed]
    assert_equal(replayed, output_and_grads(layer, x, grad))
