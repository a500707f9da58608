"""Counts the bytes that a forward pass leaves alive, whoever holds them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _NewStorages(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(value: Any) -> set[torch.UntypedStorage]:
            return {t.untyped_storage() for t in tree_leaves(value) if torch.is_tensor(t)}

        result = op(*args, **(kwargs or {}))
        self.alive |= storages(result) - storages((args, kwargs))
        return result


def held_bytes(forward: Callable[[], torch.Tensor]) -> int:
    """Runs a step, and returns the bytes of new tensors that are alive between its two halves."""
    with _NewStorages() as mode:
        loss = forward()
    held = sum(storage.nbytes() for storage in mode.alive) - loss.untyped_storage().nbytes()
    loss.backward()
    return held
