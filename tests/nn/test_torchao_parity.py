"""Where a recipe coincides with torchao's, so do the results."""

import copy

import pytest
import torch
from torch import nn
from torchao.float8.float8_training_tensor import LinearMMConfig, hp_tensor_and_scale_to_float8

from benchmarks.peers import convert_torchao
from tests.kernels.test_cast import FORMATS, quantize
from tests.support.helpers import assert_equal, decibels, fp8_copy, output_and_grads


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_the_same_bytes_for_the_same_scales(device, dtype, scaling, power_of_two):
    x = torch.randn(96, 160, device=device, dtype=torch.bfloat16)
    data, scale, _, _ = quantize(x, scaling, dtype, power_of_two)
    amax = x.abs().amax((0, 1) if scaling == "tensor" else 1, keepdim=True).double()
    multiplier = 1 / scale if power_of_two else (torch.finfo(dtype).max / amax).float()
    theirs = hp_tensor_and_scale_to_float8(x, multiplier, dtype, LinearMMConfig())
    assert_equal(data.view(torch.uint8), theirs._data.view(torch.uint8))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_no_more_error_on_gaussian_data(recipe):
    plain = nn.Sequential(nn.Linear(512, 512, bias=False))
    x, grad = torch.randn(2, 512, 512)
    true = output_and_grads(plain, x, grad)
    ours = output_and_grads(fp8_copy(plain, recipe), x, grad)
    theirs = output_and_grads(convert_torchao(copy.deepcopy(plain), recipe, emulate=True), x, grad)
    for our, their, exact in zip(ours, theirs, true, strict=True):
        assert decibels(our, exact) > decibels(their, exact) - 0.05
