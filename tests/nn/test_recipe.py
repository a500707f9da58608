"""Recipes of the user's own."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_fp8 import Recipe, convert
from lightning_fp8.nn.recipe import PRODUCTS
from tests.support.helpers import decibels, fp8_copy, output_and_grads


def served_recipes():
    scalings = itertools.product(["tensor", "row", "1x128", "128x128"], repeat=3)
    formats = itertools.product(["e4m3", "e5m2"], repeat=3)
    names = [f"{o}_{part}" for part in ("scaling", "format") for o in ("input", "weight", "grad")]
    for scaling, form, product in itertools.product(scalings, formats, [None, *PRODUCTS]):
        try:
            yield Recipe(**dict(zip(names, scaling + form, strict=True)), high_precision=product)
        except ValueError:
            continue


def errors(device, recipe, **changes):
    plain = nn.Linear(144, 160, device=device)
    x, grad = torch.randn(37, 144, device=device), torch.randn(37, 160, device=device)
    got = output_and_grads(fp8_copy(plain, recipe, **changes), x, grad)
    return dict(zip(PRODUCTS, map(decibels, got, output_and_grads(plain, x, grad)), strict=False))


@given(own=st.sampled_from(list(served_recipes())), power_of_two=st.booleans())
def test_a_recipe_that_can_be_built_runs(device, own, power_of_two):
    assert all(value > 23 for value in errors(device, own, power_of_two=power_of_two).values())


@pytest.mark.parametrize("product", PRODUCTS)
def test_one_product_in_high_precision(device, recipe, product):
    measured = errors(device, recipe, high_precision=product)
    assert measured.pop(product) > 100
    assert all(27 < value < 31 for value in measured.values())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight_format": "e5m2", "grad_format": "e5m2"}, "grad_input.*e5m2 cannot be multiplied"),
        ({"input_scaling": "1x128"}, "output.*blocks pair only with blocks"),
        ({"input_scaling": "row", "weight_format": "e5m2"}, "weight must be e4m3"),
        (
            {"input_scaling": "128x128", "weight_scaling": "128x128", "grad_scaling": "1x128"},
            "at most one",
        ),
        ({"grad_scaling": "row", "history_length": 4}, "needs 'tensor' scaling"),
        ({"margin": 1}, "margin does nothing"),
        ({"history_length": -1}, "integer from 0"),
        ({"grad_format": "fp8"}, "Choose from 'e4m3', 'e5m2'"),
        ({"power_of_two": "no"}, "Choose from False, True"),
    ],
)
def test_refusals_give_the_reason(fields, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**fields)


def test_the_summary_names_the_changes():
    report = convert(nn.Linear(16, 16), "rowwise", high_precision="grad_weight")
    assert "rowwise, high_precision='grad_weight'" in str(report)
