"""The precision plugin and the strategies for Lightning Fabric."""

from lightning_fp8.fabric.ddp import Fp16DDPStrategy
from lightning_fp8.fabric.fsdp import Fp8FSDPStrategy
from lightning_fp8.fabric.precision import Fp8Precision

__all__ = ["Fp8FSDPStrategy", "Fp8Precision", "Fp16DDPStrategy"]
