"""Replaces and removes files so that a crash leaves the old one or the new one. No torch here."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

# On these, an upload becomes visible only when it is complete.
_OBJECT_STORES = ("s3fs", "gcsfs", "adlfs")
_TEMPORARY = re.compile(r"\.lightning_fp8-(?P<host>\w+)-(?P<pid>\d+)-\w+\.partial")
# A process on another host cannot be asked, so its file is stale after this long with no write.
STALE_SECONDS = 3600
# A folder is a whole checkpoint for as long as it has this file.
METADATA = ".metadata"
DATA_FILE = re.compile(r"__\d+_[0-9a-f]{16}\.distcp|rest_[0-9a-f]{16}\.pt")


class CheckpointError(OSError):
    """A checkpoint could not be written, removed or read."""


class Location(NamedTuple):
    """An absolute local path, or a URL with its fsspec file system."""

    path: str
    fs: Any = None

    @classmethod
    def of(cls, path: str | os.PathLike[str], **options: Any) -> "Location":
        import fsspec  # not at the top, so that a writer of local files stays small

        fs, stripped = fsspec.url_to_fs(os.fspath(path), **options)
        if type(fs) is not fsspec.get_filesystem_class("file"):
            return cls(os.fspath(path), fs)
        if options:
            raise TypeError(
                f"storage_options are for URLs, but {stripped} is local. Leave them out."
            )
        return cls(stripped)

    @property
    def is_object_store(self) -> bool:
        return type(self.fs).__module__.partition(".")[0] in _OBJECT_STORES

    @property
    def suits_writer(self) -> bool:
        """Other file systems, such as memory:// or a user's own, may exist in this process only."""
        return self.fs is None or self.is_object_store

    def exists(self) -> bool:
        return os.path.exists(self.path) if self.fs is None else self.fs.exists(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.fs is None else self.fs.isfile(self.path)

    def child(self, name: str) -> "Location":
        return Location(f"{self.path.rstrip('/')}/{name}", self.fs)

    def names(self) -> list[str]:
        if self.fs is None:
            return os.listdir(self.path)
        self.fs.invalidate_cache()
        return [path.rpartition("/")[2] for path in self.fs.ls(self.path, detail=False)]

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        if self.fs is not None:
            return self.fs.cat_file(
                self.path, **{"start": offset, "end": offset + size} if size else {}
            )
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(size)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def replacing(location: Location) -> contextlib.AbstractContextManager[IO[bytes]]:
    """A file that takes the place of `location` if the block ends without an exception."""
    if location.fs is None:
        return _replacing_local(Path(location.path))
    return (_uploading if location.is_object_store else _replacing_remote)(*location)


def remove(location: Location) -> None:
    path, fs = location
    if fs is None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(Path(path).rename(Path(path).with_name(temporary_name())))
        else:
            Path(path).unlink(missing_ok=True)
    elif fs.exists(path):
        # The metadata goes first. Not by `fs.rm`, which would read the name as a glob.
        for file in sorted(fs.find(path), key=lambda file: not file.endswith(METADATA)):
            fs.rm_file(file)


@contextlib.contextmanager
def making_way(path: Path, for_folder: bool) -> Iterator[None]:
    """A file and a folder cannot replace each other, so the old one waits under a visible name."""
    is_folder = (
        not path.is_symlink()
        and (path / METADATA).is_file()
        and all(
            entry.name == METADATA or DATA_FILE.fullmatch(entry.name) for entry in path.iterdir()
        )
    )
    if not ((path.is_file() or path.is_symlink()) if for_folder else is_folder):
        yield
        return
    old = path.rename(path.with_name(f"{path.name}.old-{secrets.token_hex(4)}"))
    try:
        yield
    finally:
        if path.exists():
            remove(Location(str(old)))
        else:
            old.rename(path)


def replace_link(link: str, target: str) -> None:
    temporary = Path(link).with_name(temporary_name())
    temporary.symlink_to(target)
    temporary.replace(link)


def remove_stale_files(folder: Path) -> None:
    """Removes what killed writers left. A file that cannot be removed must not stop a save."""
    for path in folder.glob(".lightning_fp8-*.partial"):
        if _TEMPORARY.fullmatch(path.name):
            with contextlib.suppress(OSError):
                entries = [path, *path.glob("*")]
                idle = time.time() - max(entry.lstat().st_mtime for entry in entries)
                # The writers of a folder outlive the trainer that named it.
                is_orphan = owner_has_died(path.name) and (idle > 60 or not path.is_dir())
                if is_orphan or idle > STALE_SECONDS:
                    remove(Location(str(path)))


def owner_has_died(temporary: str) -> bool:
    name = _TEMPORARY.fullmatch(temporary)
    # A zombie has an entry in /proc, but no executable.
    return (
        name is not None
        and name["host"] == _host()
        and not os.path.exists(f"/proc/{name['pid']}/exe")
    )


def _host() -> str:
    """Equal for processes that see each other in /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32(f'{boot}{os.getuid()}'.encode() + os.readlink(b'/proc/self/ns/pid')):x}"


def temporary_name() -> str:
    # Without the checkpoint's name, which Lightning's searches for checkpoints would match.
    return f".lightning_fp8-{_host()}-{os.getpid()}-{secrets.token_hex(4)}.partial"


class _UncachedFile(io.BufferedWriter):
    """Sends its data on to the disk as it goes, and keeps the dataset in the page cache."""

    _cached_bytes = 0

    def write(self, data: Any) -> int:
        self._cached_bytes += len(data)
        if self._cached_bytes > 64 << 20:
            self._cached_bytes = 0
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return super().write(data)


@contextlib.contextmanager
def _replacing_local(path: Path) -> Iterator[IO[bytes]]:
    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_files(path.parent)
    temporary = path.with_name(temporary_name())
    try:
        with _UncachedFile(io.FileIO(temporary, "x")) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with making_way(path, for_folder=False):
            temporary.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    for entry in (path, *new_folders):
        sync_folder(entry.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # network mounts sync by themselves
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uploading(url: str, fs: Any) -> Iterator[IO[bytes]]:
    file = fs.open(url, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        file.closed = True  # closing, even by the garbage collector, would publish the part so far
        with contextlib.suppress(Exception):
            file.discard()
        raise


@contextlib.contextmanager
def _replacing_remote(url: str, fs: Any) -> Iterator[IO[bytes]]:
    folder = url.rpartition("/")[0]
    fs.makedirs(folder, exist_ok=True)
    temporary = Location(f"{folder}/{temporary_name()}", fs)
    try:
        with fs.open(temporary.path, "wb") as file:
            yield file
        fs.mv(temporary.path, url)
    finally:
        remove(temporary)
