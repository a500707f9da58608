"""The writer process. It imports the standard library, and fsspec if it is given a URL.

Each request is one datagram that carries file descriptors: a socket for this job alone, the
job's description, and for a save the arena. The trainer sends `GO` on the job's socket once the
arena is filled, and the writer answers `DONE` or the cause of a failure.
"""

import contextlib
import mmap
import os
import pickle
import select
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from lightning_fp8.checkpoint import files
from lightning_fp8.checkpoint.archive import write_archive
from lightning_fp8.checkpoint.bundles import Bundle, Share, report_failure, write_bundle
from lightning_fp8.checkpoint.folders import write_part

GO, DONE = b"go", b"done"
MAX_ANSWER = 4096
_UNFINISHED = "the copy to shared memory did not finish"
T = TypeVar("T")
Span = tuple[int, int]  # an offset in the arena, and a size


class Request(NamedTuple):
    path: str
    # For a URL: the trainer's `sys.path`, its environment and its pickled file system.
    remote: tuple[list[str], dict[str, str], bytes] | None
    # What `write` takes, or None to remove the file.
    spans: list[Span] | None
    part: Share | None
    # The trainer moves this on when it has reported a failure.
    generation: int


def serve(requests: socket.socket, trainer_pid: int) -> None:
    """Works in order until the trainer has gone and everything that it handed over is done."""
    with contextlib.suppress(OSError):  # so that waking up does not push the trainer off its core
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    failed_generation = None
    while _has_news(requests, trainer_pid):
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 3)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as job, open(descriptors[1], "rb") as text:
            text.seek(0)
            request, answer = pickle.load(text), DONE
            try:
                if not (_has_news(job, trainer_pid) and job.recv(len(GO)) == GO):
                    if request.part is not None and request.part.rank:
                        report_failure(_locate(request), request.part, _UNFINISHED)
                    raise RuntimeError(_UNFINISHED)
                if request.spans is not None:
                    _save(_locate(request), request.spans, request.part, descriptors[2])
                elif request.generation != failed_generation:
                    files.remove(_locate(request))
            except Exception as error:
                failed_generation = request.generation
                answer = files.describe(error).encode(errors="replace")[:MAX_ANSWER]
            for arena in descriptors[2:]:
                os.close(arena)
            try:
                job.send(answer)
            except OSError:
                if answer != DONE:  # nobody is left to raise it
                    print(f"Checkpoint {request.path}: {answer.decode()}", file=sys.stderr)


def _has_news(connection: socket.socket, trainer_pid: int) -> bool:
    """False once the trainer is dead. Its forks, such as data loaders, keep its sockets open."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while os.getppid() == trainer_pid:
        if poller.poll(500):
            return True
    return bool(poller.poll(0))


def _locate(request: Request) -> files.Location:
    if request.remote is None:
        return files.Location(request.path)
    sys.path[:], environment, pickled = request.remote
    os.environ.clear()
    os.environ.update(environment)
    fs = pickle.loads(pickled)
    fs.clear_instance_cache()  # so that the next job has fresh credentials and listings
    return files.Location(request.path, fs)


def _save(location: files.Location, spans: list[Span], part: Share | None, arena: int) -> None:
    memory = memoryview(mmap.mmap(arena, 0, prot=mmap.PROT_READ))
    write(location, part, spans, lambda span: memory[span[0] : sum(span)])


def write(
    location: files.Location, part: Share | None, sources: list[T], view: Callable[[T], memoryview]
) -> None:
    """Writes a rank's part of a folder, or else a file from its storages and then its pickle."""
    if isinstance(part, Bundle):
        write_bundle(location, part, map(view, sources))
    elif part is not None:
        write_part(location, part, map(view, sources))
    else:
        with files.replacing(location) as file:
            write_archive(file, view(sources[-1]), map(view, sources[:-1]))
