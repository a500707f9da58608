"""fp8 training for PyTorch Lightning. Importing this package registers its strategies."""

from lightning_fp8 import fabric
from lightning_fp8.callbacks.activation_checkpointing import ActivationCheckpointing
from lightning_fp8.callbacks.monitor import Fp8Monitor
from lightning_fp8.checkpoint.files import CheckpointError
from lightning_fp8.checkpoint.sharded_loading import consolidate
from lightning_fp8.comm.fp16_gradients import register_fp16_hook
from lightning_fp8.fusion.modules import FusedLinears, FusedMLP
from lightning_fp8.health.audit import audit
from lightning_fp8.health.result import Audit
from lightning_fp8.nn.cast import cast_fp16
from lightning_fp8.nn.convert import convert
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.checkpoint_io import SharedMemoryCheckpointIO
from lightning_fp8.plugins.precision import Fp8Precision
from lightning_fp8.plugins.sharded_io import ShardedCheckpointIO
from lightning_fp8.recompute.apply import checkpoint_activations
from lightning_fp8.recompute.report import RecomputeReport
from lightning_fp8.strategies.ddp import Fp16DDPStrategy
from lightning_fp8.strategies.fsdp import Fp8FSDPStrategy

__all__ = [
    "ActivationCheckpointing",
    "Audit",
    "CheckpointError",
    "Fp8FSDPStrategy",
    "Fp8Monitor",
    "Fp8Precision",
    "Fp16DDPStrategy",
    "FusedLinears",
    "FusedMLP",
    "Recipe",
    "RecomputeReport",
    "Report",
    "ShardedCheckpointIO",
    "SharedMemoryCheckpointIO",
    "audit",
    "cast_fp16",
    "checkpoint_activations",
    "consolidate",
    "convert",
    "fabric",
    "register_fp16_hook",
]
