"""DDP and "fp8_fsdp" on real processes: two over gloo, or one over NCCL."""

import pytest
import torch
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule

from lightning_fp8 import Fp8FSDPStrategy, Fp8Precision
from tests.support.helpers import assert_equal, decibels
from tests.support.ranks import on_ranks
from tests.support.sharding import ranks_on, whole_state
from tests.support.training import LanguageModel, batches, quiet_trainer
from tests.trainer.test_plugin import BuiltLate, TwoStepsByHand, fit, whole_runs


def fit_rank(rank, model, device="cpu", plugin=None, ckpt_path=None, **options):
    options = {"strategy": "fp8_fsdp", "devices": ranks_on(device), **options}
    trainer = quiet_trainer(device, plugins=[Fp8Precision(min_width=0, **plugin or {})], **options)
    trainer.fit(model, batches(8, rank, ranks_on(device)), ckpt_path=ckpt_path)
    return trainer


def with_lora(model):
    model.net = get_peft_model(model.net, LoraConfig(r=3, init_lora_weights=False))
    return model


def sgd_model(seed, lora):
    model = LanguageModel(seed, optimizer="SGD", lr=0.1)
    return with_lora(model) if lora else model


def train_with_sgd(rank, device, plugin, lora, options):
    model = sgd_model(rank, lora)  # ranks start from different weights
    fit_rank(rank, model, device, plugin, accumulate_grad_batches=2, **options)
    return whole_state(model)


@whole_runs
@pytest.mark.parametrize("strategy", ["ddp", "fp8_fsdp"])
@pytest.mark.parametrize(
    ("plugin", "clip_by", "lora"),
    [
        ({"recipe": "tensorwise"}, "norm", False),
        ({"recipe": "delayed"}, None, False),
        ({"recipe": "rowwise"}, "value", False),
        ({"recipe": "blockwise"}, "norm", True),
    ],
    ids=str,
)
def test_training_matches_one_device(device, strategy, plugin, clip_by, lora):
    clipping = {"gradient_clip_algorithm": clip_by, "gradient_clip_val": clip_by and 0.01}
    options, size = {"strategy": strategy, **clipping}, ranks_on(device)
    first, *others = on_ranks(train_with_sgd, device, plugin, lora, options, world_size=size)
    start, alone = sgd_model(0, lora).state_dict(), sgd_model(0, lora)
    fit(alone, device, plugin, steps=8, accumulate_grad_batches=2 * size, **clipping)

    def change(state):
        return torch.cat([(state[name].cpu() - start[name]).flatten() for name in start])

    assert decibels(change(first), change(alone.state_dict())) > 25
    assert_equal(others, [first] * len(others))


def break_and_resume(rank, device, recipe, strategy, path):
    unbroken, first, resumed = (LanguageModel(seed, torch.bfloat16) for seed in (0, 0, 1))
    options = {"device": device, "plugin": {"recipe": recipe}, "strategy": strategy}
    fit_rank(rank, unbroken, max_epochs=2, **options)
    fit_rank(rank, first, **options).save_checkpoint(path)
    fit_rank(rank, resumed, ckpt_path=path, max_epochs=2, **options)
    assert first.losses + resumed.losses == unbroken.losses
    assert_equal(whole_state(resumed), whole_state(unbroken))
    return whole_state(first), resumed.losses[0]


@whole_runs
@pytest.mark.parametrize(
    ("strategy", "recipe"),
    [("fp8_fsdp", "tensorwise"), ("fp8_fsdp", "delayed"), ("ddp", "delayed")],
)
def test_resuming_is_exact_and_works_on_one_device(device, recipe, strategy, tmp_path):
    path, size = tmp_path / "run.ckpt", ranks_on(device)
    (state, next_loss), *_ = on_ranks(
        break_and_resume, device, recipe, strategy, path, world_size=size
    )
    assert_equal(dict(torch.load(path, weights_only=True)["state_dict"]), state)
    assert_equal(dict(LanguageModel.load_from_checkpoint(path).state_dict()), state)
    alone = LanguageModel(2, torch.bfloat16)
    fit(alone, device, {"recipe": recipe}, ckpt_path=path, max_epochs=2)
    assert alone.losses[0] == next_loss


class CheckSharded(Callback):
    def on_before_backward(self, trainer, module, loss):
        for block in module.net.model.layers:
            assert isinstance(block, FSDPModule)
            for param in block.parameters():
                assert param.to_local().numel() * trainer.world_size == param.numel()


def every_stage(rank, device, folder):
    model, data = BuiltLate(), batches(8, rank, ranks_on(device))
    trainer = quiet_trainer(
        device,
        strategy="fp8_fsdp",
        devices=ranks_on(device),
        callbacks=[CheckSharded()],
        enable_checkpointing=True,
        enable_model_summary=True,
        default_root_dir=folder,
    )
    assert type(trainer.precision_plugin) is Fp8Precision
    losses = trainer.test(model, data, verbose=False)
    trainer.fit(model, data, data)
    losses += trainer.validate(model, data, verbose=False)
    best = trainer.checkpoint_callback.best_model_path
    assert trainer.predict(model, data)[0].shape == (2, 12, 96)
    trainer.fit_loop.max_epochs = 2
    trainer.checkpoint_callback.save_top_k = -1
    trainer.fit(model, data)
    losses += trainer.test(model, data, verbose=False)
    losses += trainer.test(model, data, best, verbose=False)
    return [entry["loss"] for entry in losses]


@whole_runs
def test_fsdp_runs_every_stage_with_its_own_plugin(device, tmp_path):
    losses, *_ = on_ranks(every_stage, device, tmp_path, world_size=ranks_on(device))
    untrained, one_epoch, two_epochs, reloaded = losses
    assert untrained > one_epoch > two_epochs
    assert reloaded == one_epoch


def count_history_collectives(rank):
    calls, all_reduce = [], dist.all_reduce

    def spy(tensor, *args, **kwargs):
        if tensor.numel() > 1:  # Lightning's own reduce one number
            calls.append(tensor.dtype)
        return all_reduce(tensor, *args, **kwargs)

    dist.all_reduce = spy
    trainer = fit_rank(
        rank, LanguageModel(), plugin={"recipe": "delayed"}, accumulate_grad_batches=2
    )
    return calls, trainer.precision_plugin.state_dict()["amax_history"]["history"]


def test_ranks_share_one_history_for_one_collective_a_step():
    (calls, history), (_, other_history) = on_ranks(count_history_collectives)
    # Each micro-batch agrees on the weights' scales and compares paths. Then the history moves.
    assert calls == [*[torch.int32, torch.int64] * 2, torch.int32] * 2
    # Keys, values and up-projections share the cast of their input, and keep no history of it.
    inputs, weights, grads = history.count_nonzero(-1).T.tolist()
    assert (inputs, weights + grads) == ([2, 0, 0, 2, 2, 0, 2] * 2, [2] * 28)
    assert_equal(history, other_history)


def refusals(rank):
    early = LanguageModel()
    optimizer = early.configure_optimizers()
    early.configure_optimizers = lambda: optimizer
    remembering = LanguageModel()
    remembering.hparams["net"] = remembering.net
    for model, message in [
        (early, "inside configure_optimizers"),
        (remembering, r"ignore=\['net'\]"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message):
            fit_rank(rank, model, devices=1)
    with pytest.raises(NotImplementedError, match="EMAWeightAveraging keeps a whole copy"):
        fit_rank(rank, LanguageModel(), devices=1, callbacks=[EMAWeightAveraging()])
    with pytest.raises(NotImplementedError, match="cpu_offload=True does not work with manual"):
        fit_rank(rank, TwoStepsByHand(), devices=1, strategy=Fp8FSDPStrategy(cpu_offload=True))


def test_fsdp_names_what_it_cannot_train():
    on_ranks(refusals, world_size=1)


def test_fsdp_and_the_precision_argument():
    assert quiet_trainer(strategy="fp8_fsdp", precision="bf16-true").precision == "bf16-true"
    with pytest.raises(ValueError, match="Leave out `precision=`"):
        quiet_trainer(strategy="fp8_fsdp", precision="64-true")
