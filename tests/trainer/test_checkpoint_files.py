"""With `ModelCheckpoint`, the asynchronous plugin leaves what the synchronous one leaves."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger

from lightning_fp8 import CheckpointError, SharedMemoryCheckpointIO
from lightning_fp8.checkpoint.jobs import Job
from tests.support.helpers import assert_equal
from tests.support.training import Regression, quiet_trainer, regression_batches
from tests.support.writers import count_staged_bytes, writers

STEPS = {"every_n_train_steps": 2}
TOP_2 = {"monitor": "loss", "save_top_k": 2}
# Each case lists the options of its checkpoint callbacks, which share a folder.
CASES = {
    "default": [{}],
    "all": [STEPS | {"save_top_k": -1, "save_last": True}],
    "none but last": [STEPS | {"save_top_k": 0, "save_last": True}],
    "top 2": [STEPS | TOP_2 | {"save_last": True}],
    "after validation": [{"monitor": "score", "save_on_train_epoch_end": False, "filename": "a"}],
    "link": [STEPS | {"save_last": "link"}],
    "link at epoch end": [{"save_last": "link"}],
    "link to top 2": [STEPS | TOP_2 | {"save_last": "link"}],
    "link to a fixed name": [STEPS | TOP_2 | {"save_last": "link", "filename": "best"}],
    "fixed name": [STEPS | {"filename": "model"}],
    "fixed name, all": [STEPS | {"filename": "model", "save_top_k": -1}],
    "fixed name, top 2": [STEPS | TOP_2 | {"filename": "best", "save_last": True}],
    "fixed name, no counter": [STEPS | TOP_2 | {"filename": "a", "enable_version_counter": False}],
    "named last": [STEPS | {"filename": "last", "save_last": True}],
    "names recur": [{"every_n_train_steps": 1, "filename": "{loss:.0f}/{epoch}"} | TOP_2],
    "timed": [{"train_time_interval": timedelta(0), "filename": "{epoch}", "save_top_k": -1}],
    "two, same names": [TOP_2 | {"save_last": True}, {"save_last": True}],
    "two, other hooks": [{"every_n_train_steps": 3, "save_top_k": -1}, TOP_2],
    "two, one links": [{"save_last": "link"}, TOP_2 | {"filename": "b{step}", "save_last": True}],
    "two, one without a counter": [
        {"filename": "a", "save_top_k": -1, "enable_version_counter": False},
        {"filename": "a", "save_top_k": -1, "mode": "max"},
    ],
    "link by the clock": [{"train_time_interval": timedelta(0), "save_last": "link"}],
    "two, weights only": [{}, TOP_2 | {"filename": "w{step}", "save_weights_only": True}],
}


def fit(folder, savers, plugins, model=None, callbacks=(), ckpt_path=None, **options):
    savers = [s if isinstance(s, Callback) else ModelCheckpoint(folder, **s) for s in savers]
    defaults = {"max_epochs": 4, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    trainer = quiet_trainer(plugins=plugins, callbacks=[*callbacks, *savers], **defaults | options)
    trainer.fit(
        model or Regression(), regression_batches(), regression_batches(1), ckpt_path=ckpt_path
    )
    return trainer


def contents(folder):
    """Each file's link target, keys, step, weights and optimizer state."""
    found = {}
    for path in filter(lambda path: not path.is_dir(), folder.rglob("*")):
        if not path.exists():  # Lightning can leave a link dangling
            found[path.name, os.readlink(path)] = 0
            continue
        state = torch.load(path)
        optimizers = [optimizer["state"] for optimizer in state.get("optimizer_states", [])]
        notes = repr(state.get("callbacks")).replace(str(folder), "")
        key = str(path.relative_to(folder)), path.is_symlink() and os.readlink(path), notes
        found[key] = state["global_step"], state["state_dict"], optimizers
    return found


@pytest.mark.parametrize("disk", ["slow", "fast"])
@pytest.mark.parametrize("case", CASES)
def test_the_files_are_those_of_the_synchronous_plugin(case, disk, tmp_path, request):
    fit(tmp_path / "stock", CASES[case], [])
    if disk == "slow":
        request.getfixturevalue("slow_disk")
    fit(tmp_path / "ours", CASES[case], [SharedMemoryCheckpointIO()])
    assert contents(tmp_path / "stock")
    assert_equal(contents(tmp_path / "ours"), contents(tmp_path / "stock"))


class Watch(Callback):
    """Notes, at the start of each batch, how far the disk is behind and where last.ckpt leads."""

    def __init__(self, io, folder):
        self.io, self.last, self.pending, self.last_steps = io, folder / "last.ckpt", [], []

    def on_train_batch_start(self, *_):
        self.pending.append(sum(is_save for _, is_save in self.io.checkpointer.pending))
        if self.last.is_symlink():
            self.last_steps.append(torch.load(self.last)["global_step"])


@pytest.mark.parametrize(
    "case",
    [
        "default",
        "all",
        "top 2",
        "link",
        "link at epoch end",
        "fixed name, all",
        "two, weights only",
    ],
)
def test_training_goes_on_while_the_disk_is_behind(case, slow_disk, io, tmp_path):
    watch = Watch(io, tmp_path)
    fit(tmp_path, CASES[case], [io], callbacks=[watch])
    assert all(watch.pending[6:])
    if "link" in case:  # it never dangled, and it moved on
        assert watch.last_steps == sorted(watch.last_steps)
        assert len(set(watch.last_steps)) > 1


def test_a_failed_write_leaves_the_link_on_the_old_checkpoint(slow_disk, io, tmp_path):
    class KillWriter(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5:
                io.checkpointer._queue.start_writer()[0].kill()

    with pytest.raises(CheckpointError, match=r"step=4\.ckpt: the writer process died"):
        fit(tmp_path, CASES["link"], [io], callbacks=[KillWriter()])
    assert sorted(os.listdir(tmp_path)) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 2


def test_where_links_are_refused_last_is_a_whole_copy(slow_disk, io, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    fit(tmp_path, [STEPS | {"save_last": "link", "filename": "a"}], [io])
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 12


@pytest.mark.parametrize("disk", ["slow", "fast"])
def test_save_last_stages_the_state_once(disk, tmp_path, monkeypatch, request):
    if disk == "slow":
        request.getfixturevalue("slow_disk")
    staged = count_staged_bytes(monkeypatch)
    fit(tmp_path, [{"save_last": True}], [SharedMemoryCheckpointIO()], Regression(100_000))
    assert len(staged) == 8
    assert min(staged[::2]) > 10_000_000
    assert max(staged[1::2]) < 10_000


def test_a_hook_that_changes_weights_between_two_saves_is_seen(slow_disk, io, tmp_path):
    class Counting(Regression):
        def on_save_checkpoint(self, checkpoint):
            self.net[0].weight.data[-1] += 1

    for name, plugins in [("stock", []), ("ours", [io])]:
        fit(tmp_path / name, [{"save_last": True}], plugins, Counting())
    assert_equal(contents(tmp_path / "ours"), contents(tmp_path / "stock"))


@pytest.mark.parametrize("top_k", [1, -1])
def test_lightnings_loggers_upload_every_checkpoint(slow_disk, io, tmp_path, monkeypatch, top_k):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlflow").as_uri(), log_model="all")
    watch = Watch(io, tmp_path)
    fit(tmp_path / "run", [{"save_top_k": top_k}], [io], logger=logger, callbacks=[watch])
    uploads = [torch.load(path)["global_step"] for path in (tmp_path / "mlflow").rglob("*.ckpt")]
    assert sorted(uploads) == [3, 6, 9, 12]
    assert all(watch.pending[3:])


@pytest.mark.parametrize("reader", ["logger", "subclass"])
def test_code_that_reads_at_once_sees_a_finished_file(slow_disk, io, tmp_path, reader):
    steps = []

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, saver):
            steps.append(torch.load(saver.best_model_path)["global_step"])

    class Copier(ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            steps.append(torch.load(path)["global_step"])

    savers, logger = (
        ([{}], Uploader(tmp_path)) if reader == "logger" else ([Copier(tmp_path)], False)
    )
    with pytest.warns(UserWarning, match=r"synchronously, because (Uploader|Copier)\."):
        fit(tmp_path, savers, [io], logger=logger)
    assert steps == [3, 6, 9, 12]


def test_the_best_model_loads_at_the_end_and_saves_after_it_are_whole(slow_disk, io, tmp_path):
    class LoadBest(Callback):
        def on_train_end(self, trainer, module):
            self.best = Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)

    load, others = LoadBest(), writers()
    trainer = fit(tmp_path, [{}], [io], callbacks=[load])
    assert_equal(load.best.state_dict(), trainer.lightning_module.state_dict())
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert torch.load(tmp_path / "after.ckpt")["global_step"] == 12
    trainer.validate(dataloaders=regression_batches(), ckpt_path="best", verbose=False)
    assert set(writers()) <= set(others)


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_run_resumed_after_its_first_link_leaves_the_same_files(slow_disk, io, tmp_path, epochs):
    for folder, plugins in [(tmp_path / "stock", []), (tmp_path / "ours", [io])]:
        fit(folder, CASES["link at epoch end"], plugins, max_epochs=1)
        last = folder / "last.ckpt"
        fit(folder, CASES["link at epoch end"], plugins, ckpt_path=last, max_epochs=epochs)
    assert_equal(contents(tmp_path / "ours"), contents(tmp_path / "stock"))


def test_the_link_works_whenever_the_trainer_waits(slow_disk, io, tmp_path, monkeypatch):
    """The folder's name has a `..` in it, and Ctrl-C breaks into the wait at the end."""
    (tmp_path / "a").mkdir()
    last, whole, answer = tmp_path / "checkpoints" / "last.ckpt", [], Job.answer
    saver = ModelCheckpoint(save_last="link")

    def watch(job, block):
        if block and job.is_save and answer(job, False) is None:
            whole.append(last.exists())
            if len(whole) == 3:
                raise KeyboardInterrupt
        return answer(job, block)

    monkeypatch.setattr(Job, "answer", watch)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit):
        fit(None, [saver], [io], default_root_dir=tmp_path / "a" / "..")
    assert whole == [True] * 4
    assert sorted(os.listdir(last.parent)) == ["epoch=3-step=12.ckpt", "last.ckpt"]
    assert torch.load(last)["global_step"] == 12


def test_a_timer_that_has_not_run_out_does_not_wait(slow_disk, io, tmp_path):
    saver = ModelCheckpoint(tmp_path, "a", save_top_k=-1, train_time_interval=timedelta(hours=1))

    class Ring(Watch):
        def on_train_batch_end(self, trainer, *_):
            saver._last_time_checked -= 3600 * (trainer.global_step == 2)

    watch = Ring(io, tmp_path)
    fit(tmp_path, [saver], [io], callbacks=[watch])
    assert watch.pending == [0, 0] + [1] * 10


SAVERS = st.builds(
    lambda *parts: {name: value for part in parts for name, value in part.items()},
    st.fixed_dictionaries(
        {
            "filename": st.sampled_from([None, "a", "{epoch}", "{loss:.0f}", "last", "{epoch}/a"]),
            "save_last": st.sampled_from([None, True, "link"]),
            "enable_version_counter": st.sampled_from([True, True, False]),
            "save_on_train_epoch_end": st.sampled_from([None, True, False]),
        }
    ),
    st.sampled_from([{}, {"save_top_k": -1}, {"monitor": "loss"}, TOP_2]),
    st.sampled_from([{}, STEPS, {"every_n_epochs": 2}, {"train_time_interval": timedelta(0)}]),
)


def test_any_callbacks_leave_the_same_files_over_two_runs(slow_disk, io, tmp_path_factory):
    @given(st.lists(SAVERS, min_size=1, max_size=2), st.integers(1, 2), st.integers(2, 3))
    def check(savers, accumulation, interval):
        savers = [savers[0], *(saver | {"mode": "max"} for saver in savers[1:])]
        folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
        options = {"accumulate_grad_batches": accumulation, "val_check_interval": interval}
        for folder, plugins in zip(folders, ([], [io]), strict=True):
            for epochs in (2, 3):
                fit(folder, savers, plugins, max_epochs=epochs, **options)
        assert_equal(*map(contents, folders))

    check()


def test_a_resumed_run_equals_an_unbroken_one(slow_disk, io, tmp_path):
    fit(tmp_path / "stock", CASES["link at epoch end"], [])
    fit(tmp_path / "ours", CASES["link at epoch end"], [io], max_epochs=2)
    fit(tmp_path / "ours", CASES["link at epoch end"], [io], ckpt_path="last")
    ours, stock = (torch.load(Path(tmp_path, name, "last.ckpt")) for name in ("ours", "stock"))
    assert_equal(ours["state_dict"], stock["state_dict"])
