"""Reads Accelerate's FSDP2 options as ours."""

from typing import Any

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from lightning_fp8.accelerate.settings import Settings
from lightning_fp8.comm.sharding_options import Options
from lightning_fp8.nn.choices import suggestion


def shard_on_cpu_too(accelerator: Accelerator, plugin: Any) -> None:
    """There Accelerate would silently use DDP, and a rehearsal would test something else."""
    if accelerator.distributed_type == DistributedType.MULTI_CPU:
        accelerator.state.fsdp_plugin = plugin or FullyShardedDataParallelPlugin()
        accelerator.state.distributed_type = DistributedType.FSDP
        PartialState._shared_state["distributed_type"] = DistributedType.FSDP


def unserved_option(options: dict[str, Any]) -> str | None:
    """`options` are named as the plugin's attributes."""
    names = "ignored_modules", "min_num_params", "activation_checkpointing_offload"
    return next((f"fsdp_{name}" for name in names if options.get(name)), None)


def sharding_options(accelerator: Accelerator, model: nn.Module, settings: Settings) -> Options:
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.parallelism_config
    classes = {type(module).__name__: type(module) for module in model.modules()}
    blocks = []
    for name in map(str.strip, plugin.transformer_cls_names_to_wrap or ()):
        if name not in classes:
            raise ValueError(
                f"fsdp_transformer_layer_cls_to_wrap names {name!r}, which is not in the model."
                + suggestion(name, classes)
            )
        blocks.append(classes[name])
    return Options(
        blocks=tuple(blocks),
        shard_size=mesh.dp_shard_size if mesh else None,
        reshard_after_forward=plugin.reshard_after_forward is not False,
        cpu_offload=isinstance(plugin.cpu_offload, CPUOffloadPolicy),
        fp8_all_gather=settings.fp8_all_gather,
        fp16_gradients=settings.fp16_gradients,
        scale=settings.scale,
    )
