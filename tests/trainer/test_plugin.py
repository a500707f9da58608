"""`Fp8Precision` in a real Trainer, on one device."""

import logging

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import BackboneFinetuning, EMAWeightAveraging
from torch import nn

from lightning_fp8 import Fp8Precision
from tests.support.helpers import assert_equal, decibels, fp8_copy
from tests.support.training import LanguageModel, batches, quiet_trainer

# Triton's interpreter is too slow for many steps.
whole_runs = pytest.mark.routes("emulated", "cuda")


def fp8_trainer(device="cpu", plugin=None, **options):
    return quiet_trainer(device, plugins=[Fp8Precision(min_width=0, **plugin or {})], **options)


def fit(model, device="cpu", plugin=None, steps=4, ckpt_path=None, **options):
    trainer = fp8_trainer(device, plugin, **options)
    trainer.fit(model, batches(steps), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.routes("interpreted", "cuda")
def test_a_llama_trains_on_the_kernels_as_in_emulation(device, recipe):
    start, runs = LanguageModel().state_dict(), []
    for emulate in (False, True):
        model = LanguageModel(optimizer="SGD", lr=0.1)
        trainer = fit(model, device, {"recipe": recipe, "emulate": emulate}, steps=3)
        assert trainer.precision_plugin.report.emulated == emulate
        change = torch.cat([(v - start[k]).flatten() for k, v in model.state_dict().items()])
        runs.append((model.losses, change))
    assert runs[0][0] == pytest.approx(runs[1][0], rel=2e-3)
    assert decibels(runs[0][1], runs[1][1]) > 22


@whole_runs
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_loss_falls_as_in_bf16(device, recipe, precision):
    ours, stock = LanguageModel(), LanguageModel()
    fit(ours, device, {"recipe": recipe, "precision": precision}, max_epochs=4)
    quiet_trainer(device, precision=precision, max_epochs=4).fit(stock, batches())
    assert ours.losses[-1] < 0.75 * ours.losses[0]
    assert ours.losses != stock.losses
    assert ours.losses == pytest.approx(stock.losses, rel=0.03)
    dtype = torch.float32 if precision == "bf16-mixed" else torch.bfloat16
    assert {param.dtype for param in ours.parameters()} == {dtype}


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_and_clipping_match_a_plain_loop(recipe, algorithm):
    model = LanguageModel(optimizer="SGD", lr=0.1)
    plain = fp8_copy(model, recipe)
    clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    fit(model, plugin={"recipe": recipe}, accumulate_grad_batches=2, **clipping)
    optimizer = plain.configure_optimizers()
    for index, tokens in enumerate(batches()):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(tokens)
        (loss / 2).backward()
        if index % 2:
            getattr(nn.utils, f"clip_grad_{algorithm}_")(plain.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    assert_equal(model.state_dict(), plain.state_dict())


class TwoStepsByHand(LanguageModel):
    automatic_optimization = property(lambda self: False)

    def training_step(self, tokens):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(tokens))
            self.optimizers().step()


def test_manual_optimisation(recipe):
    manual, automatic = TwoStepsByHand(), LanguageModel()
    fit(manual, plugin={"recipe": recipe}, steps=1)
    fit(automatic, plugin={"recipe": recipe}, steps=1, max_epochs=2)
    assert manual.losses == automatic.losses
    assert_equal(manual.state_dict(), automatic.state_dict())


class BuiltLate(LanguageModel):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or LanguageModel().net


def test_configure_model():
    late, early = BuiltLate(), LanguageModel()
    assert len(fit(late).precision_plugin.report.converted) == 14
    fit(early)
    assert late.losses == early.losses


@whole_runs
def test_every_stage_in_turn_with_one_summary(device, recipe, caplog):
    model, unbroken = LanguageModel(), LanguageModel()
    trainer = fp8_trainer(device, {"recipe": recipe})
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    (before,) = trainer.test(model, batches(), verbose=False)
    trainer.fit(model, batches(), batches())
    (validated,) = trainer.validate(model, batches(), verbose=False)
    assert trainer.test(model, batches(), verbose=False) == [validated]
    assert trainer.predict(model, batches())[0].dtype == torch.bfloat16
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, batches())
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert len({id(r) for r in caplog.records if "14 of 15 linear" in r.getMessage()}) == 1
    assert validated["loss"] < before["loss"]
    fit(unbroken, device, {"recipe": recipe})
    assert model.losses[:4] == unbroken.losses
    assert sum(model.losses[4:]) < sum(model.losses[:4])


@whole_runs
@pytest.mark.parametrize("loaded_as", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_matches_an_unbroken_one(device, recipe, loaded_as, tmp_path):
    unbroken, first, resumed = (LanguageModel(seed, loaded_as) for seed in (0, 0, 1))
    plugin, path = {"recipe": recipe}, tmp_path / "run.ckpt"
    fit(unbroken, device, plugin, max_epochs=2)
    fit(first, device, plugin).save_checkpoint(path)
    fit(resumed, device, plugin, ckpt_path=path, max_epochs=2)
    assert first.losses + resumed.losses == unbroken.losses
    assert_equal(resumed.state_dict(), unbroken.state_dict())
    assert {param.dtype for param in resumed.parameters()} == {torch.float32}


def test_weight_averaging_of_a_16_bit_model_is_in_fp32_and_resumes(tmp_path):
    def run(model, **options):
        return fit(model, callbacks=[EMAWeightAveraging(decay=0.9)], **options)

    class Save(Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / str(trainer.current_epoch))

    in_fp32 = LanguageModel(dtype=torch.bfloat16).float()
    unbroken, resumed = LanguageModel(0, torch.bfloat16), LanguageModel(1, torch.bfloat16)
    run(in_fp32, max_epochs=2)
    fit(unbroken, callbacks=[EMAWeightAveraging(decay=0.9), Save()], max_epochs=2)
    run(resumed, max_epochs=2, ckpt_path=tmp_path / "0")
    assert_equal(unbroken.state_dict(), in_fp32.state_dict())
    assert resumed.losses == unbroken.losses[4:]
    assert_equal(resumed.state_dict(), unbroken.state_dict())


class FrozenAtFirst(LanguageModel):
    backbone = property(lambda self: self.net.model.layers[0].mlp)


def test_no_weight_is_trained_in_16_bits_after_unfreezing():
    class Unfreeze(Callback):
        def on_train_epoch_end(self, trainer, module):
            module.requires_grad_()

    model = FrozenAtFirst(dtype=torch.bfloat16)
    fit(model, callbacks=[BackboneFinetuning(1)], max_epochs=2)
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, True)}
    model = FrozenAtFirst(dtype=torch.bfloat16)
    model.backbone.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"gate_proj.weight' was unfrozen.*float32"):
        fit(model, callbacks=[Unfreeze()], max_epochs=2)


def test_an_optimizer_outside_the_run_leaves_a_frozen_history_alone():
    class Probe(Callback):
        def on_before_backward(self, trainer, module, loss):
            torch.optim.SGD([nn.Parameter(torch.ones(1))]).step()

    histories = []
    for callbacks in ([], [Probe()]):
        model = LanguageModel()
        model.net.model.layers.requires_grad_(False)
        plugin = fit(
            model, plugin={"recipe": "delayed", "fuse": False}, callbacks=callbacks
        ).precision_plugin
        histories.append(plugin.state_dict()["amax_history"]["history"])
    assert (histories[0].count_nonzero(-1) == 4).all()
    assert_equal(*histories)


@pytest.mark.parametrize("fp8_first", [False, True])
def test_checkpoints_pass_to_and_from_stock_lightning(fp8_first, tmp_path):
    def run(model, fp8, **options):
        if fp8:
            return fp8_trainer(plugin={"recipe": "delayed"}, **options), model
        return quiet_trainer(precision="bf16-mixed", **options), model

    trainer, first = run(LanguageModel(), fp8_first)
    trainer.fit(first, batches())
    trainer.save_checkpoint(path := tmp_path / "run.ckpt")
    assert_equal(torch.load(path, weights_only=True)["state_dict"], first.state_dict())
    trainer, second = run(LanguageModel(seed=1), not fp8_first, max_epochs=2)
    trainer.fit(second, batches(), ckpt_path=path)
    assert len(second.losses) == 4
    assert sum(second.losses) < sum(first.losses)


def test_the_best_checkpoint_loads_for_testing(recipe, tmp_path):
    class Spoil(Callback):
        def on_fit_end(self, trainer, module):
            for param in module.parameters():
                param.data.zero_()

    model = LanguageModel(dtype=torch.bfloat16)
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path, "callbacks": [Spoil()]}
    trainer = fp8_trainer(plugin={"recipe": recipe}, **options)
    trainer.fit(model, batches(), batches())
    validated = trainer.callback_metrics["loss"].item()
    assert trainer.test(model, batches(), "best", verbose=False) == [{"loss": validated}]


def test_bad_options_fail_when_the_plugin_is_built():
    with pytest.raises(ValueError, match="bf16-mixed"):
        Fp8Precision(precision="16-mixed")
    with pytest.raises(ValueError, match="Unknown recipe"):
        Fp8Precision("fast")
