"""Compiles the launches that meta tensors cause, for a GPU that is not here."""

import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lightning_fp8.kernels import devices


def compile_launches(monkeypatch, arch):
    """Returns a list that gains the compiled kernel of each launch from now on."""
    launches, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: f"offline sm_{arch}",
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        launches.append(run(kernel, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(devices, "runs_kernels", lambda device: True)
    monkeypatch.setattr(devices, "runs_triton", lambda device: True)
    monkeypatch.setattr(devices, "cublas_has_fine_scaling", lambda device: False)
    return launches


def opcodes(kernel, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    return Counter(re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", listing))
