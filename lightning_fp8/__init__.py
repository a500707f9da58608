"""fp8 training for PyTorch Lightning. Importing this package registers the "fp8_fsdp" strategy."""

from lightning_fp8.checkpoint.files import CheckpointError
from lightning_fp8.nn.convert import convert
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.checkpoint_io import SharedMemoryCheckpointIO
from lightning_fp8.plugins.precision import Fp8Precision
from lightning_fp8.strategies.fsdp import Fp8FSDPStrategy

__all__ = [
    "CheckpointError",
    "Fp8FSDPStrategy",
    "Fp8Precision",
    "Recipe",
    "Report",
    "SharedMemoryCheckpointIO",
    "convert",
]
