"""Writes a local folder of several files so that they appear together. No torch here.

Everything goes to a hidden staging folder first. That is renamed into place or, if the folder
exists already, into it as `COMMITTED`, from where any later process can finish the move.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lightning_fp8.checkpoint import files, folders
from lightning_fp8.checkpoint.archive import write_archive
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.safetensors_file import write_safetensors

COMMITTED, _LOCK = ".lightning_fp8-committed", ".lock"


class Entry(NamedTuple):
    """A folder of shards if it has a `part`. A file's buffers start with its header or pickle."""

    name: str
    buffers: int
    part: folders.Part | None = None


class Bundle(NamedTuple):
    # It has the folder's own name, inside a temporary one, and may hold small files already.
    staging: str
    entries: list[Entry]
    rank: int
    outdated: list[str]  # folders to remove once this one is whole
    replaced: dict[str, int | None]  # from `stamps`, at the time of the call


# What a rank writes, when that is not simply one file.
Share = folders.Part | Bundle


def stamps(staging: Path, target: Path, entries: list[Entry]) -> dict[str, int | None]:
    """When each file that this save replaces was last written."""
    names = [*_movable(staging), *(entry.name for entry in entries if entry.part is None)]
    return {name: _stamp(target / name) for name in names if not (staging / name).is_dir()}


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _movable(folder: Path) -> Iterator[str]:
    """Files, and our own folders of shards. Other ranks' hooks may share any other folder."""
    for path in folder.iterdir():
        is_plain_folder = path.is_dir() and not path.is_symlink()
        if is_plain_folder and not folders.token_of(Location(str(path))):
            yield from (f"{path.name}/{name}" for name in _movable(path))
        elif path.name != _LOCK:
            yield path.name


def write_bundle(location: Location, bundle: Bundle, buffers: Iterator[memoryview]) -> None:
    """Other ranks than 0 have only folders of shards, each of which rank 0 waits for."""
    staging, target = Path(bundle.staging), Path(location.path)
    try:
        for entry in bundle.entries:
            _write_entry(staging, entry, islice(buffers, entry.buffers))
        if bundle.rank == 0:
            for name, stamp in bundle.replaced.items():
                if _stamp(target / name) not in (stamp, None):  # the script wrote it since
                    (staging / name).unlink()
            _sync_tree(staging)
            _publish(staging, target)
            for index, path in enumerate(bundle.outdated):
                # Out of sight first, or a crash would leave half a checkpoint to be picked.
                with contextlib.suppress(FileNotFoundError):
                    Path(path).rename(staging.with_name(f"outdated-{index}"))
    finally:
        if bundle.rank == 0:
            with contextlib.suppress(OSError):
                files.remove(Location(str(staging.parent)))


def _write_entry(staging: Path, entry: Entry, buffers: Iterator[memoryview]) -> None:
    if not staging.is_dir():  # writing would make it again, without the files that it had
        raise FileNotFoundError("its folder was removed while it was being written")
    location = Location(str(staging / entry.name))
    if entry.part is not None:
        folders.write_part(location, entry.part, buffers)
        return
    write = write_safetensors if entry.name.endswith(".safetensors") else write_archive
    with files.replacing(location) as file:
        write(file, next(buffers), buffers)


def report_failure(location: Location, share: Share, cause: str) -> None:
    """For a share that no writer will report on, so that rank 0 does not wait for it."""
    if not isinstance(share, Bundle):
        folders.report_failure(location, share, cause)
    elif (first := share.entries[0]).part is not None:
        folders.report_failure(Location(share.staging).child(first.name), first.part, cause)


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink():
            files.sync_folder(path)  # which works on a file too


def _publish(staging: Path, target: Path) -> None:
    if target.exists():
        finish_move(target)
        staging.rename(target / COMMITTED)
        files.sync_folder(target)
        finish_move(target)
    else:
        staging.rename(target)
    files.sync_folder(target.parent)


def finish_move(target: Path) -> None:
    """The weights go first and come last, so that a reader never loads a mix of old and new."""
    committed = target / COMMITTED
    if not committed.exists():
        return
    with contextlib.suppress(FileNotFoundError), _locked(committed / _LOCK):
        names = sorted(_movable(committed), key=lambda name: "model" in name)
        for name in reversed(names):
            files.remove(Location(str(target / name)))
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).rename(target / name)
        for folder in {target, *((target / name).parent for name in names)}:
            files.sync_folder(folder)
    with contextlib.suppress(OSError):  # another rank may be first, or still hold the lock
        files.remove(Location(str(committed)))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Every rank that loads may try the move, and would remove what another had just moved."""
    import fcntl  # not at the top, since Windows has none

    with path.open("a") as file:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
