"""`keep_sensitive` in real Trainers."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fp8 import ActivationCheckpointing, Fp8FSDPStrategy, Fp8Precision, audit
from lightning_fp8.health.keeping import AUDITED_BATCHES
from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.training import LanguageModel, batches, quiet_trainer

STEPS = AUDITED_BATCHES + 3


def kept(plugin):
    return {name for name, why in plugin.report.skipped.items() if why.startswith("sensitive")}


def fit(model, data, recipe="tensorwise", budget=0.2, resume=None, fp8=None, **options):
    plugin = Fp8Precision(recipe, keep_sensitive=budget, min_width=0, **fp8 or {})
    quiet_trainer(plugins=[plugin], **options).fit(model, data, ckpt_path=resume)
    return plugin


def audited(data):
    with torch.autocast("cpu", torch.bfloat16):
        return set(audit(LanguageModel(), data, lambda model, batch: model(batch), 0.2).skip)


class Manual(LanguageModel):
    automatic_optimization = False

    def training_step(self, tokens):
        self.manual_backward(super().training_step(tokens))
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("how", ["plain", "manual", "full", "selective"])
def test_it_chooses_as_audit_does(how):
    model = (Manual if how == "manual" else LanguageModel)(lr=0.0)
    callbacks = [ActivationCheckpointing(how)] if how in ("full", "selective") else []
    plugin = fit(model, batches(STEPS), callbacks=callbacks)
    assert kept(plugin) == audited(list(batches(STEPS))[:AUDITED_BATCHES])
    assert len(plugin.report.converted) == 14 - len(kept(plugin)) < 14


def test_the_audited_batches_train_as_bf16_does_and_the_rest_in_fp8():
    ours, stock = LanguageModel(), LanguageModel()
    fit(ours, batches(STEPS))
    quiet_trainer(precision="bf16-mixed").fit(stock, batches(STEPS))
    same = [a == b for a, b in zip(ours.losses, stock.losses, strict=True)]
    assert same == [True] * AUDITED_BATCHES + [False] * 3
    assert not any(module._forward_hooks for module in ours.net.model.layers[0].mlp.modules())


def test_the_audit_saves_no_more_activations_than_bf16():
    class Counting(LanguageModel):
        def training_step(self, tokens):
            self.saved = set()

            def pack(tensor):
                self.saved.add(tensor.untyped_storage())
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                return self(tokens)

        def saved_bytes(self):
            weights = {param.untyped_storage() for param in self.parameters()}
            return sum(storage.nbytes() for storage in self.saved - weights)

    ours, stock = Counting(), Counting()
    fit(ours, batches(1))
    quiet_trainer(precision="bf16-mixed").fit(stock, batches(1))
    assert 0 < ours.saved_bytes() <= stock.saved_bytes()


def resumed_and_unbroken(rank, folder, world_size=1, strategy=None):
    """Each epoch ends at another point: during the audit, at its end, and after it."""

    def run(resume=None):
        model = LanguageModel()
        saver = ModelCheckpoint(Path(folder, str(bool(resume))), "{epoch}", save_top_k=-1)
        options = {"enable_checkpointing": True, "callbacks": [saver], "devices": world_size}
        if strategy is not None:
            options["strategy"] = "ddp" if strategy == "ddp" else Fp8FSDPStrategy(**strategy)
        data = batches(AUDITED_BATCHES // 2 * world_size, rank, world_size)
        plugin = fit(model, data, "delayed", resume=resume, max_epochs=4, **options)
        return model.losses, kept(plugin), plugin.report.gathered_in_fp8, plugin.report.converted

    losses, *choice = run()
    for epoch in range(3):
        later_losses, *later_choice = run(Path(folder, "False", f"epoch={epoch}.ckpt"))
        assert later_choice == choice
        assert later_losses == losses[(epoch + 1) * AUDITED_BATCHES // 2 :]
    return choice


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    assert resumed_and_unbroken(0, tmp_path)[0]


@pytest.mark.parametrize("strategy", ["ddp", {}, {"save_distributed_checkpoint": True}])
def test_all_ranks_make_one_choice_and_keep_it(strategy, tmp_path):
    first, second = on_ranks(resumed_and_unbroken, tmp_path, 2, strategy)
    assert first == second
    chosen, gathered, converted = first
    assert chosen
    assert gathered == ([] if strategy == "ddp" else converted)


def test_a_later_run_of_the_model_keeps_the_choice_or_follows_a_new_budget():
    model = LanguageModel()
    first, plugin = kept(fit(model, batches(STEPS))), Fp8Precision(keep_sensitive=0.2)
    quiet_trainer(plugins=[plugin]).test(model, batches(1), verbose=False)
    assert kept(plugin) == first
    assert len(kept(fit(model, batches(1), budget=0.5))) > len(first)
    assert not kept(fit(model, batches(1), budget=None))


def test_a_batch_with_a_nan_is_not_counted():
    class Spiking(LanguageModel):
        def training_step(self, tokens, batch_idx):
            return self(tokens) * (torch.nan if batch_idx == 2 else 1)

        def on_before_optimizer_step(self, optimizer):
            self.zero_grad()

    data = list(batches(STEPS))
    with pytest.warns(UserWarning, match="inf or NaN in bf16"):
        chosen = kept(fit(Spiking(), batches(STEPS)))
    assert chosen == audited(data[:2] + data[3 : AUDITED_BATCHES + 1])


def test_state_of_version_1_loads_and_a_newer_one_is_refused():
    state = json.loads(Path(__file__).with_name("sensitive_v1.json").read_text())
    plugin = fit(LanguageModel(), batches(1))
    plugin.load_state_dict({"sensitive": state})
    assert kept(plugin) == set(state["kept"]) != set()
    assert_equal(plugin.state_dict()["sensitive"]["scores"], state["scores"])
    with pytest.raises(ValueError, match="Upgrade lightning_fp8"):
        plugin.load_state_dict({"sensitive": state | {"version": 2}})


@pytest.mark.parametrize("budget", [True, 1, 10, -0.1, "0.1", float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="keep_sensitive is a share"):
        Fp8Precision(keep_sensitive=budget)


def test_a_run_that_never_reached_fp8_says_so():
    with pytest.warns(UserWarning, match="this whole run was in bf16"):
        fit(LanguageModel(), batches(2))
    trainer = quiet_trainer(plugins=[Fp8Precision(keep_sensitive=0.1)])
    with pytest.warns(UserWarning, match="Pass ckpt_path="):
        trainer.test(LanguageModel(), batches(1), verbose=False)


def test_frozen_parts_keep_no_graph_during_the_audit():
    class FrozenFront(LanguageModel):
        def training_step(self, tokens):
            assert not self.net.model.layers[0].mlp(torch.ones(1, 64)).requires_grad
            return self(tokens)

    model = FrozenFront()
    model.net.model.layers[0].requires_grad_(False)
    assert kept(fit(model, batches(STEPS)))


def test_a_memory_budget_is_planned_again_for_fp8():
    plans = []
    for budget in (0.001, None):  # the first is too small for any layer
        callback = ActivationCheckpointing(memory_budget=0.7)
        fit(LanguageModel(), batches(STEPS), budget=budget, callbacks=[callback])
        plans.append(callback.report)
    assert plans[0] == plans[1]


def fused_when_sharded(rank):
    return fit(LanguageModel(), batches(STEPS), budget=0.001, strategy="fp8_fsdp").report.fused


def test_sharded_blocks_are_fused_after_the_audit():
    assert on_ranks(fused_when_sharded, world_size=1) == [[f"net.model.layers.{i}" for i in (0, 1)]]
