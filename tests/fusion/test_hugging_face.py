"""Fused Hugging Face models compute what unfused ones do, and fall back when they must."""

import copy
import functools
import io
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from lightning_fp8 import convert
from lightning_fp8.fusion import function
from lightning_fp8.kernels import devices
from tests.support.families import FAMILIES, blocks_of, loss_and_grads, small_model
from tests.support.helpers import assert_equal, decibels, fp8_copy


@pytest.fixture
def tokens():
    return torch.randint(1, 96, (3, 11))


@pytest.fixture
def fused_calls(monkeypatch):
    """For each fused call: its number of layers, and whether it has a norm."""
    calls, forward = [], function._forward

    def noting(settings, *args, **kwargs):
        calls.append((len(settings.extras), settings.eps is not None))
        return forward(settings, *args, **kwargs)

    monkeypatch.setattr(function, "_forward", noting)
    return calls


def assert_close(got, expected, floor):
    for name in expected:
        if not name.endswith("k_proj.bias"):  # which attention all but ignores
            assert decibels(got[name], expected[name]) > floor, name


@pytest.mark.parametrize("family", FAMILIES)
def test_in_fp32_fusing_changes_next_to_nothing(device, family, tokens, fused_calls):
    model, tokens = small_model(family).to(device), tokens.to(device)
    plain, fused = fp8_copy(model, fuse=False), copy.deepcopy(model)
    report = convert(fused, min_width=0)
    expected = loss_and_grads(plain, tokens)
    assert not fused_calls
    assert_close(loss_and_grads(fused, tokens), expected, 30)
    assert fused_calls == ([(1, True), (2, True)] if family == "gpt2" else [(3, True)] * 2) * 2
    assert [fused.get_submodule(name) for name in report.fused] == blocks_of(fused)
    assert (report.unfused, list(fused.state_dict())) == ({}, list(model.state_dict()))
    for ours, stock in zip(fused.modules(), model.modules(), strict=True):
        assert isinstance(ours, type(stock))


def test_every_recipe(device, recipe, tokens):
    model = small_model("llama", num_hidden_layers=1, mlp_bias=True, attention_bias=True).to(device)
    tokens = tokens.to(device)
    copies = fp8_copy(model, recipe), fp8_copy(model, recipe, fuse=False)
    for _ in range(2):  # the second step of "delayed" has a history
        assert_close(*(loss_and_grads(each, tokens) for each in copies), 30)
        for each in copies:
            torch.optim.SGD(each.parameters(), lr=0).step()


@pytest.mark.routes("emulated", "cuda")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_error_against_fp32_is_no_larger(device, family, dtype):
    model, errors = small_model(family).to(device, dtype).float(), {True: [], False: []}
    copies = {fuse: fp8_copy(model, fuse=fuse).to(dtype) for fuse in errors}
    for tokens in torch.randint(1, 96, (8, 4, 32), device=device):
        true = loss_and_grads(model, tokens)
        for fuse, each in copies.items():
            found = loss_and_grads(each, tokens, autocast=dtype == torch.float32)
            errors[fuse] += [decibels(found[name], true[name]) for name in true]
    # Rounding differently moves the mean of these by up to 0.1 dB either way.
    assert torch.tensor(errors[True]).mean() > torch.tensor(errors[False]).mean() - 0.1


@pytest.mark.parametrize("trained", ["norm", "down_proj", "gate_proj", "v_proj", "embed", "bias"])
def test_frozen_parts(device, trained, tokens):
    model, tokens = small_model("qwen2", num_hidden_layers=1).to(device), tokens.to(device)
    fused = fp8_copy(model)
    everything = loss_and_grads(fused, tokens)
    for name, param in fused.named_parameters():
        param.requires_grad_(trained in name)
    found = loss_and_grads(fused, tokens)
    assert_equal(found, {name: everything[name] for name in found})


def test_masks_caches_and_own_checkpointing(tokens):
    model = fp8_copy(small_model("llama"))
    plain, mask = fp8_copy(model, fuse=False), torch.ones_like(tokens).triu()
    options = {"attention_mask": mask, "position_ids": mask.cumsum(1)}
    expected = loss_and_grads(model, tokens, **options)
    assert_close(expected, loss_and_grads(plain, tokens, **options), 30)
    model.gradient_checkpointing_enable()
    assert_equal(loss_and_grads(model, tokens, **options), expected)
    assert_equal(*(each.eval().generate(tokens, max_new_tokens=4) for each in (model, plain)))


def test_hooks_see_what_they_did(tokens, fused_calls):
    model, seen = fp8_copy(small_model("llama", num_hidden_layers=1)), []
    block = model.model.layers[0]
    for part, calls in [
        (block, [(3, True)] * 2),
        (block.self_attn.o_proj, [(3, True)] * 2),
        (block.input_layernorm, [(3, False)] * 2),
        (block.mlp, [(3, False)] * 2),
        (block.mlp.act_fn, [(3, False)]),
        (block.self_attn.k_proj, [(3, False)]),
    ]:
        fused_calls.clear()
        with part.register_forward_hook(lambda _, inputs, out: seen.append((*inputs, out))):
            model(tokens)
        assert fused_calls == calls
        assert all(map(torch.is_tensor, seen.pop()))
    assert torch.is_tensor(block.input_layernorm(torch.ones(2, 64)))


def test_asking_for_inner_outputs_leaves_a_model_fused(tokens, fused_calls):
    model = small_model("llama", attn_implementation="eager")
    asked = {"output_hidden_states": True, "output_attentions": True}
    got, expected = (fp8_copy(model, fuse=fuse)(tokens, **asked) for fuse in (True, False))
    for name in ("hidden_states", "attentions"):
        assert decibels(torch.stack(got[name]), torch.stack(expected[name])) > 30
    assert fused_calls == [(3, True)] * 4


def test_a_later_change_is_announced_and_turning_fusion_off_undoes_it(tokens):
    model = fp8_copy(small_model("llama"))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="LlamaDecoderLayer has changed.*hooks"):
        model(tokens)
    convert(model, fuse=False, min_width=0)
    assert type(model.model.layers[0]).__module__.startswith("transformers")


@pytest.mark.parametrize(
    ("part", "method"),
    [("", "forward"), ("self_attn", "forward"), ("mlp", "forward"), ("input_layernorm", "_norm")],
)
def test_a_class_that_was_wrapped_is_left_alone(monkeypatch, tokens, part, method):
    model = small_model("gemma")
    cls = type(model.model.layers[0].get_submodule(part))
    stock = getattr(cls, method)

    def doubling(self, hidden_states, *args, **kwargs):
        return stock(self, 2 * hidden_states, *args, **kwargs)

    monkeypatch.setattr(cls, method, functools.wraps(stock)(doubling))
    assert decibels(*(fp8_copy(model, fuse=fuse)(tokens).logits for fuse in (True, False))) > 30
    assert "model.layers.0" in convert(model, min_width=0).unfused


@pytest.mark.parametrize("lora_first", [False, True])
def test_lora_keeps_plain_layers_where_it_is(tokens, fused_calls, lora_first):
    model, config = small_model("llama"), LoraConfig(init_lora_weights=False)
    model = get_peft_model(model, config) if lora_first else get_peft_model(fp8_copy(model), config)
    if lora_first:
        report = convert(model, min_width=0)
        assert [name.rpartition(".")[2] for name in report.fused] == ["mlp"] * 2
        assert "not fused: base_model.model.model.layers.0 (unconverted" in str(report)
    found = loss_and_grads(model, tokens)
    assert fused_calls == [(3, False)] * 2
    convert(model, fuse=False, min_width=0)
    assert_close(found, loss_and_grads(model, tokens), 30)
    assert len(fused_calls) == 2


def test_what_is_not_as_expected_is_reported(monkeypatch):
    def reasons(model, **options):
        return {reason.partition(":")[0] for reason in convert(model, **options).unfused.values()}

    assert reasons(small_model("llama", hidden_act="relu")) == {"unknown activation"}
    assert reasons(small_model("llama"), skip="*.up_proj") == {"unconverted"}
    assert reasons(small_model("llama"), high_precision="output") == {"recipe"}
    assert "cross-attention" in reasons(small_model("gpt2", add_cross_attention=True))
    model = small_model("llama")
    model.model.layers[0].input_layernorm = nn.RMSNorm(64)
    assert reasons(model) == {"other parts"}
    model = small_model("llama")
    del model.model.layers[0].self_attn.q_proj
    assert reasons(model) == {"unconverted"}
    model = small_model("llama")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    assert reasons(model) == {"other code", "other parts"}


@pytest.mark.parametrize("patched", ["apply_rotary_pos_emb", "rotate_half", "mlp", "norm"])
def test_code_that_is_patched_later_still_runs(monkeypatch, tokens, patched):
    model = small_model("llama", initializer_range=0.2)
    fused, plain, block = fp8_copy(model), fp8_copy(model, fuse=False), model.model.layers[0]
    module = sys.modules[type(model).__module__]
    monkeypatch.setattr(
        *{
            "apply_rotary_pos_emb": (module, patched, lambda q, k, *_: (q, k)),
            "rotate_half": (module, patched, lambda x: x.flip(-1)),
            "mlp": (type(block.mlp), "forward", lambda self, x: x),
            "norm": (type(block.input_layernorm), "forward", lambda self, x: x * self.weight),
        }[patched]
    )
    assert decibels(fused(tokens).logits, plain(tokens).logits) > 30


def test_layers_that_share_an_input_count_as_one_for_the_size_rule(monkeypatch):
    monkeypatch.setattr(devices, "runs_kernels", lambda device: True)
    with torch.device("meta"):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
        block = blocks_of(small_model("llama", **sizes, num_key_value_heads=8))[0]
    assert list(convert(block, fuse=False).skipped) == ["self_attn.k_proj", "self_attn.v_proj"]
    assert convert(block).fused == [""]


def test_copies_and_pickles_stay_fused(tokens, fused_calls):
    model, file = fp8_copy(small_model("gpt2")), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [model, copy.deepcopy(model), torch.load(file, weights_only=False)]
    first, *others = (each(tokens).logits for each in copies)
    assert_equal(others, [first] * 2)
    assert len(fused_calls) == 3 * 4


def test_a_pickle_of_version_1_opens(fused_calls):
    mlp, x, expected = torch.load(Path(__file__).with_name("mlp_v1.pt"), weights_only=False)
    torch.testing.assert_close(mlp(x), expected)
    assert fused_calls == [(2, False)]
