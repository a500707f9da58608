"""Weights travel in fp8, and that changes no number."""

import math
import statistics

import pytest
import torch
from lightning import Callback
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_fp8 import ActivationCheckpointing
from lightning_fp8.comm import ranks as rank_tools
from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.sharding import (
    Block,
    Stack,
    Wire,
    points,
    ranks_on,
    sharded_trainer,
    whole_state,
)
from tests.trainer.test_plugin import whole_runs


class MixedBlock(Block):
    def __init__(self, width):
        super().__init__(width)
        self.up = Conv1D(2 * width, width)


class Mixed(Stack):
    """It has transposed weights, and a converted layer outside the blocks."""

    block_class = MixedBlock

    def __init__(self, width):
        super().__init__(width)
        self.embed = nn.Sequential(nn.Linear(3, width), nn.Linear(width, width))


def train_both_ways(rank, ranks, make_model, device="cpu", plugin=None, callbacks=list, **options):
    """Returns the report of the run with fp8 all-gather, after comparing it with one without."""
    runs = []
    for fp8 in (False, True):
        model, fsdp = make_model(), {"fp8_all_gather": fp8}
        trainer = sharded_trainer(
            ranks, device, plugin, fsdp=fsdp, callbacks=callbacks(), **options
        )
        trainer.fit(model, points(3, rank), points(1))
        runs.append((model.losses, whole_state(model), trainer.callback_metrics["loss"]))
        history = trainer.precision_plugin.state_dict().get("amax_history", {}).get("history")
        runs[-1] += (history,)
    assert all(map(math.isfinite, runs[0][0]))
    assert_equal(*runs)
    return trainer.precision_plugin.report


def every_recipe(rank, ranks, device, block_width):
    for plugin in (
        {"recipe": "tensorwise"},
        {"recipe": "delayed"},
        {"recipe": "tensorwise", "precision": "bf16-true", "power_of_two": True},
        {"recipe": "blockwise"},
    ):
        width = block_width if plugin["recipe"] == "blockwise" else 16
        if width:
            report = train_both_ways(rank, ranks, lambda w=width: Mixed(w), device, plugin)
            assert report.gathered_in_fp8 == report.converted != []


@whole_runs
def test_one_rank(device):
    on_ranks(every_recipe, 1, device, 144, world_size=1)


# With three ranks the shards of 16 rows are uneven, and with five the last is empty.
@pytest.mark.parametrize(("ranks", "block_width"), [(2, 256), (3, 384), (5, None)])
def test_several_ranks(ranks, block_width):
    on_ranks(every_recipe, ranks, "cpu", block_width, world_size=ranks)


def count_bytes(rank, recipe):
    wire = Wire()
    sharded_trainer(plugin={"recipe": recipe}, callbacks=[wire]).fit(Stack(256), points(1))
    return wire.sizes("gather"), wire.sizes("all_reduce", torch.int32)


@pytest.mark.parametrize(
    ("recipe", "scales"), [("tensorwise", 1), ("delayed", 1), ("blockwise", 8)]
)
def test_a_byte_for_each_element_and_one_collective_for_the_scales(recipe, scales):
    (gathers, scale_messages), _ = on_ranks(count_bytes, recipe)
    weights, in_fp32 = 2 * 256 * 512, 256 + 256 + 512
    # After the root, three blocks in forward and in backward. Each rank sends half.
    assert gathers[1:] == [(weights + 4 * in_fp32) // 2] * 6
    assert scale_messages == [4 * 6 * scales]


class HeldAfterForward(Callback):
    """What the allocator gave out in each forward and did not get back."""

    def __init__(self):
        self.bytes = []

    def on_train_batch_start(self, trainer, module, *_):
        module.zero_grad()
        self.profile = torch.profiler.profile(profile_memory=True)
        self.profile.start()

    def on_before_backward(self, *_):
        self.profile.stop()
        events = self.profile.profiler.kineto_results.events()
        self.bytes.append(sum(event.nbytes() for event in events if event.name() == "[memory]"))


def held_bytes(rank, backend):
    held = []
    for reshard in (True, False):
        model, meter = Stack(512), HeldAfterForward()
        for block in model.blocks if backend else ():
            block.compile(backend=backend)
        trainer = sharded_trainer(fsdp={"reshard_after_forward": reshard}, callbacks=[meter])
        trainer.fit(model, points(8))
        # The profiler misses a gather's buffer whenever gloo's thread is the one to free it.
        held.append(statistics.median(meter.bytes[1:]))
    return held


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_no_weight_is_held_after_forward(backend):
    one_weight_in_fp8 = 512 * 1024
    for resharded, kept in on_ranks(held_bytes, backend):
        assert 0 < resharded < one_weight_in_fp8 / 2
        assert 6 * one_weight_in_fp8 < kept - resharded < 6.1 * one_weight_in_fp8


def count_graphs(rank):
    graphs = []

    def make_model():
        torch.compiler.reset()
        graphs.append(0)

        def backend(graph, inputs):
            graphs[-1] += 1
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        model = Mixed(16)
        for block in model.blocks:
            block.compile(backend=backend)
        return model

    assert not train_both_ways(rank, 2, make_model).gathered_unchanged
    return graphs


def test_compiled_blocks_share_one_graph_for_training_and_one_for_validation():
    assert on_ranks(count_graphs)[0] == [2, 2]


def reasons(rank):
    tied, found = Stack(), []
    tied.blocks[0].up.weight = tied.blocks[1].up.weight
    for model, plugin in [
        (Stack(), {"recipe": "rowwise"}),
        (Stack(), {"high_precision": "grad_input"}),
        (Stack(128), {"recipe": "blockwise"}),
        (tied, {}),
    ]:
        trainer = sharded_trainer(plugin=plugin)
        trainer.fit(model, points(1))
        found.append(str(trainer.precision_plugin.report).partition("fp8 all-gather: ")[2])
    return found


def test_the_report_says_why_a_weight_travels_unchanged():
    rowwise, high_precision, unaligned, tied = on_ranks(reasons)[0]
    assert rowwise.startswith("0 of 6") and "'row' scales" in rowwise  # noqa: PT018
    assert high_precision.startswith("0 of 6") and "grad_input" in high_precision  # noqa: PT018
    assert unaligned.startswith("3 of 6") and "down (unaligned shards: 64" in unaligned  # noqa: PT018
    assert tied.startswith("4 of 6") and "(tied weight) and 1 more" in tied  # noqa: PT018


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        return 2 * grad * weight / weight.numel()


class Reading(Block):
    """It starts in its second step, after the layer has run."""

    is_reading = False

    def forward(self, x):
        x = super().forward(x).to(self.down.weight.dtype)
        return x * (1 + Square.apply(self.up.weight)) if self.is_reading else x


class ReadingLater(Stack):
    block_class = Reading

    def on_train_batch_end(self, *_):
        for block in self.blocks:
            block.is_reading = True


class CompiledReading(ReadingLater):
    def configure_model(self):
        for block in self.blocks:
            block.compile(backend="aot_eager")


def read_weights(rank, device):
    for model_class, recipe, callbacks in [
        (ReadingLater, "delayed", list),
        (ReadingLater, "tensorwise", lambda: [ActivationCheckpointing("selective")]),
        (ReadingLater, "tensorwise", lambda: [ActivationCheckpointing(num_layers=2)]),
        (CompiledReading, "tensorwise", list),
    ]:
        with pytest.warns(UserWarning, match="used directly"):
            report = train_both_ways(
                rank, ranks_on(device), model_class, device, {"recipe": recipe}, callbacks
            )
        assert list(report.gathered_unchanged) == [f"blocks.{i}.up" for i in range(3)]
        assert report.gathered_in_fp8 == [f"blocks.{i}.down" for i in range(3)]


@whole_runs
def test_code_that_reads_a_weight_gets_its_exact_values(device):
    on_ranks(read_weights, device, world_size=ranks_on(device))


class ReadingAlone(Mixed):
    def test_step(self, x):
        if self.global_rank == 0:
            with pytest.raises(RuntimeError, match=r"embed\.1 directly and the others do not"):
                self.embed[1].weight.norm()
        self.kept = self.embed[1].weight
        with pytest.raises(RuntimeError, match="Call the block around it"):
            self.blocks[0].down(x.new_ones(32))


def misuse(rank):
    rank_tools.PATIENCE_SECONDS, model = 0.2, ReadingAlone(16)
    sharded_trainer().test(model, points(1))
    with pytest.raises(RuntimeError, match="its values have gone"):
        model.kept.sum()


def test_a_weight_that_cannot_be_had_is_an_error():
    on_ranks(misuse)


def poison(rank, recipe, value):
    model = Stack(256)
    model.blocks[1].up.weight.data[-1, 0] = value  # on the last rank
    sharded_trainer(plugin={"recipe": recipe}).fit(model, points(1))
    return model.losses[0]


@pytest.mark.parametrize(("recipe", "value"), [("tensorwise", math.inf), ("blockwise", -math.nan)])
def test_a_weight_that_is_not_finite_reaches_the_loss(recipe, value):
    assert all(map(math.isnan, on_ranks(poison, recipe, value)))
