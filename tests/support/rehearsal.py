"""Makes the CPU pass for an H100, so that the whole GPU route runs on it."""

import torch.nn.functional as F

from lightning_fp8.kernels import devices
from tests.support import cublas, interpreter


def install():
    interpreter.repair()
    devices.runs_kernels = devices.runs_triton = lambda device: device.type == "cpu"
    devices.cublas_has_fine_scaling = lambda device: True
    F.scaled_mm = cublas.scaled_mm
