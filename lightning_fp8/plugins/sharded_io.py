"""The Lightning plugin that writes sharded checkpoints synchronously."""

from pathlib import Path
from typing import Any

from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.distributed.device_mesh import DeviceMesh
from typing_extensions import override

from lightning_fp8.checkpoint import files
from lightning_fp8.checkpoint.checkpointer import write_now
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.sharded import ShardedCheckpoint, lay_out
from lightning_fp8.checkpoint.sharded_loading import is_sharded, load_sharded


class ShardedCheckpointIO(TorchCheckpointIO):
    """The default plugin of "fp8_fsdp": Lightning's own, which also takes sharded checkpoints."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any | None = None
    ) -> None:
        if isinstance(checkpoint, ShardedCheckpoint):
            location = Location.of(path, **(storage_options or {}))
            write_now(lay_out(checkpoint, location), location)
        else:
            with files.making_way(Path(path), for_folder=False):
                super().save_checkpoint(checkpoint, path, storage_options)

    @override
    def load_checkpoint(
        self,
        path: _PATH,
        map_location: Any | None = "cpu",
        weights_only: bool | None = None,
        mesh: DeviceMesh | None = None,
    ) -> dict[str, Any]:
        """A folder loads onto the CPU: as this rank's shards of `mesh`, or else whole."""
        if is_sharded(location := Location.of(path)):
            return load_sharded(location, mesh, weights_only)
        return super().load_checkpoint(path, map_location, weights_only)

    @override
    def remove_checkpoint(self, path: _PATH) -> None:
        if is_sharded(location := Location.of(path)):
            files.remove(location)
        else:
            super().remove_checkpoint(path)
