"""The callback, on one device and under each strategy."""

import logging

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_fp8 import ActivationCheckpointing, Fp8Precision
from tests.support.helpers import assert_equal, small_llama
from tests.support.ranks import on_ranks
from tests.support.recomputing import MODES, count_runs
from tests.support.training import LanguageModel, batches, quiet_trainer

ALL_MODES = MODES | {"modules": {"granularity": "selective", "modules": "self_attn"}}


class BuiltLate(LanguageModel):
    def configure_model(self):
        torch.manual_seed(0)
        self.net = small_llama(num_hidden_layers=3, attention_dropout=0.1)
        self.runs = count_runs(self.net, "q_proj")


def fit(options, data, fp8=True, **trainer_options):
    callbacks = [] if options is None else [ActivationCheckpointing(**options)]
    plugins, model = [Fp8Precision("delayed")] if fp8 else [], BuiltLate()
    quiet_trainer(plugins=plugins, callbacks=callbacks, **trainer_options).fit(model, data)
    shards = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    report = callbacks[0].report if callbacks else None
    return (model.losses, [shard.detach() for shard in shards]), list(model.runs.values()), report


def check_modes(results, steps):
    plain, *others = results
    assert plain[1] == [steps] * 3
    for mode, (trained, runs, _) in zip(ALL_MODES, others, strict=True):
        assert_equal(trained, plain[0])
        assert runs[0] == 2 * steps
        assert runs[2] == {"block": steps, "budget": steps + 1}.get(mode, 2 * steps)


@pytest.mark.parametrize("fp8", [False, True])
def test_one_device_trains_alike_in_every_mode(fp8):
    every = [None, *ALL_MODES.values()]
    check_modes([fit(o, batches(), fp8, accumulate_grad_batches=2) for o in every], 4)


def fit_every_mode(rank, strategy):
    # Rank 1's batches are longer, so alone it would choose another plan.
    data = DataLoader([t.repeat(1, 1 + 2 * rank) for t in batches(6, rank, 2)], batch_size=None)
    every = [None, *ALL_MODES.values(), {"memory_budget": 500_000}]
    return [fit(options, data, strategy=strategy, devices=2) for options in every]


@pytest.mark.parametrize("strategy", ["ddp", "fp8_fsdp"])
def test_ranks_train_alike_in_every_mode_and_agree_on_a_plan(strategy):
    by_rank = on_ranks(fit_every_mode, strategy)
    for results in by_rank:
        check_modes(results[:-1], 3)
    first, second = (results[-1][2] for results in by_rank)
    assert first == second
    assert set(first.modes.values()) != {"none"}


def fit_with_a_late_starter(rank):
    class LateStarter(LanguageModel):
        def training_step(self, tokens):
            skips = rank == 1 and self.global_step == 0
            return self.net.model.embed_tokens(tokens).sum() if skips else self(tokens)

    callback = ActivationCheckpointing(memory_budget=0.6)
    options = {"strategy": "ddp_find_unused_parameters_true", "devices": 2}
    quiet_trainer(callbacks=[callback], **options).fit(LateStarter(), batches(6, rank, 2))
    return callback.report


def test_a_rank_that_ran_no_block_still_gets_the_plan():
    first, second = on_ranks(fit_with_a_late_starter)
    assert first == second
    assert first.saved_bytes


def test_two_callbacks_are_refused():
    trainer = quiet_trainer(callbacks=[ActivationCheckpointing(), ActivationCheckpointing()])
    with pytest.raises(ValueError, match="would replace the first"):
        trainer.fit(LanguageModel(), batches())


def test_the_choice_is_printed_once_and_covers_the_loss(caplog):
    class LargeLoss(LanguageModel):
        def training_step(self, tokens):
            return self.net(tokens).logits.repeat(100, 1, 1).sin().mean()

    callback = ActivationCheckpointing(memory_budget="1GB")
    with caplog.at_level(logging.INFO):
        quiet_trainer(callbacks=[callback]).fit(LargeLoss(), batches())
    assert caplog.text.count("Activation checkpointing of 2 modules") == 1
    assert callback.report.saved_bytes > 100 * 2 * 12 * 96 * 4
