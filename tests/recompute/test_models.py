"""Models from other libraries, as their users call them."""

import copy

import pytest
import timm
import torch
import transformers
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from torch import nn

from benchmarks.held_memory import held_bytes
from lightning_fp8 import checkpoint_activations
from tests.support.helpers import assert_equal, small_llama
from tests.support.recomputing import (
    MODES,
    Block,
    Stack,
    assert_trains_alike,
    count_runs,
    every_mode,
    train_steps,
)

TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


def language_loss(model, **options):
    return model(input_ids=TOKENS, attention_mask=PADDING, labels=TOKENS, **options).loss


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("use_cache", [{}, {"use_cache": True}], ids=["default", "asked"])
@pytest.mark.parametrize("mode", [*MODES, "modules"])
def test_llama_trains_alike_and_still_generates(mode, use_cache, attention):
    options = MODES.get(mode, {"granularity": "selective", "modules": "self_attn"})
    model = small_llama(num_hidden_layers=3, attention_dropout=0.1, attn_implementation=attention)
    assert_trains_alike(model, lambda m: language_loss(m, **use_cache), options, "q_proj")
    prompt = {"inputs": TOKENS, "attention_mask": PADDING, "max_new_tokens": 3, "do_sample": False}
    expected = model.eval().generate(**prompt)
    checkpoint_activations(model, **options)
    assert_equal(model.generate(**prompt), expected)


def test_a_cache_is_held_only_if_it_is_asked_for():
    def in_two_halves(model):
        cache = model(TOKENS[:, :6], use_cache=True).past_key_values
        return model(TOKENS[:, 6:], past_key_values=cache, labels=TOKENS[:, 6:].clone()).loss

    model = small_llama()
    assert_trains_alike(model, in_two_halves, {"num_layers": 2}, "q_proj")
    checkpoint_activations(model)
    assert model(TOKENS).past_key_values is None
    assert model.eval()(TOKENS).past_key_values.get_seq_length() == 12


@pytest.mark.parametrize("theirs_was_on", [False, True])
def test_packed_sequences_are_masked_as_before(theirs_was_on):
    model, positions = small_llama(), (torch.arange(12) % 6).expand(2, 12)
    if theirs_was_on:
        model.gradient_checkpointing_enable()
    expected = model(TOKENS, position_ids=positions).logits
    checkpoint_activations(model)
    assert_equal(model(TOKENS, position_ids=positions).logits, expected)


SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
FAMILIES = {
    "GPT2LMHeadModel": (SIZES, "c_fc"),
    "BertForMaskedLM": (SIZES | {"intermediate_size": 64}, "query"),
    "Gemma3ForCausalLM": (
        SIZES
        | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        "q_proj",
    ),
    "MixtralForCausalLM": (SIZES | {"intermediate_size": 64, "num_key_value_heads": 1}, "q_proj"),
    "T5ForConditionalGeneration": (
        {"vocab_size": 96, "d_model": 32, "d_ff": 64, "num_layers": 3, "decoder_start_token_id": 0},
        "wi",
    ),
}


def family(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**FAMILIES[name][0]))


@every_mode
@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_train_alike(name, options):
    assert_trains_alike(family(name), language_loss, options, FAMILIES[name][1])


def test_each_stack_has_its_own_first_blocks():
    report = checkpoint_activations(family("T5ForConditionalGeneration"), method="block")
    assert list(report.modes) == ["encoder.block.0", "decoder.block.0"]


@every_mode
@pytest.mark.parametrize("method", ["lora", "prefix"])
def test_peft_with_frozen_embeddings_trains_alike(method, options):
    configs = {
        "lora": LoraConfig(target_modules=["q_proj"], lora_dropout=0.1, init_lora_weights=False),
        "prefix": PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }
    model = get_peft_model(small_llama(num_hidden_layers=3), configs[method])
    assert_trains_alike(model, language_loss, options, "up_proj")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["uniform", "block", "selective", "modules", "theirs last"])
def test_hugging_faces_own_checkpointing_does_not_double_the_work(mode, reentrant):
    model = small_llama(num_hidden_layers=3)
    expected = train_steps(copy.deepcopy(model), language_loss)
    modules = {"granularity": "selective", "modules": "self_attn"}
    steps = [
        lambda: model.gradient_checkpointing_enable({"use_reentrant": reentrant}),
        lambda: checkpoint_activations(model, **(MODES | {"modules": modules}).get(mode, {})),
    ]
    for step in steps[:: -1 if mode == "theirs last" else 1]:
        step()
    runs = count_runs(model, "q_proj")
    assert_equal(train_steps(model, language_loss), expected)
    assert list(runs.values()) == [4, 4, 4]


TIMM = {
    "vit_tiny_patch16_224": ({"img_size": 32, "depth": 3}, "blocks.0", 3),
    "swin_tiny_patch4_window7_224": (
        {"img_size": 32, "depths": (2, 2), "num_heads": (2, 2), "embed_dim": 16},
        "layers.0.blocks.0",
        4,
    ),
    "convnext_atto": ({"depths": (2, 2, 2, 2), "dims": (8, 8, 8, 8)}, "stages.0.blocks.0", 8),
    "resnet18": ({"channels": (8, 8, 8, 8)}, "layer1.0", 8),
}


@pytest.mark.parametrize("mode", ["chunks", "selective"])
@pytest.mark.parametrize("name", TIMM)
def test_timm_models_train_alike(name, mode):
    sizes, first, count = TIMM[name]
    model, images = timm.create_model(name, drop_path_rate=0.3, **sizes), torch.randn(2, 3, 32, 32)
    assert_trains_alike(model, lambda m: m(images).square().mean(), MODES[mode], ("fc1", "conv1"))
    found = list(checkpoint_activations(model).modes)
    assert (found[0], len(found)) == (first, count)


@every_mode
def test_torchs_transformer_trains_alike(options):
    model, x = nn.Transformer(32, 4, 3, 2, 64, batch_first=True), torch.randn(2, 12, 32)
    masks = {"src_key_padding_mask": PADDING == 0, "tgt_mask": torch.ones(12, 12).triu(1).bool()}
    assert_trains_alike(model, lambda m: m(x, x, **masks).sin().mean(), options, "linear1")


class Other(Block):
    pass


def with_attributes(**children):
    module = nn.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (nn.Sequential(nn.Linear(2, 2), Block(), Block()), ["1", "2"]),
        (
            nn.ModuleList(nn.ModuleList([Block(), Other()]) for _ in "ab"),
            ["0.0", "0.1", "1.0", "1.1"],
        ),
        (
            with_attributes(block1=Block(), block2=Block(), head1=Other(), head2=Other()),
            ["block1", "block2"],
        ),
        (with_attributes(layers=nn.ModuleList([Block()])), ["layers.0"]),
        (with_attributes(h=nn.ModuleList([Block(), Other(), Block()])), ["h.0", "h.1", "h.2"]),
        (
            with_attributes(action_expert=Stack(depth=1), experts=Stack()),
            ["action_expert.layers.0"],
        ),
    ],
)
def test_hand_written_stacks_are_found(model, names):
    assert list(checkpoint_activations(model).modes) == names


@pytest.mark.parametrize("mode", ["uniform", "selective"])
def test_holds_no_more_than_torchs_wrapper(mode):
    from benchmarks.recompute import CONTENDERS

    held = []
    for name in {
        "uniform": ["full", "full, torch"],
        "selective": ["selective", "selective, torch"],
    }[mode]:
        model = small_llama(use_cache=False)
        CONTENDERS[name](model)
        held.append(held_bytes(lambda model=model: language_loss(model)))
    assert held[0] <= held[1]
