"""URLs, against an S3-compatible server on loopback."""

import gc
import uuid

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from moto.server import ThreadedMotoServer

from lightning_fp8 import CheckpointError, SharedMemoryCheckpointIO
from lightning_fp8.checkpoint import files
from tests.support.helpers import assert_equal
from tests.support.training import Regression, quiet_trainer, regression_batches


@pytest.fixture(scope="module")
def options():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    client = {"region_name": "eu-west-1"}
    yield {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy", "client_kwargs": client}
    server.stop()


@pytest.fixture
def bucket(options, monkeypatch):
    """Configured in this process alone, so the writer has to be told."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    url = f"s3://{uuid.uuid4()}"
    fsspec.filesystem("s3").mkdir(url)
    return url


def names(url):
    fs, path = fsspec.url_to_fs(url)
    return sorted(name.rpartition("/")[2] for name in fs.ls(path, detail=False))


def test_save_load_and_remove(slow_disk, io, bucket):
    state = {"weight": torch.randn(15_000_000)}  # more than one part
    io.save_checkpoint(state, f"{bucket}/a[1].ckpt")
    assert names(bucket) == []
    io.save_checkpoint({"small": 1}, f"{bucket}/a1.ckpt")
    assert_equal(io.load_checkpoint(f"{bucket}/a[1].ckpt"), state)
    io.remove_checkpoint(f"{bucket}/a[1].ckpt")
    io.wait()
    assert names(bucket) == ["a1.ckpt"]
    with fsspec.open(f"{bucket}/a1.ckpt") as file:
        assert torch.load(file) == {"small": 1}


def test_failures_name_the_url(io, bucket, options):
    io.save_checkpoint({}, "s3://absent/a.ckpt", storage_options=options)
    with pytest.raises(CheckpointError, match=r"s3://absent/a\.ckpt.*bucket does not exist"):
        io.wait()
    fsspec.filesystem("s3").pipe(f"{bucket}/a.ckpt", b"PK")
    with pytest.raises(CheckpointError, match=f"{bucket}/a.ckpt is damaged"):
        io.load_checkpoint(f"{bucket}/a.ckpt")


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_a_broken_upload_leaves_the_old_file(io, bucket, store):
    folder = bucket.replace("s3", store)
    io.save_checkpoint({"old": 1}, f"{folder}/a.ckpt")
    io.wait()

    def upload():
        with files.replacing(files.Location.of(f"{folder}/a.ckpt")) as file:
            file.write(b"part")
            raise ConnectionError

    with pytest.raises(ConnectionError):
        upload()
    gc.collect()
    assert io.load_checkpoint(f"{folder}/a.ckpt") == {"old": 1}
    assert names(folder) == ["a.ckpt"]


def test_a_trainer_keeps_the_same_files_and_resumes(slow_disk, bucket):
    def fit(folder, plugins, epochs=3, **resume):
        saver = ModelCheckpoint(folder, "best", "loss", save_top_k=2, save_last=True)
        options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": epochs}
        trainer = quiet_trainer(plugins=plugins, **options)
        trainer.fit(Regression(), regression_batches(), **resume)
        return trainer

    fit(f"{bucket}/stock", [])
    fit(f"{bucket}/ours", [SharedMemoryCheckpointIO()])
    assert slow_disk.waits
    assert names(f"{bucket}/ours") == names(f"{bucket}/stock")
    resumed = fit(
        f"{bucket}/ours", [SharedMemoryCheckpointIO()], 4, ckpt_path=f"{bucket}/ours/last.ckpt"
    )
    assert resumed.lightning_module.steps_run == 3
