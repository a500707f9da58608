"""`audit` finds the layers that matter, and leaves no trace."""

import copy
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

from lightning_fp8 import audit, checkpoint_activations, convert
from lightning_fp8.health.sensitivity import most_sensitive
from tests.support.families import small_model
from tests.support.helpers import assert_equal, fp8_copy


def language_loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def tokens(device="cpu"):
    return list(
        torch.randint(96, (2, 2, 16), generator=torch.Generator().manual_seed(0)).to(device)
    )


class Branches(nn.Module):
    """Ten equal layers, of which the loss depends mostly on one."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(32, 32) for _ in range(10))

    def forward(self, x):
        return sum(layer(x) * (30 if i == 6 else 1) for i, layer in enumerate(self.branches))


def squares(model, x):
    return model(x).square().mean()


def test_leaving_out_its_choice_removes_the_error(device):
    model, x = Branches().to(device), torch.randn(3, 48, 32, device=device)
    result = audit(model, x[:2], squares, min_width=0)
    assert result.skip == ["branches.6"]
    errors = [(fp8_copy(model, skip=s)(x[2]) - model(x[2])).norm() for s in ((), result.skip)]
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize("name", ["tensorwise", "rowwise", "blockwise"])
def test_scores_are_the_first_order_effects_on_each_token(name):
    model, x = Branches(), torch.randn(48, 32) * torch.logspace(-3, 3, 48)[:, None]
    grad, scores = 2 * model(x).detach() / x.numel(), {}
    for recipe in ("tensorwise", name):
        errors = [(a(x) - b(x)).detach() for a, b in zip(
            fp8_copy(model, recipe).branches, model.branches, strict=True)]  # fmt: skip
        errors[6] *= 30
        scores[recipe] = torch.stack([(grad * e).sum(1).square().sum() for e in errors])
    result = audit(model, [x], squares, recipe=name)
    shares = [result.layers[f"branches.{index}"].error for index in range(10)]
    assert shares == pytest.approx((scores[name] / scores[name].sum()).tolist(), rel=1e-3)
    ratio = float(scores["tensorwise"].sum() / scores[name].sum())
    assert result.recipes["tensorwise"].all_layers == pytest.approx(ratio, rel=1e-3)


def test_the_budget_is_spent_where_a_flop_removes_the_most():
    scores = {"large": 50, "good": 9, "fair": 4, "poor": 1, "exact": 0, "unused": 0}
    flops = {"large": 80, "good": 6, "fair": 5, "poor": 4, "exact": 5, "unused": 0}
    assert most_sensitive(scores, flops, 0.1) == ["good", "poor"]
    assert most_sensitive(scores, flops, 0.11) == ["good", "fair"]
    assert most_sensitive(scores, flops, 0) == []


def test_it_leaves_everything_as_it_was():
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 16))
    squares(model[:2], x := torch.randn(8, 16)).backward()
    buffers = list(model.buffers())

    def everything():
        grads = [param.grad for param in model.parameters()]
        states = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        return copy.deepcopy([model.state_dict(), grads, states, [m.training for m in model]])

    def untidy_loss(model, batch):
        loss = squares(model, batch) * (1 + random.random() + np.random.rand())
        model.eval()
        return loss

    before = everything()
    with torch.inference_mode():
        audit(model, torch.utils.data.DataLoader(x, 4, shuffle=True), untidy_loss)
    assert_equal(everything(), before)
    assert all(a is b for a, b in zip(buffers, model.buffers(), strict=True))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("state", ["frozen", "converted", "full", "selective", "own", "compiled"])
@pytest.mark.filterwarnings("error:.*not fused")
def test_the_state_of_the_model_does_not_change_the_result(family, state):
    model = small_model(family).train()
    expected = audit(model, tokens(), language_loss, 0.3)
    assert expected.skip
    if state == "frozen":
        model.requires_grad_(False)
    elif state == "own":
        model.gradient_checkpointing_enable()
    elif state in ("full", "selective"):
        checkpoint_activations(model, state)
    else:
        report = convert(model, "delayed", compile=state == "compiled")
        history = report.history.state_dict()
    assert audit(model, tokens(), language_loss, 0.3) == expected
    if state == "converted":
        assert_equal(report.history.state_dict()["slots"], history["slots"])
        assert convert(model, "delayed") == report


def test_a_layer_counts_for_the_tokens_that_it_gets():
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in ("twice", "few", "unused")})

    def loss(model, x):
        return model.twice(model.twice(x).relu_()).sum() + model.few(input=x[:5]).sum()

    with torch.autocast("cpu", torch.bfloat16):
        layers = audit(model, [torch.randn(10, 16)], loss).layers
    assert {n: s.flops for n, s in layers.items()} == {"twice": 0.8, "few": 0.2, "unused": 0}


def test_it_prints_and_draws():
    model = Branches()
    model.branches.add_module("<a&b>", nn.Linear(32, 32))
    result = audit(model, [torch.randn(8, 32)], squares, 0.15, skip="*.0")
    assert result.skip == ["*.0", "branches.6"]
    lines = str(result).splitlines()
    assert lines[0].startswith("Leaving out 1 of 10 layers, with 10.0% of the FLOPs")
    assert lines[3].split()[::2] == ["branches.6", "10.0%", "out"]
    assert [line.split()[0] for line in lines[-4:]] == list(result.recipes)
    words = set(ElementTree.fromstring(result._repr_svg_()).itertext())
    assert {"branches.<a&b>", "tensorwise", "delayed", "rowwise", "blockwise"} < words


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": 10}, "from 0 to under 1"),
        ({"batches": []}, "at least one batch"),
        ({"batches": {"x": 1}}, r"Pass \[batch\]"),
        ({"batches": [torch.full((2, 32), torch.nan)]}, "inf or NaN without fp8"),
        ({"loss_fn": lambda model, x: model(x)}, r"not shape \(2, 32\)"),
        ({"loss_fn": lambda model, x: squares(model, x).item()}, "not float"),
        ({"loss_fn": lambda model, x: squares(model, x).detach()}, "No gradient reached"),
        ({"model": nn.Linear(32, 3)}, "unsupported shape"),
        ({"keep_sensitive": 0.1}, "Unknown option"),
        ({"high_precision": "output"}, "Leave one of the two out"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"model": Branches(), "batches": [torch.randn(2, 32)], "loss_fn": squares}
    with pytest.raises((ValueError, TypeError), match=message):
        audit(**arguments | changes)


def test_layers_that_ran_without_gradients_are_not_passed_off_as_harmless():
    def loss(model, x):
        with torch.no_grad():
            x = model.branches[0](x)
        return model.branches[1](x).sum()

    with pytest.warns(UserWarning, match="1 layers, such as branches.0, ran without gradients"):
        result = audit(Branches(), [torch.randn(4, 32)], loss)
    assert "branches.0" not in result.layers
