"""A sharded checkpoint appears whole or not at all, whatever happens to one of its writers."""

import os
import resource
import signal
import time

import fsspec
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_fp8 import CheckpointError, ShardedCheckpointIO, SharedMemoryCheckpointIO
from lightning_fp8.checkpoint.sharded import as_sharded
from lightning_fp8.comm import ranks
from tests.checkpoint.test_remote import bucket, names, options  # noqa: F401
from tests.support.ranks import on_ranks
from tests.support.writers import writers


class Run:
    """Two ranks, with a first checkpoint of zeros at `path`."""

    def __init__(self, rank, path):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        self.mesh, self.io = init_device_mesh("cpu", (2,)), SharedMemoryCheckpointIO()
        self.save(0, path)
        self.io.wait()
        dist.barrier()
        (self.writer,) = writers()

    def save(self, value, path):
        weight = distribute_tensor(torch.full((1 << 18,), float(value)), self.mesh, [Shard(0)])
        self.io.save_checkpoint(as_sharded({"weight": weight, "value": value}), path)
        weight.fill_(-1)
        dist.barrier()


def value_in(path):
    checkpoint = ShardedCheckpointIO().load_checkpoint(path)
    assert (checkpoint["weight"] == checkpoint["value"]).all()
    return checkpoint["value"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def slow_rank(rank, folder, name):
    run = Run(rank, folder / "old")
    if rank == 1:
        run.writer.suspend()
    run.save(1, folder / name)
    if rank == 0 and name == "new":
        run.io.remove_checkpoint(folder / "old")
    wait_until(lambda: list(folder.glob(".*partial/rest_*")))  # rank 0 has written all of its own
    assert [path.name for path in folder.glob("[!.]*")] == ["old"]
    assert value_in(folder / "old") == 0
    dist.barrier()
    run.writer.resume()
    run.io.wait()
    assert value_in(folder / name) == 1
    dist.barrier()
    assert os.listdir(folder) == [name]
    assert len(os.listdir(folder / name)) == 4


@pytest.mark.parametrize("name", ["new", "old"])
def test_nothing_changes_until_the_slowest_rank_has_finished(name, tmp_path):
    on_ranks(slow_rank, tmp_path, name)


def failing_rank(rank, folder, fault, message):
    run = Run(rank, folder / "old")
    ranks.PATIENCE_SECONDS = 0.5 if fault == "stalled" else 60
    if rank == 1 and fault == "full disk":
        run.writer.rlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    run.writer.suspend()
    run.save(1, folder / "new")
    if rank == 0:
        run.io.remove_checkpoint(folder / "old")
    if rank == 1 and fault == "stalled":
        dist.barrier()
    run.writer.resume() if rank == 0 or fault == "full disk" else run.writer.kill()
    with pytest.raises(CheckpointError, match=message[rank]):
        run.io.wait()
    if rank == 0 and fault == "stalled":
        dist.barrier()
    dist.barrier()
    assert [path.name for path in folder.glob("[!.]*")] == ["old"]
    assert value_in(folder / "old") == 0
    ranks.PATIENCE_SECONDS = 60
    run.io.teardown()
    run.save(2, folder / "new")
    run.io.wait()
    assert value_in(folder / "new") == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("full disk", ["new: .*rank 1 failed: .*File too large", "File too large"]),
        ("killed", ["rank 1 failed: its writer process died", "writer process died"]),
        ("stalled", ["rank 1 showed no sign of life", "writer process died"]),
    ],
)
def test_a_failure_on_one_rank_keeps_the_old_checkpoint(fault, message, tmp_path):
    on_ranks(failing_rank, tmp_path, fault, message)


def dying_trainers(rank, folder):
    run = Run(rank, folder / "run")
    run.writer.suspend()
    run.save(1, folder / "run")
    run.writer.resume()
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_writers_finish_after_their_trainers_are_killed(tmp_path):
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        on_ranks(dying_trainers, tmp_path)
    wait_until(lambda: os.listdir(tmp_path) == ["run"] and len(os.listdir(tmp_path / "run")) == 4)
    assert value_in(tmp_path / "run") == 1


def remote(rank, url, options):  # noqa: F811
    os.environ["AWS_EC2_METADATA_DISABLED"], fsspec.config.conf["s3"] = "true", options
    run = Run(rank, f"{url}/a.ckpt")
    run.save(1, f"{url}/a.ckpt")
    run.save(2, f"{url}/b.ckpt")
    run.io.wait()
    assert [value_in(f"{url}/{name}.ckpt") for name in "ab"] == [1, 2]
    dist.barrier()
    if rank == 0:
        run.io.remove_checkpoint(f"{url}/b.ckpt")
    run.io.teardown()


def test_an_object_store(bucket, options):  # noqa: F811
    on_ranks(remote, bucket, options)
    fsspec.filesystem("s3").invalidate_cache()
    assert names(bucket) == ["a.ckpt"]
    assert len(names(f"{bucket}/a.ckpt")) == 4
