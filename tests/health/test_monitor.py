"""`Fp8Monitor` reports what the casts did, and changes nothing."""

import contextlib
import copy
import csv
import warnings
from collections import Counter

import pytest
import torch
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_fp8 import ActivationCheckpointing, Fp8Monitor, Fp8Precision, convert
from lightning_fp8.health import statistics
from lightning_fp8.health.keeping import AUDITED_BATCHES
from lightning_fp8.health.monitor import Monitor
from lightning_fp8.kernels import ops
from tests.support.families import small_model
from tests.support.helpers import decibels
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, points
from tests.support.training import LanguageModel, batches, quiet_trainer


def fit(model, data, every=1, fp8=None, callbacks=(), **options):
    monitor, plugin = Fp8Monitor(every), Fp8Precision(min_width=0, **fp8 or {})
    quiet_trainer(plugins=[plugin], callbacks=[monitor, *callbacks], **options).fit(model, data)
    return monitor.latest


def measured(model, step):
    monitor = Monitor(1, 0, 1)
    monitor.start_batch(model, 0)
    step()
    return monitor.end_batch(next(model.parameters()).device)


def flat(figures):
    return {
        (name, operand, key): value
        for name, operands in figures.items()
        for operand, found in operands.items()
        for key, value in found.items()
    }


def cast_through_fp8(x, height, width):
    """Written apart from the package's own casts."""
    out = torch.empty_like(x)
    for row in range(0, x.shape[0], height):
        for col in range(0, x.shape[1], width):
            block = x[at := (slice(row, row + height), slice(col, col + width))]
            scale = 448 / block.abs().max()
            out[at] = (block * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale
    return out


@pytest.mark.parametrize("is_first_layer", [False, True])
def test_the_figures_are_those_of_the_casts(device, recipe, is_first_layer):
    layer = torch.nn.Linear(160, 144).to(device)
    x, grad = (torch.randn(150, n, device=device).mul(4).exp() for n in (160, 144))
    convert(layer, recipe, min_width=0)
    x.requires_grad_(not is_first_layer)
    figures = measured(layer, lambda: layer(x).backward(grad))[""]
    blocks = {"rowwise": [(1, 999)] * 3, "blockwise": [(1, 128), (128, 128), (1, 128)]}
    operands = {"input": x, "weight": layer.weight, "grad": grad.T if is_first_layer else grad}
    sizes = blocks.get(recipe, [(999, 999)] * 3)
    for (name, true), block in zip(operands.items(), sizes, strict=True):
        rounded = cast_through_fp8(true := true.detach(), *block)
        expected = {
            "amax": true.abs().max().item(),
            "flushed": (rounded == 0).float().mean().item(),
            "saturated": 0,
            "snr_db": decibels(rounded, true),
        }
        assert figures[name] == pytest.approx(expected, rel=1e-3)
    assert figures["input"]["flushed"] > 0.1


def test_a_large_tensor_is_sampled_but_its_amax_is_exact(monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE_ELEMENTS", 64 * 32)
    monkeypatch.setattr(statistics, "_CHUNK_ELEMENTS", 100 * 32)
    x = torch.ones(64, 64, 32)  # a quarter of each sequence is small, and so is flushed
    x[:, :16], x[-1, -1, 0] = 1e-9, -5
    x = x.flatten(0, 1)
    stale = torch.tensor([0.5])
    layouts = ops.cast(x, stale, torch.float8_e4m3fn, "tensor", False, True, False, None, True)
    tally = statistics.tally(x.__getitem__, x.shape, layouts, "tensor").tolist()
    assert tally[:2] == [5, 64 * 32]
    figures = statistics.figures(tally)
    assert (figures["flushed"], figures["saturated"]) == (0.25, 0.75)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_fused_casts_are_seen_as_unfused_ones_are(family, recipe):
    model, tokens, figures = small_model(family), torch.randint(96, (4, 32)), []
    for fuse in (True, False):
        report = convert(model, recipe, fuse=fuse)
        assert bool(report.fused) == fuse
        figures.append(flat(measured(model, lambda: model(tokens, labels=tokens).loss.backward())))
        assert len(figures[-1]) == len(report.converted) * 3 * 4
    # The two round differently, so a few of the smallest gradients flush in one alone.
    assert figures[0] == pytest.approx(figures[1], rel=0.05, abs=5e-3)


@pytest.mark.parametrize("granularity", ["full", "selective"])
@pytest.mark.filterwarnings("error:.*not fused")
def test_it_changes_no_number_and_recomputation_changes_no_figure(granularity):
    plain, watched, recomputed = LanguageModel(), LanguageModel(), LanguageModel()
    quiet_trainer(plugins=[Fp8Precision("delayed")]).fit(plain, batches())
    figures = fit(watched, batches(), fp8={"recipe": "delayed"})
    callbacks = [ActivationCheckpointing(granularity)]
    assert fit(recomputed, batches(), fp8={"recipe": "delayed"}, callbacks=callbacks) == figures
    assert plain.losses == watched.losses == recomputed.losses


def test_it_logs_every_n_steps_and_a_copy_of_the_model_leaves_it_behind(tmp_path):
    class Copier(Callback):
        def on_before_backward(self, trainer, model, loss):
            assert copy.deepcopy(model.net).model.layers[0].mlp.up_proj.fp8_probe is None

    options = {"logger": CSVLogger(tmp_path, version=0), "accumulate_grad_batches": 2}
    latest = fit(LanguageModel(), batches(14), 3, callbacks=[Copier()], **options)
    with open(tmp_path / "lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["0", "3", "6"]
    name = "net.model.layers.1.mlp.gate_proj"
    assert float(rows[-1][f"fp8/{name}/grad_snr_db"]) == latest[name]["grad"]["snr_db"] > 30


def test_other_steps_only_gather_the_scales():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1][func.__name__.partition(".")[0]] += 1
            return func(*args, **kwargs or {})

    model, tokens, monitor = LanguageModel(), next(iter(batches())), Monitor(100, 20, 0.5)
    convert(model)
    counts = []
    for step in range(4):
        counts.append(Counter())
        with Operators():
            monitor.start_batch(model, step) if step < 3 else monitor.stop()
            model(tokens).backward()
            step < 3 and monitor.end_batch(torch.device("cpu"))
    assert counts[2] - counts[3] == {"_foreach_norm": 1, "stack": 1, "empty": 1}


def test_it_measures_compiled_blocks_and_costs_no_graph():
    counts = []
    for watched in (False, True):
        torch.compiler.reset()
        model, counter = LanguageModel(), CompileCounterWithBackend("aot_eager")
        model.net.model.layers[0].compile(backend=counter, fullgraph=True)
        monitor = Fp8Monitor(2)
        quiet_trainer(plugins=[Fp8Precision()], callbacks=[monitor] * watched).fit(model, batches())
        counts.append(counter.frame_count)
    assert counts == [1, 1]
    assert len(flat(monitor.latest)) == 14 * 3 * 4


def test_it_starts_when_the_audit_ends():
    figures = fit(LanguageModel(), batches(AUDITED_BATCHES + 2), 100, {"keep_sensitive": 0.2})
    assert 0 < len(figures) < 14


def figures_on_rank(rank, strategy, recipe):
    return flat(
        fit(Stack(256), points(1, rank), fp8={"recipe": recipe}, devices=2, strategy=strategy)
    )


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.filterwarnings("error:.*used directly")
def test_ranks_report_together_and_sharding_changes_no_figure(recipe):
    replicated, sharded = (on_ranks(figures_on_rank, name, recipe) for name in ("ddp", "fp8_fsdp"))
    assert sharded[0] == sharded[1] == pytest.approx(replicated[0], rel=1e-6)
    alone = [flat(fit(Stack(256), points(1, rank), fp8={"recipe": recipe})) for rank in range(2)]
    for key in (key for key in sharded[0] if key[2] == "amax"):
        assert sharded[0][key] == max(figures[key] for figures in alone)


def monitor_warnings(model, data, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, data, **options)
    return [str(w.message) for w in caught if w.filename.endswith("health/monitor.py")]


def test_it_warns_once_of_a_layer_that_goes_bad():
    class Outlier(Stack):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.blocks[1].up.weight.data[0] *= 1e-9
                self.blocks[1].up.weight.data[1:, 0] = 0
                self.blocks[1].norm.bias.data[0] = 1e7

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    assert not monitor_warnings(Outlier(), points(2))
    (message,) = monitor_warnings(Outlier(), points(5))
    assert "the input of blocks.1.up: 94% of its values flush to zero" in message
    assert message.endswith("""Try recipe="rowwise" or skip=['blocks.1.up'].""")


FAULTS = {
    "weight": "step 2 is in the weight of blocks.1.down.",
    "output": "input of blocks.2.up. The last layer with finite operands was blocks.1.down",
    "gradient": "reaches blocks.1.down. The last layer with finite operands was blocks.2.up",
    "batch": "step 2 is in the input of blocks.0.up. No cast was seen before it",
    "loss": "blocks.2.down. Forward was finite up to blocks.2.down, so look at the head",
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("every", "steps"), [(1, 5), (100, 5), (100, 3)])
def test_it_names_where_a_non_finite_value_began_on_any_step(fault, every, steps, recipe):
    class Faulty(Stack):
        def training_step(self, x, batch_idx):
            if batch_idx != 2:
                return super().training_step(x)
            down = self.blocks[1].down
            if fault == "weight":
                down.weight.data[3, 4] = torch.inf
            elif fault == "output":
                down.register_forward_hook(lambda *call: call[2] * torch.inf)
            elif fault == "gradient":
                down.register_full_backward_pre_hook(lambda _, grads: (grads[0] * torch.nan,))
            loss = super().training_step(x * (torch.nan if fault == "batch" else 1))
            return loss * (torch.inf if fault == "loss" else 1)

    (message,) = monitor_warnings(Faulty(), points(steps), every=every, fp8={"recipe": recipe})
    assert FAULTS[fault] in message


def test_settings_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="every_n_steps must be"):
        Fp8Monitor(0)
    with pytest.raises(ValueError, match="no layer runs in fp8"):
        quiet_trainer(callbacks=[Fp8Monitor()]).fit(Stack(), points())
    with pytest.raises(ValueError, match="A second Fp8Monitor"):
        fit(Stack(), points(), callbacks=[Fp8Monitor(5)])


def test_a_fault_in_one_branch_is_named_at_once_in_a_plain_loop():
    model, monitor, x = Stack(), Fp8Monitor(), torch.randn(4, 16)
    convert(model.blocks[:2])
    with monitor.watching(model, 0):
        (model.blocks[0](x) + model.blocks[1](x)).sum().backward()
    expected = pytest.warns(UserWarning, match="step 1 is in the input of blocks.1.up")
    with expected, monitor.watching(model, 1):
        (model.blocks[0](x) + model.blocks[1](x * torch.nan)).sum().backward()


@pytest.mark.filterwarnings("error:.*inf or NaN")
def test_the_padding_of_block_scales_is_no_fault(device):
    layer = torch.nn.Linear(128, 16).to(device)
    convert(layer, "blockwise", min_width=0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new memory with NaN
    try:
        figures = measured(layer, lambda: layer(torch.ones(4, 128, device=device)).sum().backward())
    finally:
        torch.use_deterministic_algorithms(False)
    assert figures[""]["input"]["amax"] == 1


def weight_fault_on_rank(rank):
    class Faulty(Stack):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1 and rank == 1:
                self.blocks[1].down.weight.data.to_local()[0, 0] = torch.inf

    return monitor_warnings(Faulty(), points(), every=100, devices=2, strategy="fp8_fsdp")


def test_a_sharded_weight_is_named_too():
    assert on_ranks(weight_fault_on_rank)[0] == [
        "Rank 0: The first inf or NaN of step 1 is in the weight of blocks.1.down."
    ]


def test_an_exception_does_not_move_the_schedule_on_which_ranks_meet():
    model, monitor, counts = Stack(), Fp8Monitor(3), []
    convert(model)
    for step, x in enumerate(points(4)):
        with contextlib.suppress(MemoryError), monitor.watching(model, step) as metrics:
            model(x).sum().backward()
            if step == 1:
                raise MemoryError
        counts.append(len(metrics))
    assert counts == [72, 0, 0, 72]
    with pytest.raises(ValueError, match="watches one model"), monitor.watching(Stack(), 4):
        pass
