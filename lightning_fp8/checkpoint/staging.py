"""Decides where in the arena each storage goes, and keeps the arena the right size."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import accumulate

import torch
from torch import UntypedStorage

from lightning_fp8.checkpoint.archive import ALIGNMENT
from lightning_fp8.checkpoint.arena import Arena
from lightning_fp8.checkpoint.copies import Copy, Move, Overlapped, holds_already
from lightning_fp8.checkpoint.jobs import Staged
from lightning_fp8.checkpoint.writer import Span

# Enough for two checkpoint callbacks that both keep a last.ckpt.
MAX_SHARING_SAVES = 4


def with_spare_room(size: int) -> int:
    """The spare room takes what differs in saves that share the arena, such as their pickles."""
    return size + size // 32 + (8 << 20)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Stage:
    def __init__(self) -> None:
        self.arena: Arena | None = None
        self.copy: Copy | None = None
        self._prepared: Future[Arena | None] | None = None
        # What the last save put in the arena, and where the free room starts.
        self._sources: list[weakref.ref[UntypedStorage]] = []
        self._spans: list[Span] = []
        self._end = self._sharing_saves = 0

    def prepare(self, size: int, device: torch.device) -> None:
        """Makes an arena in the background. If that fails, the first save will say why."""
        if self.arena is not None or self._prepared is not None:
            return
        prepared = self._prepared = Future()

        def make() -> None:
            arena = None
            with contextlib.suppress(Exception):
                arena = Arena(with_spare_room(size))
                arena.touch()
                if device.type == "cuda":
                    arena.pin(device)
            prepared.set_result(arena)

        threading.Thread(target=make, daemon=False).start()

    def stage_alone(self, sources: list[UntypedStorage], overlapped: Overlapped) -> Staged:
        """Overwrites the arena, which the writer must have finished with."""
        sizes = [source.nbytes() for source in sources]
        *offsets, end = accumulate(map(_aligned, sizes), initial=0)
        # An arena made on a guess may be far too large. One that was filled will be filled again.
        guessed = self._prepared is not None
        self._clear()
        limit = with_spare_room(with_spare_room(end))
        if self.arena is None or self.arena.size < end or (guessed and self.arena.size > limit):
            self.free()
            self.arena = Arena(with_spare_room(end))
        spans = list(zip(offsets, sizes, strict=True))
        moves = list(zip(sources, offsets, strict=True))
        return self._start_copy(sources, spans, end, moves, overlapped)

    def stage_beside(
        self,
        sources: list[UntypedStorage],
        overlapped: Overlapped,
        unchanged: bool,
        is_writing: Callable[[], bool],
    ) -> Staged | None:
        """Shares what the last save staged and adds the rest, or returns None if it will not fit.

        Bytes are compared, unless `unchanged` vouches for the storages that both saves have. Once
        the writer is idle, a copy is as quick as a comparison.
        """
        if self.arena is None or self.copy is None or self._sharing_saves >= MAX_SHARING_SAVES:
            return None
        by_source = {ref(): span for ref, span in zip(self._sources, self._spans, strict=True)}
        spans, moves, end = [], [], self._end
        for index, source in enumerate(sources):
            size, span = source.nbytes(), by_source.get(source)
            if not (unchanged and span and span[1] == size):
                if not (unchanged or is_writing()):
                    return None
                # A gathered or cloned state has new storages, but in the same order.
                span = span or self._spans[min(index, len(self._spans) - 1)]
                if span[1] != size or not self._holds(source, span[0]):
                    moves.append((source, end))
                    span, end = (end, size), end + _aligned(size)
                    if end > self.arena.size:
                        return None
            spans.append(span)
        return self._start_copy(sources, spans, end, moves, overlapped)

    def _holds(self, source: UntypedStorage, offset: int) -> bool:
        assert self.arena is not None
        assert self.copy is not None
        return self.copy.landed.exception() is None and holds_already(self.arena, source, offset)

    def _start_copy(
        self,
        sources: list[UntypedStorage],
        spans: list[Span],
        end: int,
        moves: list[Move],
        overlapped: Overlapped,
    ) -> Staged:
        assert self.arena is not None
        self._end, self._sharing_saves = end, self._sharing_saves + 1
        self.copy = Copy(self.arena, moves, overlapped, self.copy)
        self._sources, self._spans = list(map(weakref.ref, sources)), spans
        return Staged(self.arena.file.fileno(), spans, self.copy.landed)

    def _clear(self) -> None:
        if self._prepared is not None:
            self.arena, self._prepared = self._prepared.result(), None
        if self.copy is not None:
            wait([self.copy.landed])
        self.copy, self._sharing_saves = None, 0

    def free(self) -> None:
        self._clear()
        arena, self.arena = self.arena, None
        if arena is not None:
            arena.free()
