"""Checkpoints in which each rank writes its own shards."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_fp8 import (
    CheckpointError,
    ShardedCheckpointIO,
    SharedMemoryCheckpointIO,
    consolidate,
)
from tests.support.helpers import assert_equal
from tests.support.ranks import on_ranks
from tests.support.sharding import Stack, points, ranks_on, sharded_trainer, whole_state
from tests.support.writers import SlowDisk, count_staged_bytes
from tests.trainer.test_plugin import whole_runs

SHARDED = {"save_distributed_checkpoint": True}
DELAYED = {"recipe": "delayed"}
PLUGINS = {"default": lambda: None, "background": SharedMemoryCheckpointIO}


class Varied(Stack):
    """It has a tie, a scalar, buffers, empty shards and shards that a hook saves."""

    def __init__(self, width=16, seed=0):
        super().__init__(width, seed)
        self.embed = nn.Sequential(self.embed, nn.BatchNorm1d(width))
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.twin = self.head
        self.register_buffer("nothing", torch.zeros(0, 3))

    def forward(self, x):
        return super().forward(x) * self.temperature

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = [("doubled", 2 * self.blocks[0].up.weight.detach())]


def save_both_kinds(rank, ranks, device, plugin, folder):
    for name, fsdp in (("folder.ckpt", SHARDED), ("file.ckpt", {})):
        saver = ModelCheckpoint(folder, name.removesuffix(".ckpt"))
        options = {"callbacks": [saver], "enable_checkpointing": True, "fsdp": fsdp}
        sharded_trainer(ranks, device, DELAYED, PLUGINS[plugin](), **options).fit(
            Varied(), points()
        )


def resume_from_both(rank, ranks, device, plugin, folder):
    runs = []
    for name in ("folder.ckpt", "file.ckpt", None):
        model = Varied(seed=1 if name else 0)
        trainer = sharded_trainer(ranks, device, DELAYED, PLUGINS[plugin](), max_epochs=2)
        trainer.fit(model, points(), ckpt_path=name and folder / name)
        runs.append((model.losses[-3:], whole_state(model)))
    assert_equal(runs[0], runs[1])
    return runs


def learnt(checkpoint):
    states = checkpoint["optimizer_states"][0]["state"]
    history = checkpoint["Fp8Precision"]["amax_history"]["history"]
    return dict(checkpoint["state_dict"]), states, checkpoint["extra"][0][1], history


@whole_runs
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_folder_holds_what_a_file_does_and_resumes_exactly(device, plugin, tmp_path):
    ranks, folder = ranks_on(device), tmp_path / "folder.ckpt"
    on_ranks(save_both_kinds, ranks, device, plugin, tmp_path, world_size=ranks)
    assert sorted(os.listdir(tmp_path)) == ["file.ckpt", "folder.ckpt"]
    assert len(os.listdir(folder)) == ranks + 2
    expected = torch.load(tmp_path / "file.ckpt", weights_only=True)
    joined = torch.load(consolidate(folder), weights_only=True)
    assert_equal(learnt(joined), learnt(expected))
    assert list(joined) == list(expected)
    assert joined["state_dict"]._metadata == expected["state_dict"]._metadata
    assert joined["state_dict"]["twin.weight"] is joined["state_dict"]["head.weight"]
    loaded = Varied.load_from_checkpoint(consolidate(folder, tmp_path / "one.ckpt"))
    assert_equal(dict(loaded.state_dict()), dict(expected["state_dict"]))

    dcp_to_torch_save(folder, tmp_path / "by_torch.pt")
    by_torch = torch.load(tmp_path / "by_torch.pt")
    assert_equal(by_torch["state_dict"], dict(expected["state_dict"]))
    moments = (
        c["optimizer_states"][i]["state"][k]["exp_avg"]
        for c, i, k in ((by_torch, "0", "1"), (expected, 0, 1))
    )
    assert_equal(*moments)
    for file in folder.iterdir():
        assert b"lightning_fp8." not in file.read_bytes()

    (resumed, _, unbroken), *_ = on_ranks(
        resume_from_both, ranks, device, plugin, tmp_path, world_size=ranks
    )
    assert_equal(resumed, unbroken)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [(2, 3), (3, 1)])
def test_resuming_at_another_world_size(saved_on, resumed_on, tmp_path):
    on_ranks(save_both_kinds, saved_on, "cpu", "background", tmp_path, world_size=saved_on)
    (resumed, *_), *_ = on_ranks(
        resume_from_both, resumed_on, "cpu", "default", tmp_path, world_size=resumed_on
    )
    alone = Varied(seed=2)
    trainer = sharded_trainer(
        1, "cpu", DELAYED, ShardedCheckpointIO(), strategy="auto", max_epochs=2
    )
    trainer.fit(alone, points(), ckpt_path=tmp_path / "folder.ckpt")
    assert alone.losses[0] == resumed[0][0]


def run_savers(rank, folder, options):
    found = []
    for plugin in PLUGINS:
        with pytest.MonkeyPatch.context() as patch:
            staged = count_staged_bytes(patch)
            if rank == 0:
                SlowDisk(patch)
            saver = ModelCheckpoint(folder / plugin, every_n_train_steps=1, **options)
            io, model = PLUGINS[plugin](), Stack(64)
            trainer = sharded_trainer(
                io=io, fsdp=SHARDED, callbacks=[saver], enable_checkpointing=True
            )
            trainer.fit(model, points(3, rank))
        loaded = {
            p.name: ShardedCheckpointIO().load_checkpoint(p) for p in (folder / plugin).iterdir()
        }
        found.append({name: dict(checkpoint["state_dict"]) for name, checkpoint in loaded.items()})
    assert_equal(*found)
    assert_equal(found[1]["last.ckpt"], whole_state(model))
    assert len(os.listdir(folder / plugin / "last.ckpt")) == 4
    return sorted(found[1]), staged


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_leaves_the_same_folders_in_the_background(save_last, tmp_path):
    for names, staged in on_ranks(run_savers, tmp_path, {"save_last": save_last}):
        assert names == ["epoch=0-step=3.ckpt", "last.ckpt"]
        if save_last is True:  # last.ckpt shares the copy of the checkpoint before it
            assert len(staged) == 6
            assert all(
                last < first / 8 for first, last in zip(staged[::2], staged[1::2], strict=True)
            )


def overlap(rank, folder):
    states = []
    for io in (None, SharedMemoryCheckpointIO(overlap=True)):
        saver = ModelCheckpoint(
            folder / str(io is None), "{step}", save_top_k=-1, every_n_train_steps=1
        )
        sharded_trainer(io=io, fsdp=SHARDED, callbacks=[saver], enable_checkpointing=True).fit(
            Stack(), points()
        )
        saved = ShardedCheckpointIO().load_checkpoint(f"{saver.dirpath}/step=2.ckpt")
        states.append(saved["optimizer_states"][0]["state"])
    assert_equal(*states)


def test_overlapped_saves(tmp_path):
    on_ranks(overlap, tmp_path)


def change_kinds(rank, folder):
    model, path = Stack(), folder / "last.ckpt"
    for index, sharded in enumerate([False, True, True, False, True, False]):
        io = SharedMemoryCheckpointIO() if index > 3 else None
        trainer = sharded_trainer(io=io, fsdp={"save_distributed_checkpoint": sharded})
        trainer.fit(model, points(1))
        trainer.save_checkpoint(path)
        assert (os.listdir(folder), path.is_dir()) == (["last.ckpt"], sharded)
        assert_equal(
            dict(ShardedCheckpointIO().load_checkpoint(path)["state_dict"]), whole_state(model)
        )


def test_files_and_folders_replace_each_other(tmp_path):
    on_ranks(change_kinds, tmp_path)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def refuse(rank, folder):
    model, trainer = Stack(), sharded_trainer(fsdp=SHARDED)
    trainer.fit(model, points(1))
    weight = model.head.weight.detach()
    model.on_save_checkpoint = lambda checkpoint: rank or checkpoint.update(extra=weight)
    with pytest.raises(RuntimeError, match="add them on every rank"):
        trainer.save_checkpoint(folder / "a.ckpt")
    for extra, path, message in [
        (Holder(weight), "a.ckpt", "inside an object"),
        (1, "", "other files"),
    ]:
        with pytest.raises((RuntimeError, CheckpointError), match=message):
            trainer.strategy.save_checkpoint({"weight": weight, "extra": extra}, folder / path)
    with pytest.raises(ValueError, match="log_model="):
        sharded_trainer(fsdp=SHARDED, logger=Uploading()).fit(Stack(), points(1))


def test_what_would_lose_data_is_refused(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    for name in ("notes.txt", ".metadata"):
        (folder / name).write_text("keep")
    on_ranks(refuse, folder)
    with pytest.raises(CheckpointError, match="Is a directory"):
        consolidate(VERSION_1, folder)
    assert sorted(path.name for path in folder.glob("*[!l]")) == [".metadata", "notes.txt"]


class Uploading(DummyLogger):
    _log_model = True


class Stamping(ShardedCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "commit": "abc"}, path, storage_options)

    def load_checkpoint(self, path, map_location="cpu", weights_only=None):
        return super().load_checkpoint(path, map_location, weights_only)


class Trimming(Stack):
    def state_dict(self):
        return {name: value for name, value in super().state_dict().items() if "embed" not in name}

    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["state_dict"]["added"] = torch.ones(3)


def customise(rank, path):
    model, resumed = Trimming(), Trimming(seed=1)
    trainer = sharded_trainer(io=Stamping(), fsdp=SHARDED | {"shard_size": 1})
    trainer.fit(model, points(1))
    trainer.save_checkpoint(path)
    resumed.strict_loading = False
    sharded_trainer(io=Stamping()).test(resumed, points(1), path, verbose=False)
    assert_equal(whole_state(resumed), whole_state(model))


def test_replicas_with_hooks_and_a_subclass_that_change_the_checkpoint(tmp_path):
    on_ranks(customise, tmp_path / "a.ckpt")
    joined = torch.load(consolidate(tmp_path / "a.ckpt"))
    assert (joined["commit"], joined["state_dict"]["added"].sum()) == ("abc", 3)


VERSION_1 = Path(__file__).with_name("sharded_v1.ckpt")


def test_version_1_opens():
    checkpoint = ShardedCheckpointIO().load_checkpoint(VERSION_1, weights_only=True)
    state = {"weight": torch.arange(15.0).view(5, 3), "count": torch.tensor(7)}
    assert_equal(checkpoint, {"state_dict": state, "epoch": 3})


@pytest.mark.parametrize("pattern", ["__1_*", "rest_*", ".metadata"])
def test_damage_is_found(pattern, tmp_path):
    (file,) = shutil.copytree(VERSION_1, tmp_path / "a.ckpt").glob(pattern)
    whole = file.read_bytes()
    start = whole.find(
        torch.tensor(14.0).numpy().tobytes()
        if "1" in pattern
        else b"epoch"
        if "rest" in pattern
        else b"rest_"
    )
    for damaged in (whole[:start] + b"?" + whole[start + 1 :], whole[:start]):
        file.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="damaged"):
            consolidate(file.parent)
    file.unlink()
    with pytest.raises(CheckpointError, match=file.name):
        consolidate(file.parent)
    assert os.listdir(tmp_path) == ["a.ckpt"]
