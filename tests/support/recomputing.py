"""Models and checks for activation checkpointing."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

from lightning_fp8 import checkpoint_activations
from tests.support.helpers import assert_equal

MODES = {
    "uniform": {},
    "chunks": {"num_layers": 2},
    "block": {"method": "block", "num_layers": 2},
    "selective": {"granularity": "selective"},
    "budget": {"memory_budget": 0.8},
}
every_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(0.3)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, block=Block, depth=5):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def count_runs(model, glob_end):
    """How often each module whose name ends like that starts to run."""
    runs = Counter()
    for name, module in model.named_modules():
        if name.endswith(glob_end):
            module.register_forward_pre_hook(lambda *_, name=name: runs.update([name]))
    return runs


def train_steps(model, loss_of, steps=2):
    """Losses, gradients and buffers. A budget has its plan in the second step."""
    torch.manual_seed(1)
    results = []
    for _ in range(steps):
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        assert grads
        results.append((loss, grads, copy.deepcopy(dict(model.named_buffers())), torch.rand(1)))
    return results


def assert_trains_alike(model, loss_of, options, watched):
    """Returns how often each watched module ran in one step with checkpointing."""
    twin = copy.deepcopy(model)
    checkpoint_activations(twin, **options)
    assert_equal(train_steps(twin, loss_of), train_steps(model, loss_of))
    runs = count_runs(twin, watched)
    train_steps(twin, loss_of, steps=1)
    plain_runs = count_runs(model, watched)
    train_steps(model, loss_of, steps=1)
    assert runs.total() > plain_runs.total()
    assert all(runs[name] <= 2 * count for name, count in plain_runs.items())
    return list(runs.values())
