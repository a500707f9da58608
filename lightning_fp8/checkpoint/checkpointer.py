"""Saves states in the background, in the order of the calls."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lightning_fp8.checkpoint import files, peers, writer
from lightning_fp8.checkpoint.arena import check_room
from lightning_fp8.checkpoint.bundles import Share, report_failure
from lightning_fp8.checkpoint.files import CheckpointError, Location
from lightning_fp8.checkpoint.jobs import Job, JobQueue, failure_message
from lightning_fp8.checkpoint.pickling import host_bytes, split
from lightning_fp8.checkpoint.sharded import Shards
from lightning_fp8.checkpoint.staging import Stage, with_spare_room


class Checkpointer:
    """Belongs to the process that made it. A failed job raises in the next call that finds it."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise RuntimeError(
                "Asynchronous checkpoints need Linux. Checkpoint synchronously here."
            )
        self._queue, self._stage = JobQueue(), Stage()
        self._staging = threading.Lock()
        # Unlike `atexit`, this also runs in a process of `multiprocessing`, and never in a fork.
        Finalize(self, _close, (self._queue, self._stage), exitpriority=0)

    @property
    def pending(self) -> list[tuple[Location, bool]]:
        """Each job not known to be done, and whether it is a save."""
        return [(job.location, job.is_save) for job in self._queue.jobs]

    def prepare(self, size: int, device: torch.device) -> None:
        """Gets ready, in the background, for a state of about `size` bytes on `device`."""
        check_room(with_spare_room(size))
        self._queue.start_writer()
        self._stage.prepare(size, device)

    def save(
        self,
        state: Any,
        location: Location,
        overlapped: Iterable[Tensor] = (),
        unchanged: bool = False,
    ) -> None:
        """Returns once `state` may change, apart from `overlapped`, which must await `hold`.

        `unchanged` promises that no tensor was written to since the last call of `save`.
        """
        exiting = not threading.main_thread().is_alive()
        # The lock is taken if a signal handler, or another thread, has broken into a save.
        if exiting or not location.suits_writer or self._staging.locked():
            self.save_now(state, location)
            return
        sources, part = _sources_and_part(state)
        with self._staging, _telling_rank_zero(location, part):
            late = {t.untyped_storage(): t for t in overlapped}
            staged = None
            if unchanged or self._is_writing():
                staged = self._stage.stage_beside(sources, late, unchanged, self._is_writing)
            if staged is None:
                self._queue.drain()
                staged = self._stage.stage_alone(sources, late)
            job = self._queue.submit(location, staged, part)
        if part is None or part.rank == 0:  # whose job ends after those of all other ranks
            peers.announce_write(lambda: job.answer(block=True))
        else:
            threading.Thread(target=_watch, args=(job, part), daemon=False).start()
        self.check()

    def _is_writing(self) -> bool:
        return any(job.answer(block=False) is None for job in self._queue.jobs[-1:])

    def save_now(self, state: Any, location: Location) -> None:
        """Writes from this process, after the pending jobs. It needs no arena."""
        self._queue.drain()
        write_now(state, location)
        self.check()

    def remove(self, location: Location) -> None:
        """Removes the file after the saves before it, unless one of them fails."""
        self.check()
        if self._queue.has_writer and location.suits_writer:
            self._queue.submit(location)
        else:
            self._queue.wait()
            files.remove(location)

    def hold(self) -> None:
        """Call this before anything changes the tensors that a save was told to overlap."""
        if self._stage.copy is not None:
            self._stage.copy.hold()

    def check(self) -> None:
        self._queue.check()

    def drain(self) -> bool:
        """Waits like `wait`, but returns False on a failure and leaves it for the next call."""
        return self._queue.drain()

    def wait(self) -> None:
        """Also for the saves that other ranks have started."""
        self._queue.wait()
        peers.await_announced_writes()

    def close(self) -> None:
        """Waits, then gives back the memory and the writer. A later save gets new ones."""
        _close(self._queue, self._stage)


@contextlib.contextmanager
def _telling_rank_zero(location: Location, part: Share | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if part is not None and part.rank:
            report_failure(location, part, files.describe(error))
        raise


def _watch(job: Job, part: Share) -> None:
    if job.answer(block=True) == b"":
        report_failure(job.location, part, "its writer process died")


def write_now(state: Any, location: Location) -> None:
    sources, part = _sources_and_part(state)
    try:
        writer.write(location, part, sources, host_bytes)
    except OSError as error:
        raise CheckpointError(failure_message(location, True, files.describe(error))) from error


def _sources_and_part(state: Any) -> tuple[list[UntypedStorage], Share | None]:
    return state if isinstance(state, Shards) else (split(state), None)


def _close(queue: JobQueue, stage: Stage) -> None:
    queue.drain()
    try:
        queue.check()
    finally:
        queue.stop_writer()
        stage.free()
