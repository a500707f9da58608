"""Lets a rank wait for the writes of other ranks, with no collective for them to join."""

import contextlib
import threading
import time
from collections.abc import Callable

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

_STARTED, _ENDED = "lightning_fp8/writes", "lightning_fp8/ended/"


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def announce_write(await_end: Callable[[], object]) -> None:
    if not _has_peers():
        return
    store = _get_default_store()
    number = store.add(_STARTED, 1)

    def announce_end() -> None:
        await_end()
        with contextlib.suppress(dist.DistError):  # the other ranks have gone
            store.set(f"{_ENDED}{number}", "")

    threading.Thread(target=announce_end, daemon=False).start()


def await_announced_writes() -> None:
    if not _has_peers():
        return
    # If the store has gone, so has rank 0, and it waited for its writes first.
    with contextlib.suppress(dist.DistError):
        store = _get_default_store()
        keys = [f"{_ENDED}{number + 1}" for number in range(store.add(_STARTED, 0))]
        while not store.check(keys):  # `store.wait` would lock out this process's own threads
            time.sleep(0.01)
