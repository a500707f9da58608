"""Compares small Python values, and their progress, between ranks."""

import time
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_store

from lightning_fp8.kernels.layout import round_up

PATIENCE_SECONDS = 120.0


def from_every_rank(value: object) -> list[Any]:
    """All ranks must call it."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, value)
    return by_rank


def disagreement(value: object) -> list[Any] | None:
    """Every rank's value if they differ, and None if they are all equal. All ranks must call it."""
    by_rank = from_every_rank(value)
    return by_rank if any(other != value for other in by_rank) else None


def all_ranks_reach(point: str) -> bool:
    """Waits for the other ranks to call this too. Unlike a barrier, it gives up if they do not."""
    store, key, size = _get_default_store(), f"lightning_fp8/reached/{point}", dist.get_world_size()
    everyone, deadline = round_up(store.add(key, 1), size), time.monotonic() + PATIENCE_SECONDS
    while store.add(key, 0) < everyone:
        if time.monotonic() > deadline:
            store.add(key, -1)
            return False
        time.sleep(0.001)
    return True
