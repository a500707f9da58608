"""Copies live storages to the arena, and tells when the bytes have landed."""

import ctypes
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from itertools import groupby

import torch
from torch import Tensor, UntypedStorage

from lightning_fp8.checkpoint.arena import Arena

# Under this, the call costs more than torch's threads gain.
_SMALL_BYTES = 1 << 18
# A slice of this copies in half the time of a call to `ctypes.memmove`.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(0)).cast("B")
_COMPARED_WORDS = 1 << 20
Move = tuple[UntypedStorage, int]  # a source, and its offset in the arena
Overlapped = dict[UntypedStorage, Tensor]


class Copy:
    """Once this is made, later work may change any source that is not in `overlapped`.

    Sources on a GPU are copied on its current stream, so the host does not wait. Overlapped ones
    go on a stream of their own, or from a CPU in a thread, and must not change before `hold`.
    """

    def __init__(
        self,
        arena: Arena,
        moves: list[Move],
        overlapped: Overlapped,
        earlier: "Copy | None",
    ) -> None:
        self.landed: Future[None] = Future()
        self._side_events: list[tuple[torch.device, torch.cuda.Event]] = []
        self._host_copied = threading.Event()
        self._earlier = earlier
        self._versions = [(tensor, tensor._version) for tensor in overlapped.values()]
        self._torn, self._lock = False, threading.RLock()
        groups: dict[tuple[bool, torch.device], list[Move]] = defaultdict(list)
        for kind, run in groupby(moves, lambda move: (move[0] in overlapped, move[0].device)):
            groups[kind] += run

        events, on_host = [], []
        # The overlapped ones last, or the others would queue behind them for the copy engine.
        for (overlaps, device), group in sorted(groups.items(), key=lambda item: item[0][0]):
            if device.type == "cuda":
                events.append(self._start_on_gpu(arena, group, device, overlaps))
            elif overlaps and device.type == "cpu":
                on_host = group
            else:
                _copy(arena, group, device)
        if events or on_host or (earlier and not earlier.landed.done()):
            # The thread holds `moves`, so no source is freed and reused before it has been read.
            work = arena, on_host, events, moves
            threading.Thread(target=self._finish, args=work, daemon=False).start()
        else:
            self._finish(arena, [], [], moves)

    def _start_on_gpu(
        self, arena: Arena, moves: list[Move], gpu: torch.device, overlaps: bool
    ) -> torch.cuda.Event:
        arena.pin(gpu)
        event, stream = torch.cuda.Event(blocking=True), torch.cuda.current_stream(gpu)
        if overlaps:
            current, stream = stream, torch.cuda.Stream(gpu)
            stream.wait_stream(current)
            self._side_events.append((gpu, event))
        with torch.cuda.stream(stream):
            _copy(arena, moves, gpu)
            event.record(stream)
        return event

    def _finish(
        self, arena: Arena, on_host: list[Move], events: list[torch.cuda.Event], _: list[Move]
    ) -> None:
        try:
            _copy(arena, on_host, torch.device("cpu"))
            self._host_copied.set()
            for event in events:
                event.synchronize()
            if self._note_writes():
                raise RuntimeError(
                    "a parameter or optimizer state changed outside the optimizer's step while it "
                    "was being copied. Leave out overlap=True."
                )
            if self._earlier is not None:
                self._earlier.landed.result()
        except Exception as error:
            self._host_copied.set()
            self.landed.set_exception(error)
        else:
            self.landed.set_result(None)

    def _note_writes(self) -> bool:
        """Whether an overlapped source changed before the copy landed or was held."""
        with self._lock:
            self._torn |= any(tensor._version != version for tensor, version in self._versions)
            self._versions = []
            return self._torn

    def hold(self) -> None:
        """Work that is started after this call may change the overlapped sources."""
        if self._earlier is not None:
            self._earlier.hold()
        self._note_writes()
        self._host_copied.wait()
        for gpu, event in self._side_events:
            torch.cuda.current_stream(gpu).wait_event(event)
        self._side_events = []


def _copy(arena: Arena, moves: list[Move], device: torch.device) -> None:
    on_cpu, on_gpu = device.type == "cpu", device.type == "cuda"
    for source, offset in moves:
        size = source.nbytes()
        if on_cpu and size < _SMALL_BYTES:
            start, target = source.data_ptr(), arena.address + offset
            _MEMORY[target : target + size] = _MEMORY[start : start + size]
        elif size:
            live = _as_words(source)
            staged = arena.bytes[offset : offset + size].view(live.dtype)
            staged.copy_(live, non_blocking=on_gpu)


def _as_words(storage: UntypedStorage) -> Tensor:
    """On a CPU, torch copies and compares wide integers faster than bytes."""
    word = torch.uint8 if storage.nbytes() % 8 or storage.data_ptr() % 8 else torch.int64
    return torch.empty(0, dtype=word, device=storage.device).set_(storage)


def holds_already(arena: Arena, source: UntypedStorage, offset: int) -> bool:
    """Whether the arena has the bytes of `source`. It is read in pieces, to spare GPU memory."""
    live = _as_words(source)
    staged = arena.bytes[offset : offset + source.nbytes()].view(live.dtype)
    pieces = zip(live.split(_COMPARED_WORDS), staged.split(_COMPARED_WORDS), strict=True)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pieces)
