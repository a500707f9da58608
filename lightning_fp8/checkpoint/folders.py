"""Writes one rank's part of a sharded checkpoint, and publishes the folder once all are whole.

The ranks' writers talk through status files, so they can finish after their trainers have died.
No torch here.
"""

import contextlib
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_fp8.checkpoint import files
from lightning_fp8.checkpoint.archive import write_archive
from lightning_fp8.checkpoint.files import METADATA, CheckpointError, Location

HEARTBEAT_SECONDS = 5.0
_DONE, _FAILED = "done", "failed: "


def shards_name(rank: int, token: str) -> str:
    return f"__{rank}_{token}.distcp"


def rest_name(token: str) -> str:
    return f"rest_{token}.pt"


class Part(NamedTuple):
    staging_name: str
    token: str  # in every file's name, so that two saves can share a folder for a moment
    rank: int
    ranks: int
    slots: list[int]  # the size of each tensor's archive
    patience: float  # how long rank 0 waits for a rank that shows no sign of life


def write_part(location: Location, part: Part, buffers: Iterator[memoryview]) -> None:
    """`buffers` has each tensor's pickle and storage. Rank 0's goes on with the metadata, and then
    the pickle and the storages of everything else."""
    staging = _staging(location, part)
    if part.rank:
        with _reporting(_status(staging, part, part.rank)):
            _write_shards(staging, part, buffers)
        return
    try:
        _write_shards(staging, part, buffers)
        metadata = next(buffers)
        with files.replacing(staging.child(rest_name(part.token))) as file:
            write_archive(file, next(buffers), buffers)
        for rank in range(1, part.ranks):
            _await_rank(staging, part, rank)
        _check_name_is_ours(location)
    except BaseException:
        with contextlib.suppress(Exception):
            _discard(staging, part)
        raise
    _publish(staging, location, part, metadata)


def report_failure(location: Location, part: Part, cause: str) -> None:
    """For a part that no writer will report on, so that rank 0 does not wait for it."""
    with contextlib.suppress(Exception):
        _write(_status(_staging(location, part), part, part.rank), (_FAILED + cause).encode())


def _staging(location: Location, part: Part) -> Location:
    if location.fs is not None:  # with no rename, the metadata alone marks a checkpoint as whole
        return location
    return Location(str(Path(location.path).parent / part.staging_name))


def _check_name_is_ours(location: Location) -> None:
    is_folder = location.fs is None and Path(location.path).is_dir()
    if is_folder and location.names() and token_of(location) is None:
        raise CheckpointError("that folder holds other files than ours. Choose another name.")


def _write_shards(staging: Location, part: Part, buffers: Iterator[memoryview]) -> None:
    with files.replacing(staging.child(shards_name(part.rank, part.token))) as file:
        for size in part.slots:
            write_archive(file, next(buffers), [next(buffers)], size)


def _status(staging: Location, part: Part, rank: int) -> Location:
    return staging.child(f"status_{rank}_{part.token}")


def _write(location: Location, data: bytes | memoryview) -> None:
    with files.replacing(location) as file:
        file.write(data)


@contextlib.contextmanager
def _reporting(status: Location) -> Iterator[None]:
    """While the block runs, the status is a name that keeps changing and identifies the process."""
    finished, outcome = threading.Event(), _DONE

    def beat() -> None:
        while not finished.is_set():
            with contextlib.suppress(Exception):  # the write itself will find out why
                _write(status, files.temporary_name().encode())
            finished.wait(HEARTBEAT_SECONDS)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    except BaseException as error:
        outcome = _FAILED + files.describe(error)
        raise
    finally:
        finished.set()
        heart.join()
        _write(status, outcome.encode(errors="replace"))


def _await_rank(staging: Location, part: Part, rank: int) -> None:
    status, last, since, had_died = _status(staging, part, rank), "", time.monotonic(), False
    while (now := _read(status)) != _DONE:
        if now.startswith(_FAILED):
            raise CheckpointError(f"rank {rank} {now}")
        if now != last:
            last, since = now, time.monotonic()
        elif had_died:  # noticed before the status was read, which it may have written last
            raise CheckpointError(f"the process that wrote rank {rank}'s part died")
        elif time.monotonic() - since > part.patience:
            raise CheckpointError(
                f"rank {rank} showed no sign of life for {part.patience:.0f} s. It has died, or it "
                "does not share this folder with rank 0."
            )
        had_died = files.owner_has_died(now)
        time.sleep(0.01 if staging.fs is None else 0.2)
    files.remove(status)


def _read(status: Location) -> str:
    try:
        return status.read().decode()
    except FileNotFoundError:
        return ""


def _discard(staging: Location, part: Part) -> None:
    if staging.fs is None:
        files.remove(staging)
    else:
        for name in staging.names():
            if part.token in name:
                files.remove(staging.child(name))


def _publish(staging: Location, location: Location, part: Part, metadata: memoryview) -> None:
    ours = {rest_name(part.token), *(shards_name(rank, part.token) for rank in range(part.ranks))}
    if missing := ours.difference(staging.names()):
        raise CheckpointError(f"{min(missing)} was removed while the other ranks were writing")
    if location.fs is None:
        source, target = Path(staging.path), Path(location.path)
        if target.is_symlink() or not (target / METADATA).exists():
            _write(staging.child(METADATA), metadata)
            with files.making_way(target, for_folder=True):
                source.rename(target)
                files.sync_folder(target.parent)
            return
        # An earlier checkpoint has this name. It is whole until its metadata is replaced.
        for name in ours:
            (source / name).rename(target / name)
        files.sync_folder(target)
        files.remove(staging)
    replaced = token_of(location)
    _write(location.child(METADATA), metadata)
    for name in filter(files.DATA_FILE.fullmatch, set(location.names()) - ours):
        # In a remote folder, other ranks may have started on the next save.
        if location.fs is None or (replaced and replaced in name):
            files.remove(location.child(name))


def token_of(folder: Location) -> str | None:
    """Found without unpickling the metadata, which could run code."""
    try:
        found = re.search(rb"rest_([0-9a-f]{16})\.pt", folder.child(METADATA).read())
    except (FileNotFoundError, IsADirectoryError):
        return None
    return found[1].decode() if found else None
