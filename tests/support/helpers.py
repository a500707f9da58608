"""Small things that many tests use."""

import copy

import torch

from lightning_fp8 import convert


def decibels(got, true):
    """The signal-to-noise ratio. It is NaN, which passes no comparison, if `got` holds one."""
    got, true = got.detach().double().cpu(), true.detach().double().cpu()
    assert got.shape == true.shape
    return float(20 * torch.log10(true.norm() / (got - true).norm()))


def fp8_copy(model, recipe="tensorwise", **options):
    model = copy.deepcopy(model)
    assert convert(model, recipe, min_width=0, **options).converted
    return model


def output_and_grads(layer, x, grad):
    """The output, then the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    out = layer(x)
    return out, *torch.autograd.grad(out, [x, *layer.parameters()], grad.to(out.dtype))


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def small_llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(vocab_size=96, hidden_size=64, intermediate_size=160, num_hidden_layers=2)  # noqa: C408
    return LlamaForCausalLM(LlamaConfig(**sizes | changes, num_attention_heads=4))
