"""The trainer's end of the writer process: starts it, hands it jobs and collects their answers.

Answers are peeked at and never consumed, so Ctrl-C or a signal handler can break in anywhere.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from array import array
from concurrent.futures import Future
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from lightning_fp8.checkpoint import files, writer
from lightning_fp8.checkpoint.bundles import Share
from lightning_fp8.checkpoint.files import CheckpointError, Location
from lightning_fp8.checkpoint.memory import anonymous_file

MAX_JOBS = 32

# An empty stand-in for the package keeps its `__init__`, and so Lightning and torch, from loading.
_START_WRITER = """
import socket, sys, types
package = sys.modules["lightning_fp8"] = types.ModuleType("lightning_fp8")
package.__path__ = [sys.argv[1]]
from lightning_fp8.checkpoint.writer import serve
serve(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
"""
# Terminals and schedulers send these to every process of a run. The writer ends with the trainer.
_BLOCKED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
    theirs.setblocking(True)
    return ours, theirs


class Staged(NamedTuple):
    arena: int  # its file descriptor
    spans: list[writer.Span]
    landed: Future[None]


class Job:
    """A save or a removal that the writer has been given."""

    def __init__(
        self, location: Location, is_save: bool, channel: socket.socket, process: subprocess.Popen
    ) -> None:
        self.location, self.is_save = location, is_save
        self._channel, self._process = channel, process
        self._copy_error: BaseException | None = None
        weakref.finalize(self, channel.close).atexit = False

    def release(self, copy_error: BaseException | None = None) -> None:
        """Lets the writer start on this job, or makes it give the job up."""
        self._copy_error = copy_error
        with contextlib.suppress(OSError):  # a dead writer shows in the answer
            self._channel.send(b"no" if copy_error else writer.GO)

    def answer(self, block: bool) -> bytes | None:
        """None while the job is pending, and empty if the writer died."""
        flags = socket.MSG_PEEK | (0 if block else socket.MSG_DONTWAIT)
        try:
            return self._channel.recv(writer.MAX_ANSWER, flags)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return b""

    def failure(self) -> str | None:
        """Waits for the job."""
        answer = self.answer(block=True)
        if self.location.fs is not None:
            self.location.fs.invalidate_cache()
        if answer == writer.DONE:
            return None
        if answer:
            cause = self._copy_error and files.describe(self._copy_error)
            return failure_message(self.location, self.is_save, cause or answer.decode())
        code = self._process.wait()
        if self.location.fs is None:
            files.remove_stale_files(Path(self.location.path).parent)
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        return failure_message(self.location, self.is_save, f"the writer process died ({how})")


def failure_message(location: Location, is_save: bool, cause: str) -> str:
    return f"Could not {'write' if is_save else 'remove'} checkpoint {location.path}: {cause}"


class JobQueue:
    """The jobs whose outcome has not been collected, in the order in which they run."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._writer: tuple[subprocess.Popen, socket.socket] | None = None
        self._generation = 0

    @property
    def has_writer(self) -> bool:
        return self._writer is not None

    def start_writer(self) -> tuple[subprocess.Popen, socket.socket]:
        if self._writer is None:
            ours, theirs = _socket_pair()
            arguments = Path(__file__).parents[1], theirs.fileno(), os.getpid()
            blocked = [getattr(signal, name) for name in _BLOCKED_SIGNALS]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)  # the child inherits it
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START_WRITER, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
                self._writer = process, ours
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                theirs.close()
        return self._writer

    def submit(
        self, location: Location, staged: Staged | None = None, part: Share | None = None
    ) -> Job:
        """A save of `staged`, or else a removal."""
        if len(self.jobs) >= MAX_JOBS:
            self.jobs[-MAX_JOBS].answer(block=True)
        try:
            return self._send(location, staged, part)
        except ConnectionError:
            self.stop_writer()
            if staged is None:
                self.wait()  # a new writer would not know which saves the dead one lost
            return self._send(location, staged, part)

    def _send(self, location: Location, staged: Staged | None, part: Share | None) -> Job:
        process, requests = self.start_writer()
        remote = None
        if location.fs is not None:
            remote = sys.path, dict(os.environ), pickle.dumps(location.fs)
        request = writer.Request(
            location.path, remote, staged and staged.spans, part, self._generation
        )
        ours, theirs = _socket_pair()
        job = Job(location, staged is not None, ours, process)
        with theirs, anonymous_file("lightning_fp8-job") as text:
            pickle.dump(request, text)
            text.flush()
            descriptors = array("i", [theirs.fileno(), text.fileno()])
            if staged is None:
                job.release()
            else:
                descriptors.append(staged.arena)
                staged.landed.add_done_callback(lambda copy: job.release(copy.exception()))
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
            # Sent and noted in one call into C, so that no signal handler runs between the two.
            self.jobs.extend(compress([job], map(requests.sendmsg, [[b"!"]], [rights])))
        return job

    def drain(self) -> bool:
        """Waits for every job and tells if all succeeded. It leaves failures for `check`."""
        return not [job for job in self.jobs.copy() if job.failure()]

    def check(self) -> None:
        """Forgets the jobs that are done. If one failed, waits for the rest and raises."""
        for job in self.jobs.copy():
            if job.answer(block=False) is None:
                return
            if job.failure():
                failures = [failure for other in self.jobs if (failure := other.failure())]
                self._generation += 1
                self.jobs.clear()
                raise CheckpointError("\n".join(failures))
            with contextlib.suppress(ValueError):  # a signal handler was here first
                self.jobs.remove(job)

    def wait(self) -> None:
        self.drain()
        self.check()

    def stop_writer(self) -> None:
        if self._writer is not None:
            (process, requests), self._writer = self._writer, None
            with requests:
                requests.shutdown(socket.SHUT_WR)
            process.wait()
