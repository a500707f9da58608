"""Delayed scaling in a plain optimizer loop."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_fp8 import convert
from lightning_fp8.kernels.layout import SLOT_AMAX, SLOT_CURSOR
from tests.support.helpers import assert_equal, decibels, fp8_copy, output_and_grads


class Run:
    def __init__(self, device, model=None, **options):
        self.model = model or nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
        options = {"history_length": 3, "margin": 0, **options}
        self.history = convert(self.model, "delayed", min_width=0, **options).history
        self.optimizer = torch.optim.SGD(self.model.to(device).parameters(), lr=0.01)
        self.x = torch.linspace(-1, 1, 8 * 32, device=device).view(8, 32)

    def step(self, *sizes, forward=None):
        for size in sizes:
            (forward or self.model)((size * self.x).requires_grad_()).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.slots()[0, 0, SLOT_AMAX].item()

    def slots(self):
        return self.history.state_dict()["slots"]

    def tensors(self):
        return self.slots(), self.history.state_dict()["history"], self.model.state_dict()


def test_the_first_step_is_tensorwise(device):
    plain, (x, grad) = nn.Linear(32, 32, device=device), torch.randn(2, 9, 32, device=device)
    delayed, tensorwise = fp8_copy(plain, "delayed"), fp8_copy(plain)
    assert_equal(output_and_grads(delayed, x, grad), output_and_grads(tensorwise, x, grad))


def test_the_scale_comes_from_the_window_and_the_margin(device):
    run = Run(device, margin=1)
    assert [run.step(size) for size in (2, 8, 4, 1, 1, 1)] == [4, 16, 16, 16, 8, 2]
    layer = run.model[0]
    # Adding a larger row leaves the scale alone, as it would not under tensorwise.
    assert_equal(layer(torch.cat([run.x, 1.7 * run.x]))[:8], layer(run.x))


@pytest.mark.parametrize("jump", [1e-6, 1e6])
def test_a_sudden_change_of_magnitude_costs_no_accuracy(device, jump):
    plain, (x, grad) = nn.Linear(32, 32, device=device), torch.randn(2, 9, 32, device=device)
    delayed = fp8_copy(plain, "delayed")
    output_and_grads(delayed, x, grad)
    torch.optim.SGD(delayed.parameters(), lr=0).step()
    for layer in (plain, delayed):
        layer.weight.data *= jump
    later = jump * x, jump * grad
    assert_equal(output_and_grads(delayed, *later), output_and_grads(fp8_copy(plain), *later))


def test_one_move_per_step_whatever_the_reuse(device):
    run = Run(device)
    assert run.step(1, 4, 2) == 4
    run.step(1, forward=lambda x: run.model(run.model(x)))
    assert (run.slots()[..., SLOT_CURSOR] == 2).all()


@pytest.mark.parametrize("how", ["reentrant", "recomputed", "compiled", "offloaded"])
def test_other_ways_to_run_give_the_same_history(device, route, how):
    plain = Run(device)
    other = Run(device, copy.deepcopy(plain.model))

    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return other.model(x)

    backend = "aot_eager" if route == "interpreted" else "inductor"
    if how == "compiled":
        for layer in other.model[::2]:
            layer.compile(fullgraph=True, backend=backend)
    forward = {
        "reentrant": lambda x: checkpoint(other.model, x, use_reentrant=True),
        "recomputed": lambda x: checkpoint(other.model, x, use_reentrant=False),
        "offloaded": offloaded,
    }.get(how)
    for size in (1, 3, 2):
        plain.step(size)
        other.step(size, forward=forward)
    assert_equal(other.tensors()[:2], plain.tensors()[:2])


def test_evaluation_measures_its_own_scales_and_leaves_no_trace(device):
    run = Run(device)
    run.step(1)
    before, layer, large = run.slots(), run.model[0], 1000 * run.x
    with torch.no_grad():
        run.model(large)
    run.model.eval()
    assert decibels(layer(large), large @ layer.weight.T) > 25
    assert_equal(run.slots(), before)


def test_training_in_evaluation_mode_warns(device):
    run = Run(device)
    run.model.eval()
    with pytest.warns(UserWarning, match=r"Call model\.train\(\)"):
        assert run.step(1) == 0


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 0])
@pytest.mark.parametrize("first", [False, True])
def test_an_unusable_amax_is_left_out(device, bad, first):
    run = Run(device)
    run.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())
    before = 0 if first else run.step(2)
    assert run.step(bad) == before
    assert run.step(4) == 4
    assert run.slots().isfinite().all()


def test_another_models_optimizer_does_not_move_it(device):
    run, other = Run(device), Run(device)
    run.model(run.x).sum().backward()
    other.step(1)
    assert not run.slots()[..., SLOT_AMAX].any()
    assert run.step() == 1


def test_frozen_layers_follow_any_optimizer(device):
    run = Run(device, nn.Sequential(nn.Linear(32, 32).requires_grad_(False), nn.LayerNorm(32)))
    assert run.step(2) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_history(device, clone):
    run = Run(device)
    run.step(2)
    twin = copy.copy(run)
    twin.model = clone(run.model)
    twin.history = twin.model[0].fp8_history
    twin.optimizer = torch.optim.SGD(twin.model.parameters(), lr=0.01)
    assert (twin.step(1), twin.step(8), run.step(4)) == (2, 8, 4)


def test_a_resumed_loop_matches_an_unbroken_one(device, tmp_path):
    run, resumed = Run(device), Run(device)
    run.step(4)
    torch.save([run.model.state_dict(), run.history.state_dict()], tmp_path / "run.pt")
    weights, history = torch.load(tmp_path / "run.pt", weights_only=True)
    resumed.model.load_state_dict(weights)
    resumed.history.load_state_dict(history)
    for size in (1, 2, 1):
        assert resumed.step(size) == run.step(size)
    assert_equal(resumed.tensors(), run.tensors())


def test_converting_again_keeps_the_history(device):
    run = Run(device)
    run.step(4)
    assert Run(device, run.model).step(1) == 4


@pytest.mark.parametrize(("length", "expected"), [(2, [2, 1, 1]), (4, [8, 4, 2])])
def test_format_version_1_loads_into_another_length_and_model(length, expected):
    # Written by `Run("cpu")` after steps of sizes 1, 8, 4 and 2. It is never regenerated.
    state = torch.load(Path(__file__).with_name("amax_history_v1.pt"))
    run = Run("cpu", history_length=length, skip="2")
    run.history.load_state_dict(state)
    assert run.slots()[0, 0, SLOT_AMAX] == 8
    assert [run.step(1) for _ in expected] == expected
    with pytest.raises(ValueError, match="Upgrade lightning_fp8"):
        run.history.load_state_dict({**state, "version": 2})


def test_a_model_pickled_in_format_version_1_loads():
    # `Run("cpu").model` after a step of size 4, with its output for `Run.x`. Never regenerated.
    model, output = torch.load(Path(__file__).with_name("model_v1.pt"), weights_only=False)
    torch.testing.assert_close(model(Run("cpu").x), output)
    assert Run("cpu", model).step(1) == 4


def test_a_dropped_model_is_freed_at_once():
    model = fp8_copy(nn.Linear(16, 16), "delayed")
    gc.disable()
    try:
        weight, history = weakref.ref(model.weight), weakref.ref(model.fp8_history)
        del model
        assert (weight(), history()) == (None, None)
    finally:
        gc.enable()


def test_layers_on_several_devices_are_refused():
    with pytest.raises(ValueError, match="cpu, meta"):
        convert(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16, device="meta")), "delayed")
