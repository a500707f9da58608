"""The plugin and the strategies in Fabric."""

import pickle
from pathlib import Path

import pytest
import torch
from lightning import Fabric

import lightning_fp8
from lightning_fp8 import Fp8Monitor, SharedMemoryCheckpointIO
from lightning_fp8.fabric import Fp8FSDPStrategy, Fp8Precision
from tests.support.loops import fabric_on, scramble, set_up, train
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, points
from tests.support.training import LanguageModel, batches


def resume(rank, folder, layout):
    ranks, path = 1 if rank is None else 2, Path(folder, "run.ckpt")
    data = list(batches(12 * ranks, rank or 0, ranks))

    def start(module):
        options = {"save_distributed_checkpoint": layout != "file"}
        strategy = "auto" if rank is None else Fp8FSDPStrategy(**options)
        io = SharedMemoryCheckpointIO() if layout == "background" else None
        fabric = fabric_on(ranks, strategy, io, recipe="delayed", keep_sensitive=0.2)
        model, optimizer = set_up(fabric, module)
        state = {"model": model, "optimizer": optimizer, "fp8": fabric.strategy.precision}
        return fabric, model, optimizer, state

    fabric, model, optimizer, state = start(LanguageModel())
    train(fabric, model, optimizer, data[:10])
    fabric.save(path, state | {"step": 10})
    unbroken = train(fabric, model, optimizer, data[10:])
    fabric.strategy.checkpoint_io.teardown()
    fabric, model, optimizer, state = start(scramble(LanguageModel()))
    assert fabric.load(path, state) == {"step": 10}
    assert train(fabric, model, optimizer, data[10:]) == unbroken


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    resume(None, tmp_path, "file")


@pytest.mark.parametrize("layout", ["file", "folder", "background"])
def test_so_is_a_sharded_one_and_its_weights_load_anywhere(layout, tmp_path):
    on_ranks(resume, tmp_path, layout)
    path = tmp_path / "run.ckpt"
    assert path.is_dir() == (layout != "file")
    state = torch.load(path if layout == "file" else lightning_fp8.consolidate(path))
    LanguageModel().load_state_dict(state["model"])


class Scaled(Stack):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return super().forward(x) * self.temperature

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01)  # which starts with a state


def untidy_loop(rank, strategy):
    """Two forwards to a backward, accumulation, clipping, evaluation and a monitor."""
    fabric, monitor, seen = fabric_on(2, strategy), Fp8Monitor(2), []
    model, optimizer = set_up(fabric, Scaled())
    for step, x in enumerate(points(4, rank)):
        with monitor.watching(model, step) as metrics:
            fabric.backward((model(x) - model(x.flip(0))).square().mean())
        fabric.backward(model(x).mean())
        seen += len(metrics), fabric.clip_gradients(model, optimizer, max_norm=0.1).item()
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode():
            seen.append(model(x).sum().item())
    return seen


def test_an_untidy_loop_trains_sharded_as_it_does_replicated():
    replicated, sharded = (on_ranks(untidy_loop, name) for name in ("ddp", "fp8_fsdp"))
    assert sharded[1][::3] == [72, 0, 72, 0]
    assert sharded[1] == pytest.approx(replicated[1], rel=1e-4)


def sharded_extras(rank):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="fp8_fsdp", precision="bf16-true")
    fabric.launch()
    with fabric.init_module(empty_init=True):
        module = Stack()
    assert module.head.weight.is_meta
    model = fabric.setup_module(module)
    with pytest.raises(ValueError, match="not the sharded model's"):
        fabric.setup_optimizers(Stack().configure_optimizers())
    optimizer = fabric.setup_optimizers(module.configure_optimizers())
    x, losses = next(iter(points(1, rank))), []
    for _ in range(5):
        fabric.backward(loss := model(x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with fabric.strategy.gathered(), torch.no_grad():
        if rank == 0:
            losses.append(model(x).square().mean().item())
    return losses, module.head.weight.dtype, fabric.strategy.precision.report.gathered_in_fp8


def test_the_strategy_alone_from_the_meta_device():
    (losses, dtype, gathered), _ = on_ranks(sharded_extras)
    assert losses[5] < losses[0]
    assert (dtype, len(gathered)) == (torch.bfloat16, 6)


def test_a_model_with_no_gradient_does_not_wait_for_its_audit_for_ever():
    fabric = fabric_on(keep_sensitive=0.2)
    teacher = fabric.setup_module(LanguageModel().requires_grad_(False))
    train(fabric, *set_up(fabric), batches(8))
    teacher(next(iter(batches())))
    assert len(fabric.strategy.precision.report.converted) == 14


def test_where_there_is_a_gpu_the_conversion_waits_for_the_models_device(monkeypatch):
    expected = train(fabric := fabric_on(), *set_up(fabric), batches(2))
    with monkeypatch.context() as patch:
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        model, optimizer = set_up(fabric := fabric_on())
    assert not fabric.strategy.precision.run.models
    assert train(fabric, model, optimizer, batches(2)) == expected


def test_the_audit_can_end_among_pending_graphs_and_before_an_evaluation():
    fabric, module = fabric_on(recipe="delayed", keep_sensitive=0.2), LanguageModel()
    module.net.gradient_checkpointing_enable()
    model, optimizer = set_up(fabric, module)
    for _ in range(3):
        for loss in [model(tokens) for tokens in batches(3)]:
            fabric.backward(loss)
    with torch.inference_mode():
        model(next(iter(batches())))
    train(fabric, model, optimizer, batches(2))
    assert fabric.strategy.precision.report.history.state_dict()["history"].any()
    assert pickle.loads(pickle.dumps(fabric.strategy.precision)).options.keep_sensitive == 0.2


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="matches no linear layer"):
        train(fabric := fabric_on(skip="nothing"), *set_up(fabric), batches(1))
    with pytest.raises(ValueError, match=r"from lightning_fp8\.fabric"):
        Fabric(accelerator="cpu", strategy="fp8_fsdp", plugins=[lightning_fp8.Fp8Precision()])
    with pytest.raises(RuntimeError, match="Set the model up first"):
        Fp8Precision().load_state_dict({"version": 1, "models": [{"sensitive": {}}]})
    with pytest.raises(ValueError, match="Upgrade lightning_fp8"):
        Fp8Precision().load_state_dict({"version": 2})
