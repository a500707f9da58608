"""Loads a checkpoint after verifying its checksums, which `torch.load` ignores."""

import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch

from lightning_fp8.checkpoint.archive import CHUNK, verify_archive
from lightning_fp8.checkpoint.files import CheckpointError, Location, describe


def load_verified(location: Location, **load_options: Any) -> Any:
    if location.fs is None:
        with open(location.path, "rb") as file:
            return load_file(file, location, **load_options)
    location.fs.invalidate_cache()
    # It is read twice, but downloaded once.
    with location.fs.open(location.path, "rb") as remote, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(remote, copy, CHUNK)
        copy.seek(0)
        return load_file(copy, location, **load_options)


def load_file(file: IO[bytes], location: Location, **load_options: Any) -> Any:
    verify(file, location)
    file.seek(0)
    return torch.load(file, **load_options)


def verify(
    file: IO[bytes], location: Location, check: Callable[[IO[bytes]], None] = verify_archive
) -> None:
    try:
        check(file)
    except Exception as error:  # damaged headers make zipfile raise many kinds
        raise CheckpointError(
            f"Checkpoint {location.path} is damaged or incomplete ({describe(error)}). "
            "Load another copy or an earlier checkpoint."
        ) from error
