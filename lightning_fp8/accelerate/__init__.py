"""fp8 training under Hugging Face Accelerate."""

from lightning_fp8.accelerate.accelerator import Fp8Accelerator

__all__ = ["Fp8Accelerator"]
