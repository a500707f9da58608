"""fp16 gradients on real processes, on a bare DDP model and under the strategy."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

from lightning_fp8 import Fp8Precision, Fp16DDPStrategy, register_fp16_hook
from lightning_fp8.comm.fp16_gradients import scales_for, summable_bound
from tests.support.helpers import assert_equal, decibels
from tests.support.ranks import on_ranks
from tests.support.training import (
    LanguageModel,
    Regression,
    batches,
    quiet_trainer,
    regression_batches,
)
from tests.support.writers import run_script

SIZES = [1000, 333, 1, 5000]
FP32_MAX = torch.finfo(torch.float32).max


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, sizes=SIZES, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, gradients):
        return sum((weight * g).sum() for weight, g in zip(self.weights, gradients, strict=True))


def averager(scale, compiled=False, module=None, **options):
    model = DistributedDataParallel(module or Given(), **options)
    register_fp16_hook(model, scale)
    run = torch.compile(model, backend="aot_eager") if compiled else model

    def average(gradients):
        model.zero_grad()
        run(gradients).backward()
        return [weight.grad.clone() for weight in model.parameters()]

    return average


def random_gradients(rank, magnitudes):
    generator = torch.Generator().manual_seed(rank)
    return [
        m * (torch.randn(n, generator=generator) + 0.5)
        for n, m in zip(SIZES, magnitudes, strict=True)
    ]


def check_bare_hook(rank, world_size):
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    jumps = [[1e5, 1e-9, 1, 1e-20], [1e9, 1e-13, 1, 1e30], [1e5, 1e-9, 1e-4, 1]]
    for scale, options in [(True, {}), (True, {"bucket_cap_mb": 0.001}), (False, {})]:
        for compiled in (False, True)[: 1 + (world_size == 2)]:
            average = averager(scale, compiled, **options)
            for magnitudes in jumps if scale else [[1, 10, 1, 0.1]]:
                every = [random_gradients(other, magnitudes) for other in range(world_size)]
                for got, parts in zip(average(every[rank]), zip(*every, strict=True), strict=True):
                    assert decibels(got, torch.stack(parts).double().mean(0)) > 54  # 0.2%

            for huge in (1e5, -FP32_MAX):
                got = torch.cat(average([torch.full((size,), huge) for size in SIZES]))
                expected = huge if scale else math.copysign(65504, huge)
                torch.testing.assert_close(got, torch.full_like(got, expected), rtol=0.004, atol=0)

            for bad in (math.inf, -math.inf, math.nan):
                gradients = [torch.ones(size) for size in SIZES]
                gradients[1][7] = bad if rank == world_size - 1 else 1
                got = average(gradients)
                assert not got.pop(1)[7].isfinite()
                assert torch.cat(got).isfinite().all()
            assert not torch.cat(average([torch.zeros(size) for size in SIZES])).any()


@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_gradients_of_any_size_arrive_and_real_infs_do_too(world_size):
    on_ranks(check_bare_hook, world_size, world_size=world_size)


def test_no_order_of_summing_can_overflow():
    for world_size in (*range(1, 70), 1000, 2047, 2048, 5000):
        largest = torch.tensor([2.0 - 2**-23])
        for term in (summable_bound(world_size), largest * scales_for(largest, world_size)):
            term = torch.as_tensor(term).half()
            ring, tree = term * 0, term.expand(world_size)
            for _ in range(world_size):
                ring += term
            while len(tree) > 1:
                tree = nn.functional.pad(tree, (0, len(tree) % 2)).view(-1, 2).sum(1)
            assert ring.isfinite()
            assert tree.isfinite()
            assert tree > 2**13


def bytes_on_the_wire(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    sent, all_reduce, results = [], dist.all_reduce, []
    dist.all_reduce = lambda tensor, *a, **k: (
        sent.append(tensor.nbytes) or all_reduce(tensor, *a, **k)
    )
    for scale, dtype in [(False, torch.float32), (True, torch.float32), (True, torch.bfloat16)]:
        average = averager(scale, module=Given([50_000] * 2, dtype))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = average([torch.full((50_000,), rank + 1e5, dtype=dtype)] * 2)
        results.append(
            (sent.copy(), [str(warning.message) for warning in caught], got[0][0].item())
        )
        sent.clear()
    return results


def test_sends_half_the_bytes_and_leaves_16_bit_buckets_alone():
    plain, scaled, bf16 = on_ranks(bytes_on_the_wire)[0]
    assert plain[0] == [200_000]
    assert scaled[0] == [2 * 4, 200_000]
    assert (bf16[0], bf16[2]) == ([200_000], torch.tensor(1e5).bfloat16().item())
    assert any("torch.bfloat16 ones go unchanged" in message for message in bf16[1])


def allocated_by_hook(rank, scale):
    dist.init_process_group("gloo", rank=0, world_size=1)
    totals = []
    for hooked in (False, True):
        model = DistributedDataParallel(Given([100_000]))
        if hooked:
            register_fp16_hook(model, scale)
        loss = model([torch.full((100_000,), 1e9)])
        with profile(profile_memory=True) as run:
            loss.backward()
        totals.append(sum(max(0, event.self_cpu_memory_usage) for event in run.events()))
    return totals[1] - totals[0]


@pytest.mark.parametrize("scale", [False, True])
def test_scratch_is_half_the_bucket(scale):
    assert abs(on_ranks(allocated_by_hook, scale, world_size=1)[0] - 200_000) < 1000


def average_sparse(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    embedding = nn.Embedding(2, 1, sparse=True)
    model = DistributedDataParallel(embedding)
    register_fp16_hook(model)
    model(torch.tensor([rank])).sum().backward()
    assert embedding.weight.grad.to_dense().tolist() == [[0.5], [0.5]]


def test_sparse_gradients_are_averaged_unchanged():
    on_ranks(average_sparse)


class WithUnusedLayer(LanguageModel):
    def __init__(self):
        super().__init__(optimizer="SGD", lr=0.1)
        self.unused = nn.Linear(2, 2)


def fit_both_ways(rank):
    updates = []
    for precision in ("fp8", "32-true"):
        for strategy in ("ddp", "ddp_fp16"):
            model = WithUnusedLayer()
            before = nn.utils.parameters_to_vector(model.parameters())
            options = {"plugins": [Fp8Precision()]} if precision == "fp8" else {}
            name = f"{strategy}_find_unused_parameters_true"
            trainer = quiet_trainer(strategy=name, devices=2, accumulate_grad_batches=2, **options)
            trainer.fit(model, batches(4, rank, 2))
            trainer.validate(model, batches(2, rank, 2), verbose=False)
            assert model.unused.weight.grad is None
            updates.append((nn.utils.parameters_to_vector(model.parameters()) - before).detach())
    return updates


def test_the_strategy_trains_like_ddp():
    first, second = on_ranks(fit_both_ways)
    assert_equal(first, second)
    for plain, ours in (first[:2], first[2:]):
        assert 54 < decibels(ours, plain) < 100  # and not equal, so the hook ran


def fit_with_a_loss_scaler(rank, scale):
    with pytest.warns() as caught:
        final_scale = fit_and_overflow(rank, scale)
    assert any("scaler does not see" in str(each.message) for each in caught) != scale
    return final_scale


def fit_and_overflow(rank, scale):
    from lightning.pytorch.plugins import MixedPrecision

    class Overflowing(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * (math.inf if rank else 1)

    scaler, model = torch.amp.GradScaler("cpu", init_scale=8), Overflowing()
    plugins, strategy = [MixedPrecision("16-mixed", "cpu", scaler)], Fp16DDPStrategy(scale=scale)
    quiet_trainer(plugins=plugins, strategy=strategy, devices=2).fit(model, regression_batches(2))
    assert_equal(model.net[0].weight, Regression().net[0].weight)
    return scaler.get_scale()


@pytest.mark.parametrize("scale", [False, True])
def test_a_loss_scaler_skips_the_step_on_every_rank(scale):
    assert on_ranks(fit_with_a_loss_scaler, scale) == [2, 2]


def test_the_notebook_form_runs_in_an_interactive_session(tmp_path):
    code = """
        import sys
        sys.ps1 = ">>> "
        import lightning_fp8
        from lightning import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel

        model = BoringModel()
        before = model.layer.weight.clone()
        Trainer(accelerator="cpu", devices=2, strategy="ddp_fp16_notebook", max_steps=2).fit(model)
        assert not model.layer.weight.equal(before)
    """
    run = run_script(code, tmp_path)
    assert run.returncode == 0, run.stderr


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="scale must be True or False"):
        Fp16DDPStrategy(scale=1024.0)
    with pytest.raises(ValueError, match="Leave out ddp_comm_hook"):
        Fp16DDPStrategy(ddp_comm_hook=print)
