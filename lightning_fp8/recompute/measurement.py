"""Measures what one call of a block would save under each mode, and what recomputing it costs."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_fp8.recompute.arguments import tensors_in
from lightning_fp8.recompute.selective import DEAR_OPERATORS, DearResults, storage_of

# About how many multiply-adds a GPU does in the time that it takes to move a byte.
_MULTIPLY_ADDS_PER_BYTE = 100
# Bytes by storage. Weak references tell storages apart even after they are freed.
Sizes = dict[weakref.ref[UntypedStorage], int]


def sizes_of(tensors: Iterable[Tensor]) -> Sizes:
    storages = (storage_of(tensor) for tensor in tensors)
    return {weakref.ref(storage): storage.nbytes() for storage in storages if storage is not None}


def state_of(module: nn.Module) -> Sizes:
    return sizes_of([*module.parameters(), *module.buffers()])


class Measurement(DearResults):
    """Costs are in bytes moved, with the products converted."""

    def __init__(
        self,
        is_safe: dict[int, bool],
        name: str,
        shapes: list[torch.Size],
        on_replay: Callable[[], None],
    ) -> None:
        super().__init__(is_safe)
        self.name, self.shapes, self._on_replay = name, shapes, on_replay
        self.saved: Sizes = {}
        self.inputs: Sizes = {}
        self.kept: Sizes = {}
        self.dear_cost = self.cheap_cost = 0

    def _record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        output = super()._record(operator, args, kwargs)
        if operator in DEAR_OPERATORS:
            work = tensors_in(output)[0].numel() * DEAR_OPERATORS[operator](*args)
            self.dear_cost += work // _MULTIPLY_ADDS_PER_BYTE + _bytes((args, output))
        elif not (getattr(operator, "is_view", False) or "view" in operator.name()):
            self.cheap_cost += _bytes((args, output))
        return output

    def note_saved(self, tensor: Tensor) -> None:
        super().note_saved(tensor)
        self.saved |= sizes_of([tensor])

    def finish(self, block: nn.Module, inputs: list[Tensor], output: Any) -> None:
        """Keeps nothing, so that a measured call holds no more than a fully recomputed one."""
        self.kept, self.inputs = sizes_of(self._useful(output)), sizes_of(inputs)
        self._results = {}
        state = state_of(block)
        self.saved = {key: size for key, size in self.saved.items() if key not in state}

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        self._on_replay()
        return super().replaying()


def _bytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def saved_in_graph(outputs: Any) -> Iterator[Tensor]:
    """What the graph behind `outputs` saves, apart from what a hook has replaced."""
    waiting = [tensor.grad_fn for tensor in tensors_in(outputs)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                try:
                    raw = getattr(node, name)
                except RuntimeError:  # an earlier backward has freed it
                    continue
                packed = [each.data for each in (raw if isinstance(raw, tuple) else [raw])]
                yield from filter(torch.is_tensor, packed)
