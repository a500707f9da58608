"""Fabric's "ddp_fp16" strategy."""

from typing import Any

from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_fp8.comm.fp16_gradients import check_scale, register_fp16_hook
from lightning_fp8.strategies.ddp import VARIANTS


class Fp16DDPStrategy(DDPStrategy):
    """Takes `scale`, as `register_fp16_hook` does, and the options of `DDPStrategy`."""

    def __init__(self, *, scale: bool = True, **ddp_options: Any) -> None:
        super().__init__(**ddp_options)
        self.scale = check_scale(scale)

    @override
    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        wrapped = super().setup_module(module)
        register_fp16_hook(wrapped, self.scale)
        return wrapped


for _name, _options in VARIANTS.items():
    STRATEGY_REGISTRY.register(_name, Fp16DDPStrategy, "DDP with fp16 gradients", True, **_options)
