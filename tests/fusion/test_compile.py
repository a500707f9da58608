"""`compile=True`, alone and with recomputation and sharding."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from lightning_fp8 import ActivationCheckpointing, convert
from tests.support.counting import saved_for_backward
from tests.support.families import blocks_of, loss_and_grads, small_model
from tests.support.helpers import decibels, fp8_copy
from tests.support.ranks import on_ranks
from tests.support.sharding import ranks_on, sharded_trainer
from tests.support.training import LanguageModel, batches
from tests.trainer.test_plugin import whole_runs


def graphs_and_breaks():
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


@whole_runs
@pytest.mark.parametrize(
    ("family", "recipe", "autocast"),
    [("llama", "tensorwise", True), ("llama", "delayed", False), ("gpt2", "blockwise", False)],
)
def test_one_graph_serves_every_block_and_length(device, family, recipe, autocast):
    counters.clear()
    model = small_model(family, num_hidden_layers=3).to(device)
    eager, compiled = fp8_copy(model, recipe), fp8_copy(model, recipe, compile=True)
    with torch.no_grad():  # as a sanity check does, with a cache
        compiled.eval()(torch.ones(2, 5, dtype=torch.long, device=device))
    compiled.train()
    for shape in [(3, 45), (3, 64), (5, 47)]:
        tokens = torch.randint(1, 96, shape, device=device)
        got, expected = (loss_and_grads(each, tokens, autocast) for each in (compiled, eager))
        assert min(decibels(got[name], expected[name]) for name in got) > 25
    assert graphs_and_breaks() == (1, [])
    ours, eagers = (
        (saved_for_backward(m, lambda m=m: m(tokens).logits) for m in (compiled, eager))
        if not autocast
        else (1, 1)
    )
    assert ours < 1.05 * eagers
    convert(compiled, recipe, min_width=0)
    assert not any(block._compiled_call_impl for block in blocks_of(compiled))


def train(rank, device):
    runs = []
    for compiled in (False, True):
        counters.clear()
        model, ranks = LanguageModel(optimizer="SGD", lr=0.1), ranks_on(device)
        trainer = sharded_trainer(
            ranks, device, {"compile": compiled}, callbacks=[ActivationCheckpointing()]
        )
        trainer.fit(model, batches(6, rank, ranks))
        runs.append(model.losses)
    assert runs[1] == pytest.approx(runs[0], rel=2e-3)
    assert not trainer.precision_plugin.report.gathered_unchanged
    return graphs_and_breaks()


@whole_runs
def test_with_recomputation_and_sharding(device):
    assert on_ranks(train, device, world_size=ranks_on(device))[0] == (1, [])


def test_a_model_without_blocks_is_refused_unchanged():
    layer = nn.Linear(16, 16)
    with pytest.raises(ValueError, match="Linear has none"):
        convert(layer, compile=True)
    assert type(layer) is nn.Linear
