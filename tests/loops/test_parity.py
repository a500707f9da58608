"""The Trainer, Fabric and Accelerate train alike, bit for bit."""

import pytest
import torch

from lightning_fp8 import ActivationCheckpointing, Fp8Precision, checkpoint_activations
from tests.support.loops import accelerator_on, fabric_on, set_up, train
from tests.support.ranks import on_ranks
from tests.support.training import LanguageModel, batches, quiet_trainer

OPTIONS = {"recipe": "delayed", "keep_sensitive": 0.1, "skip": ["*.0.mlp.up_proj"]}
STEPS = 11


def losses_of_each(rank, strategy, options, dtype=torch.float32):
    ranks = 1 if rank is None else 2
    data = batches(STEPS * ranks, rank or 0, ranks)
    module = LanguageModel(dtype=dtype)
    quiet_trainer(
        devices=ranks,
        strategy=strategy,
        plugins=[Fp8Precision(**options)],
        callbacks=[ActivationCheckpointing()],
    ).fit(module, data)
    losses = {"trainer": module.losses}

    fabric = fabric_on(ranks, strategy, **options)
    checkpoint_activations(module := LanguageModel(dtype=dtype))
    losses["fabric"] = train(fabric, *set_up(fabric, module), data)

    accelerator = accelerator_on(
        rank,
        {} if strategy == "fp8_fsdp" else None,
        fp16_gradients=strategy == "ddp_fp16",
        activation_checkpointing=True,
        **options,
    )
    prepared = set_up(accelerator, LanguageModel(dtype=dtype))
    losses["accelerate"] = train(accelerator, *prepared, data)
    reports = fabric.strategy.precision.report, accelerator.report
    for report in reports:
        assert report.converted
        assert report.gathered_in_fp8 == (report.converted if strategy == "fp8_fsdp" else [])
    return losses


def test_in_one_process_from_a_model_in_bf16(recipe):
    losses = losses_of_each(None, "auto", {"recipe": recipe}, torch.bfloat16)
    assert losses["trainer"] == losses["fabric"] == losses["accelerate"]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fp16", "fp8_fsdp"])
def test_on_two_ranks(strategy):
    for losses in on_ranks(losses_of_each, strategy, OPTIONS):
        assert losses["trainer"] == losses["fabric"] == losses["accelerate"]
        assert losses["trainer"][-1] < losses["trainer"][0] - 0.5
