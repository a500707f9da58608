"""The options of sharding, declared and checked once for every front end."""

from dataclasses import dataclass, fields

from lightning_fp8.nn.patterns import Pattern


@dataclass(frozen=True, kw_only=True)
class Options:
    blocks: tuple[Pattern, ...]
    shard_size: int | None
    reshard_after_forward: bool
    cpu_offload: bool
    fp8_all_gather: bool
    fp16_gradients: bool
    scale: bool
    save_distributed_checkpoint: bool

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool and not isinstance(value := getattr(self, field.name), bool):
                raise TypeError(f"{field.name} must be True or False, not {value!r}.")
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
