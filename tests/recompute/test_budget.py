"""A memory budget is kept, with as little recomputation as it allows."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.held_memory import held_bytes
from lightning_fp8 import checkpoint_activations
from lightning_fp8.recompute.budget import Profile, cheapest_modes
from tests.support.helpers import fp8_copy, small_llama


def step(model, length=32, calls=1):
    tokens = torch.randint(96, (2, length))
    padding = (torch.arange(length) >= torch.tensor([[0], [5]])).long()

    def forward():
        with torch.autocast("cpu", torch.bfloat16):
            return sum(
                model(tokens, padding, labels=tokens, use_cache=False).loss for _ in range(calls)
            )

    return held_bytes(forward)


@pytest.mark.parametrize(("fp8", "calls"), [(False, 1), (True, 1), (False, 2)])
def test_every_step_stays_within_the_budget_and_uses_most_of_it(fp8, calls):
    model = small_llama(num_hidden_layers=6)
    model = fp8_copy(model) if fp8 else model
    plain, recomputed = step(model, calls=calls), []
    for share in (0.25, 0.5, 0.75, 1.3):
        report = checkpoint_activations(model, memory_budget=int(share * plain))
        assert step(model, calls=calls) <= share * plain
        held = step(model, calls=calls)
        assert min(share, 1) * plain - plain / 5 < held <= report.saved_bytes <= share * plain
        recomputed.append(sum(mode != "none" for mode in report.modes.values()))
    assert recomputed == sorted(recomputed, reverse=True)
    assert recomputed[-1] == 0


def test_a_share_is_of_the_plain_run_and_the_report_says_what_was_chosen():
    model = small_llama(num_hidden_layers=6)
    plain, report = step(model), checkpoint_activations(model, memory_budget=0.5)
    step(model)
    assert report.plain_bytes == pytest.approx(plain, rel=0.01)
    assert step(model) <= plain / 2
    assert f" {list(report.modes.values()).count('selective')} selectively" in str(report)
    assert f"a step saves {report.saved_bytes / 1e6:.1f} of" in str(report)


def test_longer_batches_tighten_the_plan():
    model = small_llama(num_hidden_layers=6)
    budget = step(model, 24)
    report = checkpoint_activations(model, memory_budget=budget)
    for length in (16, 16, 64, 64, 32, 96, 96):
        assert step(model, length) <= budget
    modes = dict(report.modes)
    step(model, 16)
    assert report.modes == modes
    with pytest.warns(UserWarning, match="with every block recomputed"):
        step(model, 512)


def test_unfreezing_tightens_the_plan():
    model = small_llama(num_hidden_layers=6)
    budget = step(model) // 2
    checkpoint_activations(model, memory_budget=budget)
    model.requires_grad_(False)
    for layer in reversed(model.model.layers):
        layer.requires_grad_(True)
        assert max(step(model), step(model)) <= budget


def test_a_forward_without_backward_is_not_counted():
    reports = []
    for extra_calls in (0, 2):
        model = small_llama()
        reports.append(checkpoint_activations(model, memory_budget="1 GiB"))
        for _ in range(extra_calls):
            model(torch.zeros(2, 32, dtype=torch.long))
        step(model)
    assert reports[0] == reports[1]


def test_a_budget_that_cannot_be_met_is_an_error():
    model = small_llama()
    checkpoint_activations(model, memory_budget="2kB")
    with pytest.raises(
        ValueError, match=r"is 2,000 bytes, but a step saves [\d,]+ with every block"
    ):
        step(model)


triples = st.lists(st.integers(0, 20), min_size=3, max_size=3)


@given(
    st.lists(st.builds(Profile, triples, triples, st.integers(1, 2), st.just([])), max_size=5),
    st.integers(0, 90),
)
def test_the_plan_is_the_cheapest_that_fits(profiles, room):
    def total(field, modes):
        return sum(p.calls * getattr(p, field)[m] for p, m in zip(profiles, modes, strict=True))

    plans = itertools.product(range(3), repeat=len(profiles))
    costs = [total("costs", plan) for plan in plans if total("sizes", plan) <= room]
    chosen = cheapest_modes(profiles, room)
    if costs:
        assert total("costs", chosen) == min(costs)
        assert total("sizes", chosen) <= room
    else:
        assert chosen is None
