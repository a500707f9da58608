"""The Lightning plugin that writes sharded checkpoints synchronously."""

from pathlib import Path
from typing import Any

from lightning.fabric.utilities.types import _PATH
from lightning.pytorch.plugins.io import TorchCheckpointIO
from typing_extensions import override

from lightning_fp8.checkpoint import files
from lightning_fp8.checkpoint.checkpointer import write_now
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.sharded import failing_together, holds_shards, lay_out
from lightning_fp8.checkpoint.sharded_loading import is_folder, load_sharded


class ShardedCheckpointIO(TorchCheckpointIO):
    """The default plugin of "fp8_fsdp": Lightning's own, which also takes sharded checkpoints."""

    @override
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _PATH, storage_options: Any | None = None
    ) -> None:
        if holds_shards(checkpoint):
            location = Location.of(path, **(storage_options or {}))
            with failing_together():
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
    ) -> dict[str, Any]:
        """A folder always loads onto the CPU."""
        if is_folder(location := Location.of(path)):
            return load_sharded(location, weights_only)
        return super().load_checkpoint(path, map_location, weights_only)

    @override
    def remove_checkpoint(self, path: _PATH) -> None:
        if is_folder(location := Location.of(path)):
            files.remove(location)
        else:
            super().remove_checkpoint(path)
