"""One block of memory that the trainer, the GPU and the writer all reach."""

import contextlib
import ctypes
import mmap
import os

import torch

from lightning_fp8.checkpoint.memory import anonymous_file, available_bytes

_PINNED_FOR_ALL_GPUS = 1
_WAY_OUT = "Free some memory, save less (save_weights_only=True), or checkpoint synchronously."


def check_room(size: int) -> None:
    if size > (available := available_bytes()):
        raise MemoryError(
            f"Staging this checkpoint takes {size / 1e6:,.0f} MB of host memory, and only "
            f"{available / 1e6:,.0f} MB are available. {_WAY_OUT}"
        )


class Arena:
    def __init__(self, size: int) -> None:
        check_room(size)
        self.size = size
        self.file = anonymous_file("lightning_fp8-arena")
        self._pinned_on: torch.device | None = None
        try:
            os.posix_fallocate(self.file.fileno(), 0, size)
            memory = mmap.mmap(self.file.fileno(), size)
        except OSError as error:
            self.file.close()
            raise MemoryError(
                f"Could not get {size / 1e6:,.0f} MB of shared memory to stage this checkpoint "
                f"({error}). {_WAY_OUT}"
            ) from error
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()

    def touch(self) -> None:
        """Takes the page faults that the first copy would."""
        ctypes.memset(self.address, 0, self.size)

    def pin(self, gpu: torch.device) -> None:
        if self._pinned_on is not None:
            return
        with torch.cuda.device(gpu):
            runtime = torch.cuda.cudart()
            error = runtime.cudaHostRegister(self.address, self.size, _PINNED_FOR_ALL_GPUS)
        if int(error):
            with contextlib.suppress(RuntimeError):  # CUDA reports it again at the next launch
                torch.ones(1, device=gpu)
            raise MemoryError(
                f"CUDA could not pin {self.size / 1e6:,.0f} MB of host memory to stage this "
                f"checkpoint ({runtime.cudaGetErrorString(error)}). {_WAY_OUT}"
            )
        self._pinned_on = gpu

    def free(self) -> None:
        """Nothing may be reading or writing it."""
        if self._pinned_on is not None:
            with torch.cuda.device(self._pinned_on):
                torch.cuda.cudart().cudaHostUnregister(self.address)
        with self.file:
            self.file.truncate(0)  # forked data loaders have it open too
