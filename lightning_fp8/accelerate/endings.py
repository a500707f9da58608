"""What the end of a script, and SIGTERM, wait for."""

import atexit
import functools
import os
import signal
import threading
import time
from typing import Any

from lightning_fp8.checkpoint.checkpointer import Checkpointer

# By process, since a fork must leave its parent's alone.
_checkpointers: dict[int, Checkpointer] = {}


def own_checkpointer() -> Checkpointer:
    """All accelerators of a process share it, so that each waits for the others' saves."""
    if os.getpid() not in _checkpointers:
        _checkpointers[os.getpid()] = Checkpointer()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _wait_and_end)
    return _checkpointers[os.getpid()]


def wait_for_all() -> None:
    if checkpointer := _checkpointers.get(os.getpid()):
        checkpointer.close()


@functools.cache
def pause_at_exit() -> None:
    """gloo's threads need the GIL to free a collective's tensors, and abort if Python has ended.

    Nothing joins them while a model holds the group, not even `destroy_process_group`.
    """
    atexit.register(time.sleep, 0.1)


def _wait_and_end(number: int, _: Any) -> None:
    """A container or a scheduler may kill the writer as soon as this process has gone."""
    if checkpointer := _checkpointers.get(os.getpid()):
        checkpointer.drain()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
