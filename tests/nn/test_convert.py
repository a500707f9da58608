"""Conversion leaves the model the user's, and its report tells the truth."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_fp8 import convert
from lightning_fp8.nn import linear, products
from lightning_fp8.nn.blocks import find_blocks
from tests.support.helpers import (
    assert_equal,
    decibels,
    fp8_copy,
    output_and_grads,
    small_llama,
)

TOKENS = torch.arange(24).view(2, 12)


def causal_lm(family, **changes):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **changes))


@pytest.fixture
def ran_in_fp8(monkeypatch):
    """Gives the names of the layers whose weight was cast to fp8 during a call."""
    seen, stock = set(), products.cast_weight

    def spy(layer, *rest):
        seen.add(layer.weight.data_ptr())
        return stock(layer, *rest)

    def names(model, *inputs):
        seen.clear()
        model(*inputs)
        found = (name for name, param in model.named_parameters() if param.data_ptr() in seen)
        return [name.removesuffix(".weight") for name in found]

    monkeypatch.setattr(products, "cast_weight", spy)
    return names


def kinds(report):
    return {name: reason.partition(":")[0] for name, reason in report.skipped.items()}


def test_the_model_stays_the_users(recipe):
    model = small_llama(tie_word_embeddings=True)
    layer, calls = model.model.layers[0].mlp.up_proj.requires_grad_(False), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    params, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    modules = dict(model.named_modules())
    for _ in range(2):
        report = convert(model, recipe)
    assert (len(report.converted), report.skipped) == (14, {"lm_head": "output head"})
    assert dict(model.named_modules()) == modules
    assert all(param is params[name] for name, param in model.named_parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(layer, nn.Linear)
    assert not layer.weight.requires_grad
    assert_equal(model.state_dict(), state)
    model(TOKENS)
    assert calls == [1]


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)


MODELS = {
    "llama": (small_llama, TOKENS, 14),
    "gpt2": (lambda: causal_lm("gpt2"), TOKENS, 8),
    "encoder": (encoder, torch.ones(2, 5, 32), 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_listed_layers_run_in_fp8_in_training_and_evaluation(ran_in_fp8, name):
    build, x, count = MODELS[name]
    model = build()
    report = convert(model)
    assert len(report.converted) == count
    assert ran_in_fp8(model.train(), x) == report.converted
    with torch.no_grad():
        assert ran_in_fp8(model.eval(), x) == report.converted
    linears = {name for name, module in model.named_modules() if linear.stock_class(module)}
    assert linears == {*report.converted, *report.skipped}


def test_a_layer_that_its_parent_multiplies_by_is_not_listed():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.called(x.to(self.called.weight.dtype)) @ self.read.weight

    report = convert(Parent())
    assert (report.converted, kinds(report)) == (["called"], {"read": "used through its weight"})


class Multiplying(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(16, 16), nn.Linear(16, 16)
        self.stack = nn.ModuleList([nn.Linear(16, 16)])

    def forward(self, x):
        return self.read_stack(self.called(x) @ self.read.weight)

    def read_stack(self, x):
        return sum(nn.functional.linear(x, layer.weight) for layer in self.stack)


class Inheriting(Multiplying):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("lora", [False, True])
def test_weights_read_by_a_base_class_or_in_a_loop(ran_in_fp8, lora):
    model = Inheriting()
    if lora:
        config = LoraConfig(target_modules=["read"], modules_to_save=["called"])
        model = get_peft_model(model, config)
    converted = convert(model).converted
    assert len(converted) == 1
    assert ran_in_fp8(model, torch.ones(2, 16)) == converted


def test_conv1d(device, recipe):
    plain = causal_lm("gpt2").transformer.h[0].mlp.c_fc.to(device)
    layer = fp8_copy(plain, recipe)
    x, grad = torch.randn(2, 9, 64, device=device), torch.randn(2, 9, 256, device=device)
    *products, _ = map(decibels, output_and_grads(layer, x, grad), output_and_grads(plain, x, grad))
    assert all(27 < value < 31 for value in products)
    assert isinstance(layer, type(plain))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_before_or_after(ran_in_fp8, family):
    def with_lora(model):
        torch.manual_seed(1)
        options = {"init_lora_weights": False, "fan_in_fan_out": family == "gpt2"}
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", **options))

    base = MODELS[family][0]().eval()
    after, before = with_lora(fp8_copy(base)), with_lora(base)
    report = convert(before)
    assert set(kinds(report).values()) == {"LoRA adapter", "output head"}
    assert ran_in_fp8(after, TOKENS) == ran_in_fp8(before, TOKENS) == report.converted
    grads = []
    for model in (before, after):
        model(TOKENS, labels=TOKENS).loss.backward()
        grads.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert all("lora_" in name and grad.any() for name, grad in grads[0].items())
    assert_equal(*grads)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ZeroBias(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def test_special_layers_keep_their_behaviour():
    patched = nn.Linear(16, 16)
    patched.forward = torch.neg
    model = nn.Sequential(
        Doubling(16, 16),
        nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        patched,
        nn.Linear(16, 10),
        nn.LazyLinear(16),
        ZeroBias(16, 16),
    )
    x = torch.randn(3, 16)
    expected, report = model[:4](x), convert(model)
    assert report.converted == ["5"]
    assert isinstance(model[5], ZeroBias)
    assert list(kinds(report).values()) == [
        "custom forward",
        "parametrized weight",
        "custom forward",
        "unsupported shape",
        "lazy layer",
    ]
    assert_equal(model[:4](x), expected)


def test_routers_and_heads_are_left_out():
    def block():
        experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        return nn.ModuleDict({"gate": nn.Linear(16, 16), "experts": experts})

    glu = nn.ModuleDict({"gate": nn.Linear(16, 16)})
    model = nn.ModuleDict({"moe": block(), "glu": glu, "head": nn.Linear(16, 16)})
    report = convert(model)
    assert report.skipped == {"moe.gate": "MoE router", "head": "output head"}
    assert report.converted == ["moe.experts.0", "moe.experts.1", "glu.gate"]


def test_the_last_layer_of_a_deep_head_is_the_head():
    head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    report = convert(nn.ModuleDict({"classifier": head}))
    assert (report.converted, report.skipped) == (["classifier.0"], {"classifier.2": "output head"})


@pytest.mark.parametrize(
    ("skip", "count"), [("*.down_proj", 2), (["model.layers.0", "*.1.mlp"], 10), ("lm_head", 0)]
)
def test_skip_applies_also_to_a_converted_model(ran_in_fp8, skip, count):
    model = fp8_copy(small_llama())
    report = convert(model, skip=skip)
    assert len(report.converted) == 14 - count
    assert ran_in_fp8(model, TOKENS) == report.converted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "down_proj"}, r"Try '\*down_proj'.*model\.layers\.\d\.mlp\.down_proj"),
        ({"skip": [3]}, "takes module-name globs"),
        ({"recipe": "rowise"}, "'tensorwise', 'delayed', 'rowwise', 'blockwise'"),
        ({"grad_fromat": "e5m2"}, "Unknown option 'grad_fromat'.*'grad_format'"),
        ({"min_width": -1}, "0 or more"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = small_llama()
    before = repr(model)
    with pytest.raises((ValueError, TypeError), match=message):
        convert(model, **options)
    assert repr(model) == before


@pytest.mark.parametrize(
    ("model", "why"), [(nn.Linear(10, 10), "does not divide by 16"), (nn.ReLU(), "no nn.Linear")]
)
def test_converting_nothing_warns(model, why):
    with pytest.warns(UserWarning, match=f"(?s)No layer was converted.*{why}"):
        convert(model)


def test_the_summary_is_short():
    assert str(convert(small_llama(), skip="*.mlp")).splitlines() == [
        "fp8 (tensorwise; emulated: same numerics, no speed-up): 8 of 15 linear layers",
        "  high precision: model.layers.0.mlp.gate_proj (skip: matches '*.mlp') and 5 more",
        "  high precision: lm_head (output head)",
        "  fused: model.layers.0.self_attn and 1 more",
        "  not fused: model.layers.0 (unconverted: a layer in it has LoRA or stays in high "
        "precision) and 3 more",
    ]


@pytest.mark.parametrize(
    ("name", "stack"), [("llama", "model.layers"), ("gpt2", "transformer.h"), ("encoder", "layers")]
)
def test_blocks_are_found(name, stack):
    assert list(find_blocks(MODELS[name][0]())) == [f"{stack}.0", f"{stack}.1"]
