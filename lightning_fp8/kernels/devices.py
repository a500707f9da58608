"""What each device can do in fp8."""

import functools
import importlib.util

import torch


@functools.cache
def capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability of an NVIDIA GPU, or None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.get_device_capability(device)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Whether the kernels that need no fp8 run there."""
    return (capability(device) or (0, 0)) >= (8, 0) and importlib.util.find_spec(
        "triton"
    ) is not None


@functools.cache
def runs_kernels(device: torch.device) -> bool:
    """True on an fp8 GPU, and False on a CPU, which emulates. Raises on any other device."""
    if device.type in ("cpu", "meta"):
        return False
    found = capability(device)
    if found is None:
        cause = f"{device} is not an NVIDIA GPU, and the fp8 kernels run on no other"
    elif found < (8, 9):
        cause = (
            f"{device} has compute capability {found[0]}.{found[1]}, and fp8 tensor cores need "
            "8.9 or later (L4, L40, RTX 40, H100 or newer)"
        )
    elif importlib.util.find_spec("triton") is None:
        cause = "The fp8 kernels need Triton, which is not installed (it is built for Linux only)"
    else:
        return True
    raise RuntimeError(f"{cause}. Pass emulate=True to get the same numerics without the speed.")


@functools.cache
def cublas_has_fine_scaling(device: torch.device) -> bool:
    """Whether cuBLAS itself takes row and block scales: on Hopper, from CUDA 12.9."""
    found = capability(device)
    cuda = tuple(int(part) for part in (torch.version.cuda or "0").split("."))
    return found is not None and found[0] == 9 and cuda >= (12, 9)
