"""The GPU route. It has the same functions as the twins, and is imported only once it is needed."""

from lightning_fp8.kernels.gpu.activation_gradients import cast_activation_gradients
from lightning_fp8.kernels.gpu.amax import amax
from lightning_fp8.kernels.gpu.cast import cast
from lightning_fp8.kernels.gpu.history import advance_history
from lightning_fp8.kernels.gpu.matmul import matmul
from lightning_fp8.kernels.gpu.norm import norm_backward, norm_statistics
from lightning_fp8.kernels.gpu.rotary import rotate
from lightning_fp8.kernels.gpu.transpose import transpose

__all__ = [
    "advance_history",
    "amax",
    "cast",
    "cast_activation_gradients",
    "matmul",
    "norm_backward",
    "norm_statistics",
    "rotate",
    "transpose",
]
