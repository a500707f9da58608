"""Loading refuses damaged files."""

from pathlib import Path

import pytest
import torch

from lightning_fp8 import CheckpointError
from tests.support.helpers import assert_equal

STATE = {"weight": torch.arange(6.0), "step": 3}


@pytest.fixture
def path(io, tmp_path):
    io.save_checkpoint(STATE, tmp_path / "a.ckpt")
    io.wait()
    return tmp_path / "a.ckpt"


def test_every_flipped_bit_is_an_error(io, path):
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(damaged)
            with pytest.raises(CheckpointError, match=f"{path} is damaged"):
                io.load_checkpoint(path)


def test_every_truncation_is_an_error(io, path):
    with open(path, "r+b") as file:
        for length in reversed(range(path.stat().st_size)):
            file.truncate(length)
            with pytest.raises(CheckpointError, match=f"{path} is damaged"):
                io.load_checkpoint(path)


def test_torchs_own_files_load_and_are_verified(io, tmp_path):
    path = tmp_path / "a.ckpt"
    for options, checksums in [
        ({"_use_new_zipfile_serialization": False}, True),
        ({}, False),
        ({}, True),
    ]:
        torch.serialization.set_crc32_options(checksums)
        torch.save(STATE, path, **options)
        assert_equal(io.load_checkpoint(path, weights_only=False), STATE)
    path.write_bytes(path.read_bytes().replace(STATE["weight"].numpy().tobytes(), bytes(24)))
    with pytest.raises(CheckpointError, match="Bad CRC"):
        io.load_checkpoint(path)


def test_a_missing_file_is_named(io, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt"):
        io.load_checkpoint(tmp_path / "absent.ckpt")


def test_format_version_1_loads(io):
    assert_equal(io.load_checkpoint(Path(__file__).with_name("archive_v1.ckpt")), STATE)
