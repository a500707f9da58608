"""Models that plain FSDP2 would train wrongly or hang on, under "fp8_fsdp" on real processes."""

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_fp8 import Fp8FSDPStrategy, Fp8Precision
from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.sharding import ranks_on, whole_state
from tests.support.training import quiet_trainer
from tests.trainer.test_plugin import whole_runs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, expert):
        return self.experts[expert](x)


class Plain(LightningModule):
    block_class = Block

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(self.block_class() for _ in range(2))
        self.gain = nn.Parameter(torch.full((3,), 2.0))

    def forward(self, x, expert=0):
        for block in self.blocks:
            x = block(x, expert)
        return x * self.gain.mean()

    def training_step(self, x):
        return self(x).square().mean()

    def validation_step(self, x):
        self(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)


class Routed(Plain):
    """Each rank uses its own expert and head, and no rank uses the third."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({task: nn.Sequential(nn.Linear(16, 3)) for task in "abc"})

    def training_step(self, x):
        rank = self.global_rank
        return self.heads["abc"[rank]](self(x, rank)).square().mean()


class Renormalising(Block):
    def forward(self, x, expert):
        weight = self.experts[expert].weight
        weight.data = weight.data.renorm(2, 0, 0.3)
        return super().forward(x, expert)


class WritingToItsWeights(Plain):
    block_class = Renormalising

    def training_step(self, x):
        self.gain.data.clamp_(max=1.0)
        self.blocks[0].experts[0].bias.data.mul_(0.5)
        return super().training_step(x)


class ChangingOutputsInPlace(Plain):
    def forward(self, x):
        for block in self.blocks:
            x = block(x, 0).relu_()
        return x


class Penalised(Plain):
    def training_step(self, x):
        wholes = (p.full_tensor() if isinstance(p, DTensor) else p for p in self.parameters())
        return super().training_step(x) + sum(whole.square().sum() for whole in wholes) / 8


class ScaledBlock(Block):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, expert):
        return self.alpha * super().forward(x, expert)


class WithScalars(Plain):
    """One is in each block, one is used by rank 0 alone, and one by no rank."""

    block_class = ScaledBlock

    def __init__(self):
        super().__init__()
        self.shift, self.idle = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return super().forward(x) + (self.shift if self.global_rank == 0 else 0)

    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.clip_gradients(optimizer, 0.1, "norm")


class WritingToShardsBetweenPasses(Plain):
    def training_step(self, x):
        with torch.no_grad():
            target = self(x)
        self.blocks[1].experts[0].weight.data.mul_(1.5)
        return (self(x) - target).square().mean()


class ActingBetweenForwardAndBackward(Plain):
    def on_before_zero_grad(self, _):
        for param in self.parameters():
            if param.ndim == 1:  # which backward does not read
                param.data.mul_(0.9)

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x, 0), 0) + self.gain.sum()

    def optimizer_zero_grad(self, *_):
        self.zero_grad()


class WithAttachments(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[0].experts[0].weight.register_hook(torch.triu)
        self.gain.rate = 0.5

    def on_fit_start(self):
        self.gain.register_hook(lambda grad: grad * grad.new_tensor([1, 0, 2]))

    def configure_optimizers(self):
        groups = [{"params": p, "lr": getattr(p, "rate", 0.1)} for p in self.parameters()]
        return torch.optim.SGD(groups)


class CompiledBlocks(Plain):
    def configure_model(self):
        for block in self.blocks:
            block.compile(backend="aot_eager")


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(torch.randn(count, 2, 4, 16, generator=generator), batch_size=None)


def trainer_for(device="cpu", **options):
    options = {"strategy": "fp8_fsdp", "devices": ranks_on(device), **options}
    return quiet_trainer(device, plugins=[Fp8Precision(min_width=0)], **options)


def train_both_ways(rank, device, model_class):
    states = []
    kept = Fp8FSDPStrategy(reshard_after_forward=False)
    for strategy in ("fp8_fsdp", kept, "ddp_find_unused_parameters_true"):
        model = model_class()
        trainer = trainer_for(device, strategy=strategy, accumulate_grad_batches=2)
        trainer.fit(model, samples(6, rank))
        states.append(whole_state(model))
    return states


@whole_runs
@pytest.mark.parametrize(
    "model_class",
    [
        Routed,
        WritingToItsWeights,
        ChangingOutputsInPlace,
        Penalised,
        WithScalars,
        WritingToShardsBetweenPasses,
        ActingBetweenForwardAndBackward,
        WithAttachments,
        CompiledBlocks,
    ],
)
def test_training_matches_ddp(device, model_class):
    states, *_ = on_ranks(train_both_ways, device, model_class, world_size=ranks_on(device))
    torch.testing.assert_close(states[:2], states[2:] * 2, rtol=0, atol=1e-6)


class DroppingBlocks(Plain):
    def forward(self, x):
        return self.blocks[self.global_rank](x, 0)


class AssigningToAShard(Plain):
    def on_train_batch_end(self, *_):
        self.gain.data = self.gain.data / 2


class SavingOnRankZero(Plain):
    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["extra"] = self.gain.detach()


class KeepingALoss(Block):
    def forward(self, x, expert):
        out = super().forward(x, expert)
        self.loss = self.experts[1](x).square().mean()
        return out


class WithSideLoss(Plain):
    block_class = KeepingALoss

    def training_step(self, x):
        return super().training_step(x) + self.blocks[1].loss


def stepping(step, **attributes):
    model = type("Stepping", (Plain,), {"training_step": step, **attributes})()
    model.early = [model.gain]
    return model


def write_to_shard(self, x):
    with torch.no_grad():
        self.trainer.optimizers[0].param_groups[0]["params"][0].mul_(2)
    return self(x).sum()


def gradient_penalty(self, x):
    return torch.autograd.grad(self(x.requires_grad_()).sum(), x, create_graph=True)[0].sum()


def choose_inputs(self, x):
    self.manual_backward(self(x).sum(), inputs=[self.gain])


def errors(rank, path):
    for model, message in [
        (stepping(lambda self, x: self(x).sum() + self.early[0].sum()), "no longer trained"),
        (stepping(write_to_shard), "take parameters from the module"),
        (stepping(gradient_penalty), "create_graph=True cannot pass through a sharded block"),
        (stepping(choose_inputs, automatic_optimization=False), "toggle_optimizer"),
        (stepping(lambda self, x: x @ self.blocks[0].experts[0].bias), r"\(blocks=\)"),
        (WithSideLoss(), "reshard_after_forward=False"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            trainer_for().fit(model, samples(2, rank))
    trainer_for(strategy=Fp8FSDPStrategy(reshard_after_forward=False)).fit(model, samples(2, rank))
    for stage in ("fit", "validate"):
        with pytest.raises(RuntimeError, match="ran different blocks"):
            getattr(trainer_for(), stage)(DroppingBlocks(), samples(2, rank))
    with pytest.raises(RuntimeError, match=r"'gain' was assigned to.*copy_"):
        trainer_for().fit(AssigningToAShard(), samples(2, rank))
    trainer = trainer_for()
    trainer.fit(SavingOnRankZero(), samples(2, rank))
    with pytest.raises(RuntimeError, match="add them on every rank"):
        trainer.save_checkpoint(path)


def test_what_would_go_wrong_in_silence_is_an_error(tmp_path):
    on_ranks(errors, tmp_path / "run.ckpt")


class SavingMore(Plain):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.blocks.state_dict(prefix="blocks.")


def evaluate_unevenly(rank, folder):
    model = SavingMore()
    trainer = trainer_for(max_epochs=2, enable_checkpointing=True, default_root_dir=folder)
    trainer.fit(model, samples(2, rank), samples(1 + 2 * rank, 0))
    predictions = trainer.predict(model, samples(1 + rank, 0))
    assert all(isinstance(param, DTensor) for param in model.parameters())
    return predictions, trainer.checkpoint_callback.best_model_path


def test_unequal_batch_counts_and_shards_saved_by_a_hook(tmp_path):
    (_, path), (predictions, _) = on_ranks(evaluate_unevenly, tmp_path)
    saved = torch.load(path, weights_only=True)
    assert_equal(dict(saved["extra"]), {name: saved["state_dict"][name] for name in saved["extra"]})
    alone = trainer_for(strategy="auto", devices=1)
    assert_equal(predictions, alone.predict(Plain(), samples(2, 0), ckpt_path=path))
