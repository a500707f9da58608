"""Launches, bytes moved and bytes saved, as exact counts."""

import pytest
import torch
from torch import nn

from tests.support.counting import count_traffic, saved_for_backward
from tests.support.helpers import fp8_copy, output_and_grads

# Launches and MiB besides the three products, at 1024 cubed.
BUDGETS = {"tensorwise": (7, 21), "delayed": (10, 15), "rowwise": (10, 24), "blockwise": (4, 15)}


def bf16_case(recipe, size, device):
    plain = nn.Linear(size, size, bias=False, device=device, dtype=torch.bfloat16)
    return plain, fp8_copy(plain, recipe), torch.randn_like(plain.weight).requires_grad_()


@pytest.mark.routes("interpreted")
def test_launches_and_traffic(monkeypatch, recipe):
    _, layer, x = bf16_case(recipe, 1024, "cpu")
    grad = torch.randn_like(x)
    if recipe == "delayed":
        output_and_grads(layer, x[:64], grad[:64])
        torch.optim.SGD(layer.parameters(), lr=0).step()
    with count_traffic(monkeypatch) as traffic:
        output_and_grads(layer, x, grad)
    launches, mebibytes = BUDGETS[recipe]
    assert (traffic.products, traffic.launches) == (3, launches)
    assert 14 <= traffic.bytes / 2**20 <= mebibytes


@pytest.mark.routes("interpreted")
def test_a_frozen_weight_costs_no_third_product(monkeypatch, recipe):
    _, layer, x = bf16_case(recipe, 32, "cpu")
    with count_traffic(monkeypatch) as traffic:
        layer.requires_grad_(False)(x).sum().backward()
    assert traffic.products == 2


@pytest.mark.routes("interpreted")
def test_all_histories_move_in_one_launch(monkeypatch):
    model = fp8_copy(nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))), "delayed")
    with count_traffic(monkeypatch) as traffic:
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert traffic.launches == 1


@pytest.mark.routes("emulated", "cuda")
@pytest.mark.parametrize("compiled", [False, True])
def test_backward_keeps_the_fp8_input_and_no_weight(device, recipe, compiled):
    plain, layer, x = bf16_case(recipe, 256, device)
    run = torch.compile(layer, fullgraph=True) if compiled else layer
    bf16_bytes = saved_for_backward(plain, lambda: plain(x))
    assert bf16_bytes == x.nbytes
    assert 0.5 <= saved_for_backward(layer, lambda: run(x)) / bf16_bytes <= 0.55
    layer.requires_grad_(False)
    torch.compiler.reset()  # torch 2.11 keeps any module's graph when its weights are frozen
    assert saved_for_backward(layer, lambda: run(x)) <= 4 * 2 * 256  # the weight's amaxes


@pytest.mark.routes("emulated", "cuda")
def test_autocast_keeps_no_bf16_weight(device, recipe):
    _, layer, x = bf16_case(recipe, 256, device)
    with torch.autocast(device, torch.bfloat16):
        assert saved_for_backward(layer.float(), lambda: layer(x)) <= 0.55 * x.nbytes
