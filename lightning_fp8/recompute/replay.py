"""Runs blocks without keeping what autograd saves, and runs them again when backward asks for it.

torch's own checkpoint wraps one function. A model calls the blocks of a chunk one by one, from a
loop that is not ours, so here a frame grows by a call at a time.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule

from lightning_fp8.nn.replay_end import saves_left
from lightning_fp8.recompute.arguments import map_leaves, tensors_in
from lightning_fp8.recompute.selective import DearResults, storage_of
from lightning_fp8.recompute.stash import Stash
from lightning_fp8.recompute.surroundings import Surroundings

_LEAVE_OUT = "or leave this block out with blocks="


class _Slot(NamedTuple):
    position: int


class _Link(NamedTuple):
    """An input that is an output of an earlier call in the frame, and so need not be kept."""

    call: int
    output: int


class _Saved:
    """What autograd holds in place of a tensor."""

    __slots__ = ("__weakref__", "form", "frame", "tensor", "version")

    def __init__(self, frame: "Frame", tensor: Tensor) -> None:
        self.frame, self.form, self.version = frame, _form(tensor), 0
        self.tensor: Tensor | None = None


class _Complete(BaseException):
    """Ends a replay at the last tensor that is needed."""


def _form(tensor: Tensor) -> tuple:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


def _view(tensor: Tensor) -> tuple:
    # Not the tensor's identity, since hooks such as FSDP2's hand the next block an alias.
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version


def _can_link(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_nested and storage_of(tensor) is not None


class Call:
    """One call of a block, with all that it takes to repeat it."""

    def __init__(
        self, name: str, block: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict
    ) -> None:
        self.name, self.block, self.forward = name, block, forward
        slots: dict[int, _Slot] = {}
        self.inputs: list[Tensor] = []

        def to_slot(tensor: Tensor) -> _Slot:
            if id(tensor) not in slots:
                slots[id(tensor)] = _Slot(len(self.inputs))
                self.inputs.append(tensor)
            return slots[id(tensor)]

        self._template = map_leaves((args, kwargs), to_slot)
        self._requires_grad = [tensor.requires_grad for tensor in self.inputs]
        self.saved: list[weakref.ref[_Saved]] = []
        self.dear: DearResults | None = None

    def run(self, frame: "Frame", links: list[_Link | None], args: tuple, kwargs: dict) -> Any:
        inputs, self.inputs, self._links = self.inputs, [], links
        self._stash = Stash([t for t, link in zip(inputs, links, strict=True) if link is None])
        self._surroundings = Surroundings(self.block, inputs)
        versions = [tensor._version for tensor in inputs]
        dear = self.dear

        def pack(tensor: Tensor) -> _Saved:
            self.saved.append(weakref.ref(saved := _Saved(frame, tensor)))
            if dear is not None:
                dear.note_saved(tensor)
            return saved

        recording = dear.recording() if dear else contextlib.nullcontext()
        with saved_tensors_hooks(pack, _unpack), recording:
            output = self.forward(*args, **kwargs)
        if self.saved and versions != [tensor._version for tensor in inputs]:
            raise RuntimeError(
                f"{self.name} changes an input in place, so it cannot be recomputed from it. Make "
                "that operation out of place, as with inplace=False, pass use_cache=False if it "
                f"is a cache, {_LEAVE_OUT}."
            )
        self._surroundings.note_parameters()
        if dear is not None:
            dear.finish(self.block, inputs + self._surroundings.copies(), output)
        return output

    def awaited(self) -> bool:
        return any((saved := ref()) and saved.tensor is None for ref in self.saved)

    def repeat(self, earlier_outputs: list[list[Tensor]], is_last: bool) -> list[Tensor]:
        if changed := self._surroundings.changed_tensor():
            raise RuntimeError(
                f"{changed} in {self.name} changed between forward and backward, so recomputing "
                "would give wrong gradients. Call backward before the optimizer's step. If it is "
                "a buffer, make it a persistent floating-point one, which is copied."
            )
        stashed = iter(self._stash.tensors())
        sources = [
            next(stashed) if link is None else earlier_outputs[link.call][link.output]
            for link in self._links
        ]
        inputs = [
            t.detach().requires_grad_(r) for t, r in zip(sources, self._requires_grad, strict=True)
        ]
        args, kwargs = map_leaves(self._template, lambda slot: inputs[slot.position], _Slot)
        count = 0

        def refill(tensor: Tensor) -> Tensor:
            nonlocal count
            tensor, count = tensor.detach(), count + 1
            if count <= len(self.saved) and (saved := self.saved[count - 1]()):
                if saved.form != _form(tensor):
                    raise self._diverged()
                saved.tensor, saved.version = tensor, tensor._version
            if is_last and count == len(self.saved):
                raise _Complete
            return tensor

        replaying = self.dear.replaying() if self.dear else contextlib.nullcontext()
        hooks = saved_tensors_hooks(refill, lambda tensor: tensor)
        token = saves_left.set((lambda: len(self.saved) - count) if is_last else None)
        try:
            with self._surroundings.restored(), torch.enable_grad(), hooks, replaying:
                output = self.forward(*args, **kwargs)
        except _Complete:
            return []
        finally:
            saves_left.reset(token)
        if count != len(self.saved):
            raise self._diverged()
        return tensors_in(output)

    def _diverged(self) -> RuntimeError:
        return RuntimeError(
            f"{self.name} took another path when it was recomputed. It depends on something that "
            "changed after forward, such as an attribute, a hook, a context manager or Python's "
            f"`random`. Keep that the same until backward, {_LEAVE_OUT}."
        )


class Frame:
    """Consecutive calls that are recomputed together. The graph owns it, through `_Saved`."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._outputs: weakref.WeakKeyDictionary[UntypedStorage, dict[tuple, _Link]]
        self._outputs = weakref.WeakKeyDictionary()

    def links(self, call: Call) -> list[_Link | None]:
        return [
            self._outputs.get(tensor.untyped_storage(), {}).get(_view(tensor))
            if self.calls and _can_link(tensor)
            else None
            for tensor in call.inputs
        ]

    def run(self, call: Call, args: tuple, kwargs: dict) -> Any:
        links = self.links(call)
        self.calls.append(call)
        return call.run(self, links, args, kwargs)

    def note_outputs(self, output: Any) -> None:
        for index, tensor in enumerate(tensors_in(output)):
            if _can_link(tensor):
                views = self._outputs.setdefault(tensor.untyped_storage(), {})
                views[_view(tensor)] = _Link(len(self.calls) - 1, index)

    @torch.compiler.disable
    def replay(self) -> None:
        last = max(index for index, call in enumerate(self.calls) if call.awaited())
        outputs: list[list[Tensor]] = []
        for index, call in enumerate(self.calls[: last + 1]):
            if index < last and isinstance(call.block, FSDPModule):
                call.block.unshard()  # ahead of its own backward, which shards it again
            outputs.append(call.repeat(outputs, index == last))


def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None:
        saved.frame.replay()
    # Taken, so that a retained graph does not keep it.
    tensor, saved.tensor = saved.tensor, None
    assert tensor is not None
    if tensor._version != saved.version:
        raise RuntimeError(
            f"A tensor that {saved.frame.calls[0].name} needs for its gradient was changed by an "
            "in-place operation. Make that operation out of place."
        )
    return tensor
