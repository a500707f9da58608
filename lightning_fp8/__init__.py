"""fp8 training for PyTorch Lightning. Importing this package registers the "fp8_fsdp" strategy."""

from lightning_fp8.callbacks.activation_checkpointing import ActivationCheckpointing
from lightning_fp8.checkpoint.files import CheckpointError
from lightning_fp8.nn.convert import convert
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.checkpoint_io import SharedMemoryCheckpointIO
from lightning_fp8.plugins.precision import Fp8Precision
from lightning_fp8.recompute.apply import checkpoint_activations
from lightning_fp8.recompute.report import RecomputeReport
from lightning_fp8.strategies.fsdp import Fp8FSDPStrategy

__all__ = [
    "ActivationCheckpointing",
    "CheckpointError",
    "Fp8FSDPStrategy",
    "Fp8Precision",
    "Recipe",
    "RecomputeReport",
    "Report",
    "SharedMemoryCheckpointIO",
    "checkpoint_activations",
    "convert",
]
