"""The strategy's options change what is sent and held, and not what is learnt."""

import math

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_fp8 import Fp8FSDPStrategy
from tests.support.helpers import assert_equal, decibels
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, Wire, points, ranks_on, sharded_trainer, whole_state
from tests.support.training import LanguageModel, batches
from tests.trainer.test_plugin import whole_runs


def train(rank, ranks=2, device="cpu", **fsdp):
    model, wire = Stack(seed=rank), Wire()
    trainer = sharded_trainer(ranks, device, fsdp=fsdp, callbacks=[wire], gradient_clip_val=0.5)
    trainer.fit(model, points(3, rank))
    return model, wire


def offload(rank, device):
    (plain, _), (model, _) = (
        train(rank, ranks_on(device), device, cpu_offload=o) for o in (False, True)
    )
    assert model.device.type == device
    assert all(param.is_cpu for param in model.parameters())
    assert model.losses == pytest.approx(plain.losses, rel=0.02 if device == "cuda" else 0)


@whole_runs
def test_cpu_offload(device):
    on_ranks(offload, device, world_size=ranks_on(device))


def layouts(rank):
    plain, plain_wire = train(rank)
    kept, kept_wire = train(rank, reshard_after_forward=False)
    finer, finer_wire = train(rank, blocks=["up", nn.LayerNorm])
    replicated, replicated_wire = train(rank, shard_size=1)
    for model in (kept, finer, replicated):
        torch.testing.assert_close(whole_state(model), whole_state(plain), rtol=0, atol=1e-6)
    wires = plain_wire, kept_wire, finer_wire, replicated_wire
    assert [len(wire.sizes("gather")) for wire in wires] == [1 + 6, 1 + 3, 1 + 12, 0]
    units = [
        name for name, module in finer.blocks[0].named_modules() if isinstance(module, FSDPModule)
    ]
    assert units == ["norm", "up"]
    assert replicated.head.weight.to_local().shape == (1, 16)
    with pytest.raises(ValueError, match="already sharded with shard_size=2"):
        sharded_trainer(fsdp={"shard_size": 1}).fit(plain, points())
    tied = Stack()
    tied.blocks[0].up.weight = tied.blocks[1].up.weight
    for model, glob, message in [
        (tied, "blocks", "shares a parameter"),
        (Stack(), "x", "no module"),
    ]:
        with pytest.raises(ValueError, match=message):
            sharded_trainer(fsdp={"blocks": glob}).fit(model, points())


def test_what_is_gathered_and_when():
    on_ranks(layouts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_size": 0}, "1 or more"),
        ({"shard_size": 3}, "does not divide the 4 processes"),
        ({"cpu_offload": "yes"}, "cpu_offload must be True or False"),
        ({"scale": False}, "Add fp16_gradients=True"),
        ({"blocks": 3}, "classes or name globs"),
        ({"save_distributed_checkpoint": True}, "AsyncCheckpointIO writes one file"),
    ],
)
def test_bad_options_are_refused_before_any_process_starts(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sharded_trainer(4, strategy=Fp8FSDPStrategy(**options), io=AsyncCheckpointIO())


def language_model_change(rank, ranks):
    model = LanguageModel(rank, optimizer="SGD", lr=0.1)
    start = LanguageModel(0).state_dict()
    options = {"strategy": "auto", "accumulate_grad_batches": 3} if ranks == 1 else {}
    sharded_trainer(ranks, gradient_clip_val=0.1, **options).fit(model, batches(6, rank, ranks))
    return torch.cat(
        [(value - start[name]).flatten() for name, value in whole_state(model).items()]
    )


def test_three_ranks_match_one_device():
    first, *others = on_ranks(language_model_change, 3, world_size=3)
    assert decibels(first, language_model_change(0, 1)) > 25
    assert_equal(others, [first] * 2)


class GivenGradients(Stack):
    """Neighbouring parameters get gradients of very different sizes."""

    def __init__(self, sizes):
        super().__init__()
        self.given = nn.ParameterList(torch.zeros(7, 5) for _ in sizes)
        self.sizes = sizes

    def gradients(self, rank):
        generator = torch.Generator().manual_seed(rank)
        return [size * (1 + torch.rand(7, 5, generator=generator)) for size in self.sizes]

    def training_step(self, x):
        # Rank 0 leaves out the last, and has any inf to itself.
        given = [
            g if self.global_rank == 1 else g.nan_to_num(0, 0)
            for g in self.gradients(self.global_rank)
        ]
        pairs = list(zip(self.given, given, strict=True))[: None if self.global_rank else -1]
        return super().training_step(x) + sum((param * gradient).sum() for param, gradient in pairs)


class KeepGradients(Callback):
    def on_before_optimizer_step(self, trainer, module, _):
        self.found = [param.grad.full_tensor() for param in module.given]


def reduce(rank, ranks, sizes, **fsdp):
    wire, keep = Wire(), KeepGradients()
    trainer = sharded_trainer(ranks, fsdp=fsdp, callbacks=[wire, keep])
    trainer.fit(GivenGradients(sizes), points(1, rank))
    return keep.found, wire


def reduce_in_fp16(rank, ranks):
    sizes = [1e5, 1e-9, 3e37, math.inf, 1.0]
    exact, plain_wire = reduce(rank, ranks, sizes)
    scaled, wire = reduce(rank, ranks, sizes, fp16_gradients=True)
    clamped, clamped_wire = reduce(rank, ranks, sizes, fp16_gradients=True, scale=False)
    for index in (0, 1, 2, 4):
        assert decibels(scaled[index], exact[index]) > 54  # 0.2%
    assert decibels(clamped[4], exact[4]) > 54
    assert (clamped[2] > 65_000).all()
    assert (clamped[2] <= 65_504).all()
    assert scaled[3].isnan().all()
    assert clamped[3].isnan().all()
    halves = [size // 2 for size in plain_wire.sizes("reduce_scatter", torch.float32)]
    assert len(halves) == 4
    assert wire.sizes("reduce_scatter") == clamped_wire.sizes("reduce_scatter") == halves
    # One for the weights' scales, and then a scale for each parameter of each unit.
    assert wire.sizes("all_reduce", torch.int32) == [4 * count for count in (6, 5, 5, 5, 9)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_travel_as_fp16(ranks):
    on_ranks(reduce_in_fp16, ranks, world_size=ranks)


def reduce_bf16(rank):
    with pytest.warns(UserWarning, match="bfloat16 ones go unchanged"):
        sharded_trainer(plugin={"precision": "bf16-true"}, fsdp={"fp16_gradients": True}).fit(
            Stack(), points(1)
        )


def test_bf16_gradients_go_unchanged():
    on_ranks(reduce_bf16)
