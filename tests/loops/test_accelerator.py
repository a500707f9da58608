"""`Fp8Accelerator` and its settings."""

import copy
import gc
import json
import pickle

import pytest
import torch
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule

from lightning_fp8.accelerate.settings import VARIABLE
from lightning_fp8.nn.recipe import resolve_recipe
from tests.support.helpers import small_llama
from tests.support.loops import accelerator_on, set_up, train
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, Wire, points
from tests.support.training import LanguageModel, batches

TEXT = "recipe: rowwise  # größer\nskip: ['*.mlp']\nmargin: 0\n"
FILES = {
    "plain.yaml": TEXT.encode(),
    "section.yaml": f"lightning_fp8:\n  {TEXT.replace(chr(10), chr(10) + '  ')}".encode(),
    "notepad.yaml": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.yaml": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "tabs.json": '{\r\n\t"recipe": "rowwise",\r\n\t"skip": "*.mlp"}'.encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_arguments_override_the_file_which_overrides_the_launcher(name, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(FILES[name])
    monkeypatch.setenv(VARIABLE, json.dumps({"recipe": "blockwise", "power_of_two": True}))
    accelerator = accelerator_on(config_file=tmp_path / name, skip="*.self_attn")
    set_up(accelerator)
    assert accelerator.report.recipe == resolve_recipe("rowwise", power_of_two=True)
    assert [name.split(".")[-2] for name in accelerator.report.converted] == ["mlp"] * 6
    assert accelerator.mixed_precision == "bf16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipie": "rowwise"}, "Did you mean 'recipe'"),
        ({"recipe": "row-wise"}, "Did you mean 'rowwise'"),
        ({"async_checkpoint": "yes"}, "async_checkpoint must be True or False"),
        ({"activation_checkpointing": {"granularty": "full"}}, "Did you mean 'granularity'"),
        ({"activation_checkpointing": "selectiv"}, "Did you mean 'selective'"),
        ({"activation_checkpointing": 0.5}, "memory_budget"),
        ({"fp16_gradients": True}, "nothing in one process"),
        ({"scale": False}, "Add fp16_gradients"),
        ({"fp8_all_gather": True}, "nothing without FSDP2"),
        ({"fp8": False, "skip": "*"}, "skip would do nothing"),
        ({"mixed_precision": "fp8"}, "clash"),
        ({"mixed_precision": "fp16"}, "bf16, not fp16"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        accelerator_on(**options)


def test_the_other_features_work_without_fp8():
    accelerator = accelerator_on(fp8=False, activation_checkpointing={"method": "block"})
    model, _ = set_up(accelerator)
    assert accelerator.report is None
    assert accelerator.mixed_precision == "no"
    assert ["forward" in vars(block) for block in model.net.model.layers] == [True, False]


@pytest.mark.parametrize("compiler", ["none", "accelerate", "script"])
def test_the_audit_ends_also_with_a_compiler_and_a_plain_backward(compiler):
    backend = "eager" if compiler == "accelerate" else None
    accelerator = accelerator_on(keep_sensitive=0.3, dynamo_backend=backend)
    model, _ = set_up(accelerator, Stack())
    if compiler == "script":
        model = torch.compile(model, backend="eager")
    for x in points(10):
        model(x).sum().backward()
    assert len(accelerator.report.converted) == 5
    assert (
        copy.deepcopy(accelerator.unwrap_model(model, keep_torch_compile=False))(x).isfinite().all()
    )


def traffic(rank, fsdp, options):
    accelerator, wire = accelerator_on(rank, fsdp, gradient_accumulation_steps=2, **options), Wire()
    model, optimizer = set_up(accelerator, Stack())
    for x in points(4, rank):
        wire.on_train_batch_start()
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            wire.on_before_optimizer_step()
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return {(name, dtype) for name, dtype, size in wire.calls if size > 500}


def test_each_switch_changes_what_is_sent():
    assert on_ranks(traffic, None, {"fp16_gradients": True})[0] == {("all_reduce", torch.float16)}
    sent = on_ranks(traffic, {}, {"fp16_gradients": True})[0]
    assert sent == {("gather", torch.uint8), ("reduce_scatter", torch.float16)}
    sent = on_ranks(traffic, {}, {"fp8_all_gather": False})[0]
    assert sent == {("gather", torch.float32), ("reduce_scatter", torch.float32)}


def fsdp_options(rank):
    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "activation_checkpointing": True}
    accelerator = accelerator_on(rank, wrapping | {"transformer_cls_names_to_wrap": "LlamaMLP"})
    model, optimizer = set_up(accelerator)
    block = model.net.model.layers[0]
    assert isinstance(block.mlp, FSDPModule)
    assert "forward" in vars(block)
    train(accelerator, model, optimizer, batches(2))
    assert (
        model.net.generate(torch.tensor([[rank]]), max_new_tokens=2, min_new_tokens=2).numel() == 3
    )
    whole = accelerator.get_state_dict(model)
    if rank == 0:
        LanguageModel().load_state_dict(whole)
    with pytest.raises(RuntimeError, match=r"Call accelerator\.backward"):
        model(next(iter(batches()))).backward()

    with pytest.raises(ValueError, match="Did you mean 'LlamaMLP'"):
        set_up(accelerator_on(rank, wrapping | {"transformer_cls_names_to_wrap": "LlamaMlp"}))
    with pytest.raises(ValueError, match="without fsdp_ignored_modules"):
        accelerator_on(rank, {"ignored_modules": "head"})
    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.raises(ValueError, match="DDP takes one hook"):
        set_up(accelerator_on(rank, fp16_gradients=True, kwargs_handlers=[hook]))


def test_accelerates_fsdp_options_are_followed_or_refused():
    on_ranks(fsdp_options)


def sharded_lives(rank):
    gc.disable()
    data, first = batches(3), accelerator_on(rank, {})
    expected = train(first, *set_up(first), data)
    del first  # its model is garbage now, which one rank alone collects
    if rank == 0:
        gc.collect()
    accelerator, module = accelerator_on(rank, {}), LanguageModel()
    optimizer = module.configure_optimizers()
    model = accelerator.prepare(module)  # to evaluate first
    assert train(accelerator, *accelerator.prepare(model, optimizer), data) == expected

    accelerator = accelerator_on(rank, {}, recipe="rowwise")
    assert train(accelerator, *set_up(accelerator, model), data)[0] < expected[0]
    assert str(accelerator.report.recipe) == "rowwise"


def test_sharded_models_come_and_go_and_change_hands():
    on_ranks(sharded_lives)


def test_settings_need_to_fit_only_one_of_the_models():
    accelerator = accelerator_on(skip="*.down_proj", activation_checkpointing=True)
    head, _ = accelerator.prepare(torch.nn.Linear(16, 16), torch.nn.CrossEntropyLoss())
    with pytest.raises(ValueError, match="matches no linear layer"):
        accelerator.backward(head(torch.ones(16)).sum())
    assert len(train(accelerator, *set_up(accelerator), batches(1))) == 1

    accelerator = accelerator_on(activation_checkpointing=True)
    with pytest.raises(ValueError, match="no repeated blocks"):
        accelerator.backward(accelerator.prepare(torch.nn.Linear(16, 16))(torch.ones(16)).sum())


def test_lora_on_a_bf16_model_generates_and_the_accelerator_pickles():
    accelerator = accelerator_on(async_checkpoint=True)
    model = accelerator.prepare(get_peft_model(small_llama().bfloat16(), LoraConfig()))
    prompt = torch.tensor([[5]])
    assert accelerator.unwrap_model(model).generate(prompt, max_new_tokens=1).shape == (1, 2)
    accelerator.free_memory()
    assert pickle.loads(pickle.dumps(accelerator)).settings == accelerator.settings


@pytest.mark.parametrize(("launcher", "expected"), [("stock", "bf16"), ("ours", "no")])
def test_only_our_launchers_no_is_a_choice(launcher, expected, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    if launcher == "ours":
        monkeypatch.setenv(VARIABLE, "{}")
    assert accelerator_on().mixed_precision == expected
