"""Code outside the usual step gives under "fp8_fsdp" what it gives under DDP."""

import os

import pytest
import torch
from lightning.pytorch.loops import utilities
from lightning.pytorch.trainer.connectors import accelerator_connector
from torch import nn
from torch.distributed.tensor import DTensor

from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, points, ranks_on, sharded_trainer, whole_state
from tests.support.training import LanguageModel, batches
from tests.trainer.test_plugin import whole_runs

DDP = {"strategy": "ddp_find_unused_parameters_true"}


class Sampling(LanguageModel):
    """Its first call of the model is a part's, and comes before any step."""

    def sample(self, *_):
        tokens = torch.arange(8, device=self.device)[None]
        hidden = self.net.model.embed_tokens(tokens)
        self.samples += [hidden.detach(), self.net.lm_head(hidden).detach(), self(tokens).detach()]
        with torch.inference_mode():
            self.samples.append(self.net.generate(tokens, max_new_tokens=2, do_sample=False))

    on_fit_start = on_train_batch_end = on_validation_end = on_fit_end = sample


def sample_in_hooks(rank, device):
    runs = []
    for options in ({}, DDP):
        model = Sampling(optimizer="SGD", lr=0.1)
        model.samples = []
        trainer = sharded_trainer(ranks_on(device), device, **options)
        trainer.fit(model, batches(4, rank, ranks_on(device)), batches(1))
        model.to(trainer.strategy.root_device).sample()
        runs.append((model.samples, whole_state(model)))
    torch.testing.assert_close(*runs, rtol=0, atol=1e-6, check_device=False)


@whole_runs
def test_hooks_and_later_code_can_call_the_model_and_its_parts(device):
    on_ranks(sample_in_hooks, device, world_size=ranks_on(device))


class SamplingAlone(Stack):
    def on_train_epoch_end(self):
        self.x = torch.ones(2, 16)
        self.together = self.blocks[1](self.x)
        with self.trainer.strategy.gathered(), torch.no_grad():
            if self.global_rank == 0:
                assert not any(isinstance(v, DTensor) for v in self.state_dict().values())
                self.alone = self.blocks[1](self.x), self.blocks[1].up(self.x)
            self.blocks[0].up.load_state_dict({"weight": torch.full((32, 16), 0.25)}, strict=False)


def sample_alone(rank):
    model = SamplingAlone()
    trainer = sharded_trainer(max_epochs=2)
    trainer.fit(model, points(2, rank))
    assert all(isinstance(param, DTensor) for param in model.parameters())
    assert (whole_state(model)["blocks.0.up.weight"] == 0.25).all()
    assert len(trainer.precision_plugin.report.gathered_in_fp8) == 6
    if rank == 0:
        assert_equal(model.alone[0], model.together)


def test_one_rank_works_alone_while_the_model_is_gathered():
    on_ranks(sample_alone)


class Adversarial(Stack):
    """Two optimizers with the habits of real GAN code."""

    automatic_optimization = property(lambda self: False)

    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(1, 16), nn.Linear(16, 16), nn.Linear(16, 1))
        self.offset = nn.Parameter(torch.ones(3))
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def generator_parameters(self):
        return [p for name, p in self.named_parameters() if not name.startswith("critic")]

    def training_step(self, x):
        generator, critic = self.optimizers()
        fake = self.forward(x + self.offset) * self.temperature
        self.toggle_optimizer(critic)
        self.critic.zero_grad()
        self.manual_backward(self.critic(x[:, :1]).mean())
        self.manual_backward(-self.critic(fake.detach()).mean() * self.offset.mean())
        nn.utils.clip_grad_norm_(self.critic.parameters(), 0.5)
        critic.step()
        self.untoggle_optimizer(critic)
        for param in self.critic.parameters():
            param.data.clamp_(-0.2, 0.2)
        generator.zero_grad()
        self.critic.requires_grad_(False)
        self.manual_backward(self.critic(fake).mean() + self.offset.square().sum())
        generator.step()
        self.critic.requires_grad_(True)

    def configure_optimizers(self):
        groups = self.generator_parameters(), self.critic.parameters()
        return [torch.optim.SGD(group, lr=0.1, momentum=0.9) for group in groups]


class WithClosures(Stack):
    """It also accumulates over two batches, and takes a gradient by itself."""

    automatic_optimization = property(lambda self: False)

    def training_step(self, x, index):
        def closure():
            (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x)
            self.manual_backward(Stack.training_step(self, x.detach() + slope))

        if index % 2:
            self.optimizers(use_pl_optimizer=False).step(closure)
            self.zero_grad(set_to_none=False)
        else:
            closure()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SharpnessAware(Stack):
    """It writes through the optimizer's parameters, between two passes and after the update."""

    automatic_optimization = property(lambda self: False)

    def training_step(self, x):
        optimizer = self.optimizers()
        self.manual_backward(super().training_step(x))
        for param in optimizer.param_groups[0]["params"]:
            param.data.add_(param.grad, alpha=0.05)
        loss = super().training_step(x)
        self.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        for param in optimizer.param_groups[0]["params"]:
            param.data.mul_(0.9)
        self.zero_grad()


def step_by_hand(rank, device, model_class, fsdp):
    sharded, alone = model_class(), model_class()
    # All ranks see the same data, since DDP cannot run these steps.
    sharded_trainer(ranks_on(device), device, fsdp=fsdp).fit(sharded, points(4))
    sharded_trainer(1, device, strategy="auto").fit(alone, points(4))
    torch.testing.assert_close(whole_state(sharded), whole_state(alone), rtol=0, atol=1e-6)


@whole_runs
@pytest.mark.parametrize("model_class", [Adversarial, WithClosures, SharpnessAware])
@pytest.mark.parametrize("reshard", [True, False])
def test_manual_optimisation_matches_one_device(device, model_class, reshard):
    fsdp = {"reshard_after_forward": reshard}
    on_ranks(step_by_hand, device, model_class, fsdp, world_size=ranks_on(device))


class Simple(Stack):
    automatic_optimization = property(lambda self: False)

    def training_step(self, x):
        self.optimizers().zero_grad()
        self.backward_of(super().training_step(x))
        self.optimizers().step()


def manual_and_automatic(rank):
    manual, automatic, raw = Simple(), Stack(), Simple()
    manual.backward_of, raw.backward_of = manual.manual_backward, torch.Tensor.backward
    for model in (manual, automatic):
        sharded_trainer().fit(model, points(3, rank))
    assert_equal(whole_state(manual), whole_state(automatic))
    with pytest.raises(RuntimeError, match=r"self\.manual_backward"):
        sharded_trainer().fit(raw, points(3, rank))


def test_manual_steps_average_over_the_ranks():
    on_ranks(manual_and_automatic)


def fail_once(*_):
    raise ZeroDivisionError


def fit_again(rank):
    moved, failed, plain = Stack(), Stack(), Stack()
    sharded_trainer().test(moved, points(1), verbose=False)
    moved.double().float()  # new storages, as a trip to another device gives
    hook = failed.blocks[1].norm.register_full_backward_hook(fail_once)
    with pytest.raises(ZeroDivisionError):
        sharded_trainer().fit(failed, points(1))
    hook.remove()
    for model in (moved, failed, plain):
        sharded_trainer().fit(model, points(3, rank))
    assert_equal([whole_state(moved), whole_state(failed)], [whole_state(plain)] * 2)
    with pytest.raises(ValueError, match="sharded in another dtype"):
        sharded_trainer(plugin={"precision": "bf16-true"}).fit(plain, points(1))


def test_a_model_trains_on_after_a_move_or_an_exception():
    on_ranks(fit_again)


class Inferring(Stack):
    @torch.inference_mode()
    def test_step(self, x):
        super().test_step(x)


def evaluate_then_fit(rank):
    utilities._distributed_is_initialized = lambda: False  # as on NCCL, unlike on gloo
    tested, fresh = Inferring(), Stack()
    trainer = sharded_trainer(plugin={"recipe": "delayed"}, inference_mode=True)
    trainer.test(tested, points(1), verbose=False)
    trainer.fit(tested, points(2, rank))
    sharded_trainer(plugin={"recipe": "delayed"}).fit(fresh, points(2, rank))
    assert_equal(whole_state(tested), whole_state(fresh))


def test_fit_after_a_test_in_inference_mode():
    on_ranks(evaluate_then_fit)


def in_a_notebook(rank):
    del os.environ["LOCAL_RANK"]
    accelerator_connector._IS_INTERACTIVE, model = True, Stack()
    for _ in range(2):  # a cell that is run again
        sharded_trainer(1, strategy="fp8_fsdp").fit(model, points(2))
    assert model.losses[2] < model.losses[0]
    with pytest.raises(Exception, match="not compatible with an interactive"):
        sharded_trainer(2)


def test_one_device_in_a_notebook():
    on_ranks(in_a_notebook, world_size=1)
