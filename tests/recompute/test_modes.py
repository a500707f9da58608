"""Each mode recomputes what it says, keeps what it says, and changes no bit."""

import copy
import gc
import weakref
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.held_memory import held_bytes
from lightning_fp8 import checkpoint_activations
from lightning_fp8.kernels import ops
from lightning_fp8.recompute import selective
from tests.support.helpers import assert_equal, fp8_copy
from tests.support.recomputing import (
    MODES,
    Block,
    Stack,
    assert_trains_alike,
    count_runs,
    every_mode,
    train_steps,
)

X = torch.randn(4, 16, 32, generator=torch.Generator().manual_seed(0))
fixed_modes = pytest.mark.parametrize("options", [MODES[m] for m in MODES if m != "budget"])


def loss_of(model):
    return model(X.clone())


@pytest.mark.routes("emulated", "cuda")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({}, [2] * 5),
        ({"num_layers": 2}, [2] * 5),
        ({"num_layers": 9}, [2] * 5),
        ({"method": "block", "num_layers": 2}, [2, 2, 1, 1, 1]),
        ({"granularity": "selective"}, [2] * 5),
        ({"granularity": "selective", "modules": "norm"}, [1] * 5),
        ({"blocks": ["layers.1", "layers.[34]"], "num_layers": 3}, [1, 2, 1, 2, 2]),
    ],
)
def test_recomputes_the_chosen_blocks_once(device, options, runs, autocast):
    def loss_of(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(X.to(device))

    model = Stack().to(device)
    twin = copy.deepcopy(model)
    checkpoint_activations(twin, **options)
    assert_equal(train_steps(twin, loss_of), train_steps(model, loss_of))
    counted = count_runs(twin, "up")
    loss_of(twin).backward()
    assert list(counted.values()) == runs


@pytest.mark.parametrize(
    ("options", "inputs_held"),
    [
        ({}, 5),
        ({"num_layers": 2}, 3),
        ({"num_layers": 5}, 1),
        ({"granularity": "selective"}, 5 * (1 + 4 + 1)),  # the input and both products
    ],
)
def test_holds_exactly_what_the_mode_keeps(options, inputs_held):
    model = Stack()
    checkpoint_activations(model, **options)
    for _ in range(2):
        assert held_bytes(lambda: loss_of(model)) == (inputs_held + 1) * X.nbytes


class CountOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def test_selective_repeats_no_product_and_no_attention():
    def counts(model):
        with CountOperators() as mode:
            model(X).sum().backward()
        return mode.counts

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), 2)
    plain = counts(model)
    checkpoint_activations(model, "selective")
    ours = counts(model)
    for name in ("addmm", "mm", "_scaled_dot_product_flash_attention_for_cpu"):
        assert ours[name] == plain[name] > 0
    assert ours["native_layer_norm"] == 2 * plain["native_layer_norm"]


@pytest.mark.parametrize("mode", ["chunks", "selective", "budget"])
def test_every_fp8_recipe_gives_the_same_bits(device, recipe, mode, monkeypatch):
    def loss_of(model):
        with torch.autocast(device, torch.bfloat16):
            return model(X[:1].to(device))

    model, results = Stack(depth=2).to(device), []
    for options in (None, MODES[mode]):
        twin = fp8_copy(model, recipe)
        if options is not None:
            report = checkpoint_activations(twin, **options)
        first = train_steps(twin, loss_of, steps=1)
        torch.optim.SGD(twin.parameters(), 0.1).step()  # delayed scales move here
        results.append((first, train_steps(twin, loss_of, steps=1)))
    assert_equal(*results)

    route, products = ops.route(X.to(device), False), []
    matmul = route.matmul
    monkeypatch.setattr(route, "matmul", lambda *args: products.append(1) or matmul(*args))
    loss_of(twin).backward()
    assert len(products) == 12 + 2 * list(report.modes.values()).count("full")


@dataclass(frozen=True)
class State:
    hidden: torch.Tensor
    penalty: torch.Tensor
    label: str = "state"


class Talkative(Block):
    def forward(self, state, *, mask, extras):
        hidden = super().forward(state.hidden) * mask + extras["shift"][0]
        return State(hidden, state.penalty + hidden.abs().mean()), None, hidden.sum(-1)


class Chatty(Stack):
    """Each block gets its own mask, and the model changes what some of them return."""

    def forward(self, x):
        state, total, extras = State(x, x.new_zeros(())), 0, {}
        for index, layer in enumerate(self.layers):
            extras["shift"] = [x * index]
            state, _, side = layer(state, mask=torch.arange(32) % (index + 2) > 0, extras=extras)
            total = total + side.mean()
            if index == 2:
                state = State(state.hidden.tanh(), state.penalty)
        return total + state.penalty + state.hidden.square().mean()


@every_mode
def test_keywords_tuples_dataclasses_and_masks(options):
    assert_trains_alike(Chatty(Talkative), loss_of, options, "up")


def test_a_chunk_sees_what_the_model_does_in_place_between_blocks():
    class Doubling(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = layer(x).mul_(2)
            return x.mean()

    assert_trains_alike(Doubling(), loss_of, {"num_layers": 3}, "up")


class Stateful(Block):
    """Its buffers change in every way: in a kernel, in place, through `.data`, by assignment."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(16)
        self.down = nn.utils.parametrizations.spectral_norm(self.down)
        self.register_buffer("large", torch.ones(40_000))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.large.data.mul_(0.9)
        self.calls = self.calls + 1
        return super().forward(x) * self.large[:32].clone() * self.calls


@fixed_modes
def test_buffers_update_once_and_are_replayed_from_their_old_values(options):
    assert_trains_alike(Stack(Stateful, 3), loss_of, options, "up")


class WithTables(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(40_000), persistent=False)
        self.register_buffer("queue", torch.rand(40_000))

    def forward(self, x):
        return super().forward(x * self.table[:32].clone() + self.queue[:32])


@fixed_modes
def test_large_buffers_may_change_before_backward(options):
    def loss_then_change(model):
        loss = loss_of(model)
        for layer in model.layers:
            layer.table = layer.table * 2
            layer.queue.data += 1
        return loss

    assert_trains_alike(Stack(WithTables, 3), loss_then_change, options, "up")


def test_a_large_constant_is_not_copied_and_must_stay_constant():
    model = Stack(WithTables, 2)
    checkpoint_activations(model)
    assert held_bytes(lambda: loss_of(model)) == 3 * X.nbytes + 2 * 4 * 40_000
    loss = loss_of(model)
    model.layers[0].table.zero_()
    with pytest.raises(RuntimeError, match=r"WithTables\.table in layers\.0 changed.*persistent"):
        loss.backward()


class InPlace(Block):
    def forward(self, x):
        hidden = self.up(x.transpose(0, 1)).mul_(2).sin()
        unseen = self.down(hidden)
        unseen.detach().numpy()[...] *= 2  # as a hand-written kernel would
        return self.norm(unseen.transpose(0, 1))


@pytest.mark.parametrize("first_value", [0, float("nan"), 0.1])
def test_selective_recomputes_results_that_were_overwritten(first_value):
    def loss_of_odd_start(model):
        is_first, model.started = not hasattr(model, "started"), True
        for param in model.layers[1].down.parameters():
            param.data.copy_(first_value if is_first else torch.randn_like(param))
        return loss_of(model)

    assert_trains_alike(Stack(InPlace, 2), loss_of_odd_start, MODES["selective"], "up")


def test_selective_moves_the_generator_past_a_kept_random_operator(monkeypatch):
    class Noisy(Block):
        def forward(self, x):
            return super().forward(x * torch.rand_like(x))

    # On a GPU, attention with dropout is such an operator.
    monkeypatch.setitem(selective.DEAR_OPERATORS, torch.ops.aten.rand_like.default, None)
    assert_trains_alike(Stack(Noisy, 2), loss_of, MODES["selective"], "up")


def twice_through(model):
    return loss_of(model) + model(X * 2)


def with_gradient_penalty(model):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x), x, create_graph=True)[0].square().sum()


def after_an_earlier_backward(model):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    return loss


def in_another_mode_by_backward(model):
    loss = loss_of(model.train())
    model.eval()
    return loss


def with_other_parameters(model):
    doubled = {name: param * 2 for name, param in model.named_parameters()}
    return torch.func.functional_call(model, doubled, X)


def offloaded(model):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return loss_of(model)


@pytest.mark.parametrize("mode", ["chunks", "selective"])
@pytest.mark.parametrize(
    "use",
    [
        twice_through,
        with_gradient_penalty,
        after_an_earlier_backward,
        in_another_mode_by_backward,
        with_other_parameters,
        offloaded,
    ],
)
def test_unusual_steps_give_the_same_bits(use, mode):
    model = Stack(depth=3)
    twin = copy.deepcopy(model)
    checkpoint_activations(twin, **MODES[mode])
    assert_equal(train_steps(twin, use), train_steps(model, use))


@every_mode
def test_nothing_outlives_a_step_or_the_model(options):
    model, inputs = Chatty(Talkative), []
    checkpoint_activations(model, **options)
    for layer in model.layers:
        layer.register_forward_hook(
            lambda _, __, out: inputs.append(weakref.ref(out[0].hidden.untyped_storage()))
        )
    gc.disable()
    try:
        loss_of(model).backward()
        loss_of(model)  # and no backward
        assert not any(ref() for ref in inputs)
        block = weakref.ref(layer)
        del model, layer
        assert block() is None
    finally:
        gc.enable()


def test_what_cannot_be_recomputed_is_an_error():
    model = Stack(depth=2)
    checkpoint_activations(model)
    loss = loss_of(model)
    with torch.no_grad():
        model.layers[1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"Linear.weight in layers\.1 changed between"):
        loss.backward()

    loss = loss_of(model)
    model.layers[1].norm = nn.Identity()
    with pytest.raises(RuntimeError, match=r"layers\.1 took another path"):
        loss.backward()

    model.layers[1].norm = nn.ReLU(inplace=True)
    with pytest.raises(RuntimeError, match=r"layers\.1 changes an input in place"):
        loss_of(model)
