"""Compares small Python values between ranks."""

from typing import Any

import torch.distributed as dist


def from_every_rank(value: object) -> list[Any]:
    """All ranks must call it."""
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, value)
    return by_rank


def disagreement(value: object) -> list[Any] | None:
    """Every rank's value if they differ, and None if they are all equal. All ranks must call it."""
    by_rank = from_every_rank(value)
    return by_rank if any(other != value for other in by_rank) else None
