"""The GPU route. It has the same functions as `kernels.twins`, and it alone imports Triton."""

from lightning_fp8.kernels.gpu.amax import amax
from lightning_fp8.kernels.gpu.cast import cast, cast_delayed
from lightning_fp8.kernels.gpu.history import advance_history
from lightning_fp8.kernels.gpu.matmul import matmul
from lightning_fp8.kernels.gpu.transpose import transpose

__all__ = ["advance_history", "amax", "cast", "cast_delayed", "matmul", "transpose"]
