"""Every way out of a run waits for the writes, under each kind of strategy."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from lightning import Callback, Fabric
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner

from lightning_fp8 import CheckpointError, Fp8Precision, SharedMemoryCheckpointIO
from lightning_fp8.checkpoint import copies, staging
from lightning_fp8.plugins import checkpoint_io
from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.training import (
    LanguageModel,
    Regression,
    batches,
    quiet_trainer,
    regression_batches,
)
from tests.support.writers import SlowDisk, run_script


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


def saving_trainer(folder, plugins, *callbacks, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    options |= {"callbacks": [*callbacks, saver], "enable_checkpointing": True}
    return quiet_trainer(plugins=plugins, **options)


@pytest.fixture
def _signal_handlers():
    """Lightning leaves Ctrl-C ignored after an interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("_signal_handlers")
@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.default_int_handler(signal.SIGINT, None), SystemExit),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
    ids=["exception", "ctrl-c", "sigterm"],
)
def test_an_interrupted_run_waits(slow_disk, io, tmp_path, action, raised):
    trainer = saving_trainer(tmp_path, [io], AtStep(2, action), OnExceptionCheckpoint(tmp_path))
    with pytest.raises(raised):
        trainer.fit(Regression(), regression_batches(9))
    assert sorted(os.listdir(tmp_path)) == ["on_exception.ckpt", "step=2.ckpt"]
    saving_trainer(tmp_path / "again", [io]).fit(Regression(), regression_batches())
    assert os.listdir(tmp_path / "again") == ["step=2.ckpt"]


def test_a_slurm_requeue_comes_after_the_writes(slow_disk, io, tmp_path, monkeypatch):
    scontrol, run = tmp_path / "scontrol", tmp_path / "run"
    scontrol.write_text(f"#!/bin/sh\nls '{run}' > '{tmp_path}/seen'\n")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    requeue = AtStep(2, lambda: signal.raise_signal(signal.SIGUSR1))
    trainer = saving_trainer(run, [io, SLURMEnvironment()], requeue, default_root_dir=run)
    trainer.fit(Regression(), regression_batches())
    assert (tmp_path / "seen").read_text().split() == ["hpc_ckpt_1.ckpt", "step=2.ckpt"]


def test_a_failure_stops_the_run_at_the_next_batch_and_spares_the_last_save(
    slow_disk, io, tmp_path
):
    (tmp_path / "step=2.ckpt").mkdir()
    model, rescue = Regression(), OnExceptionCheckpoint(tmp_path)
    trainer = saving_trainer(tmp_path, [io], AtStep(2, io.checkpointer.drain), rescue)
    trainer.checkpoint_callbacks[-1]._enable_version_counter = False
    with pytest.raises(CheckpointError, match=r"step=2\.ckpt: IsADirectoryError"):
        trainer.fit(model, regression_batches(9))
    assert model.steps_run == 3
    assert torch.load(rescue.ckpt_path)["global_step"] == 3


def test_the_arena_is_made_ahead_of_the_first_save(io, tmp_path, monkeypatch):
    made, arena = [], staging.Arena
    monkeypatch.setattr(
        staging, "Arena", lambda size: made.append(threading.current_thread()) or arena(size)
    )
    saving_trainer(tmp_path, [io]).fit(Regression(200_000), regression_batches(4))
    assert len(made) == 1
    assert made != [threading.main_thread()]


def test_the_tuner_and_trainers_without_the_plugin_are_undisturbed(slow_disk, io, tmp_path):
    model, trainer = Regression(), saving_trainer(tmp_path, [io], default_root_dir=tmp_path)
    model.lr = 0.1
    Tuner(trainer).lr_find(model, regression_batches(20), num_training=15, update_attr=False)
    assert_equal(model.state_dict(), Regression().state_dict())
    saving_trainer(tmp_path, []).fit(model, regression_batches())
    assert os.listdir(tmp_path) == ["step=2.ckpt"]


def test_without_its_callback_the_plugin_is_synchronous(slow_disk, io, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.fabric.utilities.registry.entry_points", lambda **_: [])
    monkeypatch.setattr(checkpoint_io, "entry_points", lambda **_: [])
    read = AtStep(2, lambda: torch.load(tmp_path / "step=2.ckpt"))
    with pytest.warns(UserWarning, match="not installed"):
        saving_trainer(tmp_path, [io], read).fit(Regression(), regression_batches())


def fit_on_ranks(rank, folder, strategy):
    disk = SlowDisk(pytest.MonkeyPatch())

    class Model(LanguageModel):
        def on_train_end(self):
            self.last = torch.load(folder / "step=4.ckpt")["state_dict"]

    plugins = [Fp8Precision("delayed"), SharedMemoryCheckpointIO()]
    trainer, model = saving_trainer(folder, plugins, strategy=strategy, devices=2), Model()
    trainer.fit(model, batches(8, rank, 2))
    trainer.save_checkpoint(folder / "end.ckpt")
    assert_equal(model.last, torch.load(folder / "end.ckpt")["state_dict"])
    dist.barrier()
    return disk.waits


@pytest.mark.parametrize("strategy", ["ddp", "fp8_fsdp"])
def test_every_rank_finds_the_file_at_the_end(tmp_path, strategy):
    waits = on_ranks(fit_on_ranks, tmp_path, strategy)
    assert waits[0] > waits[1] == 0


def save_and_load_with_fabric(rank, path):
    io = SharedMemoryCheckpointIO()
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[io])
    fabric.launch()
    loaded = []
    for step in range(2):
        if rank == 0:
            writer = io.checkpointer._queue.start_writer()[0]
            writer.send_signal(signal.SIGSTOP)
            threading.Timer(0.5, writer.send_signal, [signal.SIGCONT]).start()
        fabric.save(path, {"step": step})
        loaded.append(fabric.load(path)["step"])
    return loaded


def test_a_load_on_another_rank_sees_the_save(tmp_path):
    assert on_ranks(save_and_load_with_fabric, tmp_path / "a.ckpt") == [[0, 1]] * 2


def test_lazy_sparse_and_unsaved_tensors_take_no_room(io, tmp_path, monkeypatch):
    model, sizes = Regression(), []
    model.unused = torch.nn.LazyLinear(3)
    model.register_buffer("sparse", torch.eye(999).to_sparse())
    model.register_buffer("unsaved", torch.eye(999), persistent=False)
    monkeypatch.setattr(io.checkpointer, "prepare", lambda size, _: sizes.append(size))
    saving_trainer(tmp_path, [io], max_steps=1).fit(model, regression_batches())
    assert sizes == [3 * 88 * 4 + 4 * 4 + 16 * 4 + 8]


def test_overlap_is_held_for_stochastic_weight_averaging(tmp_path, monkeypatch):
    LateCopies(monkeypatch)
    plugins, averaging = [SharedMemoryCheckpointIO(overlap=True)], StochasticWeightAveraging(0.1, 1)
    trainer = saving_trainer(tmp_path, plugins, averaging, max_epochs=2)
    trainer.fit(Regression(), regression_batches(2))
    assert sorted(os.listdir(tmp_path)) == ["step=2.ckpt", "step=4.ckpt"]


def test_the_notebook_strategy_hands_its_weights_back(tmp_path):
    code = """
        import torch
        from lightning import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning_fp8 import SharedMemoryCheckpointIO

        io, model = SharedMemoryCheckpointIO(), BoringModel()
        io.save_checkpoint({}, "before.ckpt")
        options = dict(accelerator="cpu", devices=2, max_epochs=2, limit_train_batches=2)
        trainer = Trainer(plugins=[io], strategy="ddp_notebook", **options)
        trainer.fit(model)
        best = BoringModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        assert torch.equal(best.layer.weight, model.layer.weight)
    """
    run = run_script(code, tmp_path)
    assert run.returncode == 0, run.stderr


class LateCopies:
    """Overlapped copies from a CPU start only when something waits for them."""

    def __init__(self, monkeypatch):
        self.go, self.bytes = threading.Event(), []
        copy, hold = copies._copy, copies.Copy.hold

        def late_copy(arena, moves, device):
            if moves and threading.current_thread() is not threading.main_thread():
                assert self.go.wait(60)
                self.go.clear()
                self.bytes.append(sum(source.nbytes() for source, _ in moves))
            copy(arena, moves, device)

        def start_and_hold(work):
            if not work._host_copied.is_set():
                self.go.set()
            hold(work)

        monkeypatch.setattr(copies, "_copy", late_copy)
        monkeypatch.setattr(copies.Copy, "hold", start_and_hold)


@pytest.mark.routes("emulated", "cuda")
def test_overlap_holds_back_the_step_and_gives_the_same_files(device, tmp_path, monkeypatch):
    late, seen = LateCopies(monkeypatch), []

    class Watch(Callback):
        def on_after_backward(self, *_):
            seen.append(len(late.bytes))

    for name, plugins in [("ours", [SharedMemoryCheckpointIO(overlap=True)]), ("stock", [])]:
        trainer = saving_trainer(tmp_path / name, plugins, Watch(), device=device)
        trainer.fit(Regression(), regression_batches(5))
    if device == "cpu":
        assert seen[:5] == [0, 0, 0, 1, 1]
        assert late.bytes == [3 * 88 * 4 + 4 * 4] * 2  # no buffer is among them
    for name in ("step=2.ckpt", "step=4.ckpt"):
        ours, stock = (torch.load(tmp_path / folder / name) for folder in ("ours", "stock"))
        assert_equal(ours["state_dict"], stock["state_dict"])
        assert_equal(ours["optimizer_states"][0]["state"], stock["optimizer_states"][0]["state"])


def test_overlap_refuses_to_write_a_torn_checkpoint(tmp_path, monkeypatch):
    late, model = LateCopies(monkeypatch), Regression()
    clamp = AtStep(2, lambda: (model.net[0].weight.detach().clamp_(0), late.go.set()))
    trainer = saving_trainer(tmp_path, [SharedMemoryCheckpointIO(overlap=True)], clamp)
    with pytest.raises(CheckpointError, match=r"step=2\.ckpt.*changed outside.*overlap=True"):
        trainer.fit(model, regression_batches())
    assert not os.listdir(tmp_path)


def test_overlap_refuses_manual_optimisation(tmp_path):
    model = Regression()
    model.automatic_optimization = False
    trainer = saving_trainer(tmp_path, [SharedMemoryCheckpointIO(overlap=True)])
    with pytest.raises(ValueError, match="Leave overlap out"):
        trainer.fit(model, regression_batches())
