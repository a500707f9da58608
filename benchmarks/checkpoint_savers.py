"""Each way to save a checkpoint, behind one interface."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from lightning_fp8 import SharedMemoryCheckpointIO

PLUGINS = {
    "ours": SharedMemoryCheckpointIO,
    "Lightning": TorchCheckpointIO,
    "Lightning async": lambda: AsyncCheckpointIO(TorchCheckpointIO()),
}
CONTENDERS = [*PLUGINS, "torch thread", "torch process"]


class Saver(NamedTuple):
    # Saves a state, and returns a function that tells if the write has ended.
    save: Callable[[dict], Callable[[], bool]]
    close: Callable[[], None]


def saver(name: str, path: Path, device: str) -> Saver:
    if name not in PLUGINS:
        return _torch_saver(name == "torch process", path, device == "cuda")
    plugin = PLUGINS[name]()

    def ours_ended() -> bool:
        plugin.checkpointer.check()
        return not plugin.checkpointer.pending

    def save(state: dict) -> Callable[[], bool]:
        plugin.save_checkpoint(state, path)
        if name == "Lightning async":
            return plugin._executor.submit(int).done
        return ours_ended if name == "ours" else lambda: True

    return Saver(save, plugin.teardown)


def _torch_saver(in_process: bool, path: Path, on_gpu: bool) -> Saver:
    """`async_save` with its staging buffers and its plan kept between saves."""
    address = f"tcp://127.0.0.1:{find_free_network_port()}"
    dist.init_process_group("gloo", init_method=address, rank=0, world_size=1)
    stager = DefaultStager(StagingOptions(on_gpu, in_process, False, on_gpu))
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    kind = AsyncCheckpointerType.PROCESS if in_process else AsyncCheckpointerType.THREAD

    def save(state: dict) -> Callable[[], bool]:
        options = {"planner": planner, "async_checkpointer_type": kind, "async_stager": stager}
        future = dcp.async_save(state, checkpoint_id=path, **options)
        return lambda: future.done() and future.result() is not None

    return Saver(save, stager.close)
