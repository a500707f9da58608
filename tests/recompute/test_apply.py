"""The model stays the user's, bad settings are refused, and it composes with the compiler."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import flex_attention

from lightning_fp8 import ActivationCheckpointing, checkpoint_activations
from lightning_fp8.recompute import forward
from tests.support.counting import saved_for_backward
from tests.support.helpers import assert_equal, fp8_copy, small_llama
from tests.support.recomputing import MODES, Block, Stack, count_runs, train_steps

X = torch.randn(4, 16, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))


def llama_loss(model):
    return model(TOKENS, labels=TOKENS).loss


def runs_in_a_step(model, loss_of, watched):
    runs = count_runs(model, watched)
    loss_of(model).backward()
    return list(runs.values())


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
def test_names_types_copies_and_pickles(options):
    def outline(model):
        return (
            repr(model),
            [(n, type(m)) for n, m in model.named_modules()],
            list(model.state_dict()),
        )

    model = small_llama()
    before, params = outline(model), list(map(id, model.parameters()))
    signature, expected = (
        inspect.signature(model.model.layers[0].forward),
        train_steps(model, llama_loss),
    )
    model.zero_grad()
    for _ in range(2):
        checkpoint_activations(model, **options)
    assert list(map(id, model.parameters())) == params
    assert inspect.signature(model.model.layers[0].forward) == signature
    assert len(model._forward_pre_hooks) == 1
    loss = llama_loss(model)  # in the middle of a step
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert outline(twin) == before
        assert_equal(train_steps(twin, llama_loss), expected)
        assert runs_in_a_step(twin, llama_loss, "q_proj")[0] == 2
    assert all(param.grad is None for param in model.parameters())
    loss.backward()


def test_a_model_pickled_in_format_version_1_loads(monkeypatch):
    model = torch.load(Path(__file__).with_name("model_v1.pt"), weights_only=False)
    twin = copy.deepcopy(model)
    assert runs_in_a_step(twin, lambda m: m(torch.randn(3, 2)).sum(), "linear1") == [2, 2]
    monkeypatch.setattr(forward, "PICKLE_VERSION", 2)
    pickled = pickle.dumps(model)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="format version 2"):
        pickle.loads(pickled)


def test_new_settings_replace_the_old_and_an_instances_own_forward_is_kept():
    model, own_calls = Stack(depth=3), []
    model.layers[0].forward = lambda x: own_calls.append(1) or Block.forward(model.layers[0], x)
    checkpoint_activations(model, memory_budget=0.5)
    checkpoint_activations(model, method="block")
    with pytest.raises(ValueError, match="matches no module"):
        checkpoint_activations(model, blocks="absent")
    assert runs_in_a_step(model, lambda m: m(X), "up") == [2, 1, 1]
    assert len(own_calls) == 2
    assert not model._forward_hooks


def test_evaluation_records_nothing(monkeypatch):
    model = Stack().eval()
    expected = model(X)
    checkpoint_activations(model)
    monkeypatch.setattr(forward, "Call", None)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_equal(model(X), expected)


@pytest.mark.parametrize("blocks", [Block, "layers", "layers.*", ["*.0", "1"]])
def test_blocks_are_named_by_class_or_glob(blocks):
    assert list(checkpoint_activations(Stack(depth=2), blocks=blocks).modes) == [
        "layers.0",
        "layers.1",
    ]


def test_modules_are_sought_inside_the_named_blocks():
    report = checkpoint_activations(Stack(), "selective", modules=nn.LayerNorm, blocks="layers.3")
    assert report.modes == {"layers.3.norm": "full"}
    assert str(report) == "Activation checkpointing of 1 modules: 1 recomputed in full."


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"granularity": None, "method": "block"}, "Unknown granularity None. Choose from"),
        ({"method": "all"}, "Unknown method 'all'. Choose from"),
        *(({"num_layers": bad}, "num_layers must be") for bad in (0, 1.5, True, "2")),
        ({"granularity": "selective", "method": "block"}, "method would do nothing"),
        ({"granularity": "selective", "num_layers": 2}, "num_layers would do nothing"),
        ({"modules": "norm"}, 'Add granularity="selective"'),
        ({"memory_budget": 0.5, "num_layers": 2}, "num_layers would do nothing"),
        ({"memory_budget": 0.5, "granularity": "selective"}, "granularity would do nothing"),
        *(
            ({"memory_budget": bad}, "memory_budget takes")
            for bad in (0, True, "lots", float("nan"))
        ),
        *(({"blocks": bad}, "blocks takes module classes") for bad in ([], 3, int, Block())),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ActivationCheckpointing(**options)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Block(), {}, "no repeated blocks.*blocks="),
        (Stack(), {"blocks": [Block, "layer.*"]}, r"'layer\.\*' matches no module.*layers\.0"),
        (Stack(), {"granularity": "selective", "modules": nn.GRU}, "GRU.* matches no module"),
        (Stack(), {"granularity": "selective", "modules": "up"}, "would free nothing"),
        (Stack(), {"method": "block", "num_layers": 6}, "has only 5 blocks"),
        (Stack(depth=1), {"num_layers": 2}, "has only 1 blocks"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        checkpoint_activations(model, **options)


@pytest.mark.parametrize("fp8", [False, True, "fused"])
@pytest.mark.parametrize("mode", ["uniform", "selective"])
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_compiles_to_one_graph_that_saves_less(part, mode, fp8):
    def compiled(model):
        counter = CompileCounterWithBackend("aot_eager")
        for module in [model] if part == "model" else model.model.layers:
            module.compile(backend=counter, fullgraph=True)
        return counter

    model = small_llama(num_hidden_layers=3, use_cache=False)
    model = fp8_copy(model, fuse=fp8 == "fused") if fp8 else model
    twin = copy.deepcopy(model)
    expected = train_steps(model, llama_loss)
    plain = saved_for_backward(model, lambda: llama_loss(model))
    checkpoint_activations(twin, **MODES[mode])
    counter = compiled(twin)
    torch.testing.assert_close(train_steps(twin, llama_loss), expected)
    assert counter.frame_count == 1
    saved = saved_for_backward(twin, lambda: llama_loss(twin))
    low, high = {"uniform": (0, 0.3), "selective": (0.3, 0.8)}[mode]
    if fp8 == "fused":  # which saves little but the products' results to begin with
        high = {"uniform": 0.3, "selective": 1}[mode]
    assert low * plain < saved < high * plain


class Normed(Block):
    def __init__(self, breaks=False):
        super().__init__()
        self.norm, self.drop, self.breaks = nn.BatchNorm1d(16), nn.Identity(), breaks

    def forward(self, x):
        x = super().forward(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return x.sin()


@pytest.mark.filterwarnings("ignore:Under torch.compile each block")
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("mode", ["chunks", "selective", "budget"])
def test_compiled_buffers_update_once_even_with_a_graph_break(mode, breaks):
    model = Stack(lambda: Normed(breaks), 2)
    twin = copy.deepcopy(model)
    checkpoint_activations(twin, **MODES[mode])
    twin.compile(backend="aot_eager")
    results = [train_steps(each, lambda m: m(X), steps=3) for each in (twin, model)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", ["selective", "budget"])
def test_compiled_parts_and_higher_order_operators_run_inside_a_block(mode):
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    class Attending(Block):
        def forward(self, x):
            with torch.no_grad():  # it has no backward on a CPU
                mixed = flex_attention(*[x.detach()[:, None]] * 3)[:, 0]
            return super().forward(x + mixed)

    model = Stack(Attending, 2)
    expected = train_steps(copy.deepcopy(model), lambda m: m(X))
    checkpoint_activations(model, **MODES[mode])
    model.layers[0].norm.forward = torch.compile(model.layers[0].norm.forward, backend=backend)
    torch.testing.assert_close(train_steps(model, lambda m: m(X)), expected)
    assert len(runs) == 4


def test_compiled_chunks_say_what_they_keep():
    model = Stack(depth=2)
    checkpoint_activations(model, num_layers=2)
    with pytest.warns(UserWarning, match="each block keeps its own input"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(X).backward()


def test_chunks_of_blocks_with_compiled_parts_keep_one_input():
    model = small_llama()
    expected = train_steps(copy.deepcopy(model), llama_loss)
    checkpoint_activations(model, num_layers=2)
    eager = saved_for_backward(model, lambda: llama_loss(model))
    for layer in model.model.layers:
        layer.mlp.compile(backend="aot_eager")
    torch.testing.assert_close(train_steps(model, llama_loss), expected)
    assert saved_for_backward(model, lambda: llama_loss(model)) == eager
