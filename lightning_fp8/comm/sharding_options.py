"""The options of sharding, declared and checked once for every front end."""

from dataclasses import dataclass, fields

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_fp8.nn.choices import check_flags
from lightning_fp8.nn.patterns import Pattern


@dataclass(frozen=True, kw_only=True)
class Options:
    blocks: tuple[Pattern, ...] = ()
    shard_size: int | None = None
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    fp8_all_gather: bool = True
    fp16_gradients: bool = False
    scale: bool = True
    save_distributed_checkpoint: bool = False

    def __post_init__(self) -> None:
        check_flags(**{f.name: getattr(self, f.name) for f in fields(self) if f.type is bool})
        size = self.shard_size
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"shard_size must be a number of ranks, 1 or more, not {size!r}.")
        if not (self.scale or self.fp16_gradients):
            raise ValueError("scale=False would do nothing here. Add fp16_gradients=True.")

    def mesh_shape(self, world_size: int) -> tuple[int, int]:
        """The number of replicas, and the ranks in each."""
        size = self.shard_size or world_size
        if world_size % size:
            raise ValueError(
                f"shard_size={size} does not divide the {world_size} processes into equal groups. "
                "Pass the number of devices in a node, or leave it out to shard over all."
            )
        return world_size // size, size

    def mesh(self, device_type: str) -> DeviceMesh:
        """All ranks must call it."""
        shape = self.mesh_shape(dist.get_world_size())
        if shape[0] == 1:
            return init_device_mesh(device_type, shape[1:], mesh_dim_names=("data_parallel",))
        return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))

    def backend(self, device_type: str) -> str | None:
        """What the process group needs, if not the default."""
        # Clipping and saving send the shards from where they are.
        return "cuda:nccl,cpu:gloo" if self.cpu_offload and device_type == "cuda" else None
