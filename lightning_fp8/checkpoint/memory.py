"""Anonymous shared memory, and how much of it this process may still take."""

import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_CLOSE_ON_EXEC = 1
# For cgroups 2 and 1: the mount point, the files with the limit and the usage, and the prefix of
# the counters in memory.stat.
_CGROUP_2 = "sys/fs/cgroup", "memory.max", "memory.current", ""
_CGROUP_1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def anonymous_file(name: str) -> IO[bytes]:
    """Memory with no path: /dev/shm does not limit it, and it goes with its last user."""
    # Through libc, since Pythons built for old systems, as conda's are, lack `os.memfd_create`.
    descriptor = _libc().memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def available_bytes(root: Path = Path("/")) -> int:
    """Taking more would not fail, but call the kernel's out-of-memory killer."""
    return min([1024 * _counters(root / "proc/meminfo")["MemAvailable:"], *_cgroup_room(root)])


def _counters(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}


def _cgroup_room(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        mount, limit, usage, prefix = _CGROUP_1 if controllers else _CGROUP_2
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            if (folder / limit).exists() and "max" not in (most := (folder / limit).read_text()):
                counters = _counters(folder / "memory.stat")
                cache = sum(counters[prefix + name] for name in ("active_file", "inactive_file"))
                yield int(most) - int((folder / usage).read_text()) + cache
