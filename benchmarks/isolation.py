"""Runs a benchmark in a process of its own, so that a crash or a hang loses nothing else."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

_context = multiprocessing.get_context("forkserver")


def preload(modules: list[str]) -> None:
    """Imports these once for all later benchmarks. None of them may start CUDA."""
    _context.set_forkserver_preload(modules)


def run_isolated(function: str, args: tuple, seconds: float) -> Iterator[tuple[str, object]]:
    """The names and figures that "module.function" yields, then ("error", cause) if it fails."""
    deadline = time.monotonic() + seconds
    receiver, sender = _context.Pipe(duplex=False)
    process = _context.Process(target=_send_figures, args=(function, args, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(0, deadline - time.monotonic())):
            if (figures := receiver.recv()) is None:
                return
            yield figures
        yield "error", f"out of time after {seconds:.0f} s"
    except EOFError:
        process.join()
        yield "error", f"the process died with exit code {process.exitcode}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _send_figures(function: str, args: tuple, sender: Connection) -> None:
    os.setsid()  # so that test workers and compilers are stopped with it
    module, _, name = function.rpartition(".")
    try:
        for figures in getattr(importlib.import_module(module), name)(*args):
            sender.send(figures)
    except Exception as error:
        traceback.print_exc()
        sender.send(("error", f"{type(error).__name__}: {error}"))
    sender.send(None)
