"""Finds and controls the real writer process."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import psutil

from lightning_fp8.checkpoint import staging
from lightning_fp8.checkpoint.jobs import Job, JobQueue


def writers(parent=None):
    def is_writer(process):
        with contextlib.suppress(psutil.Error):
            return any("checkpoint.writer" in word for word in process.cmdline())

    return list(filter(is_writer, psutil.Process(parent).children()))


def arena_bytes():
    """The memory in this process's arenas."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "lightning_fp8-arena" in os.readlink(link):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


class SlowDisk:
    """The slowest disk there can be: the writer is stopped unless the trainer is waiting for it."""

    def __init__(self, monkeypatch):
        self.waits = 0
        start, stop, answer = JobQueue.start_writer, JobQueue.stop_writer, Job.answer

        def start_stopped(queue):
            process, requests = start(queue)
            process.send_signal(signal.SIGSTOP)
            return process, requests

        def resume_and_stop(queue):
            if queue.has_writer:
                start(queue)[0].send_signal(signal.SIGCONT)
            stop(queue)

        def run_while_waiting(job, block):
            is_trainer = threading.current_thread() is threading.main_thread()
            if block and is_trainer and answer(job, False) is None:
                self.waits += 1
                job._process.send_signal(signal.SIGCONT)
                answer(job, True)
                job._process.send_signal(signal.SIGSTOP)
            return answer(job, block)

        monkeypatch.setattr(JobQueue, "start_writer", start_stopped)
        monkeypatch.setattr(JobQueue, "stop_writer", resume_and_stop)
        monkeypatch.setattr(Job, "answer", run_while_waiting)


def count_staged_bytes(monkeypatch):
    """A list that gets the number of bytes which each save copies."""
    counts, copy = [], staging.Copy

    def counting_copy(arena, moves, *rest):
        counts.append(sum(source.nbytes() for source, _ in moves))
        return copy(arena, moves, *rest)

    monkeypatch.setattr(staging, "Copy", counting_copy)
    return counts


def run_script(code, folder, before=(), **options):
    """Runs `code` as a script with no `__main__` guard."""
    (folder / "script.py").write_text(textwrap.dedent(code))
    command = [*before, sys.executable, "script.py"]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=200, **options
    )
