"""The device, the versions, and what each recipe runs through."""

import platform
from importlib import metadata

import torch

from lightning_fp8.kernels import devices
from lightning_fp8.nn.recipe import RECIPES

PACKAGES = "lightning_fp8", "torch", "triton", "lightning", "accelerate"


def find_device(name: str | None) -> torch.device:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in gpus)]
    if name is None:
        name = "cuda" if gpus else "cpu"
    if name not in choices:
        cause = "" if gpus else f" {_why_no_gpu()}."
        raise ValueError(f"Cannot check device {name!r}.{cause} Choose from {', '.join(choices)}.")
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def describe(device: torch.device) -> dict[str, str]:
    hardware = platform.machine()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
        if devices.capability(device):
            hardware += f", compute capability {gpu.major}.{gpu.minor}"
    return {
        **{name: _version(name) for name in PACKAGES},
        "Python": f"{platform.python_version()} on {platform.system()}",
        "torch's CUDA": torch.version.cuda or "none",
        "device": f"{device} ({hardware})",
    }


def why_no_fp8(device: torch.device) -> str | None:
    """The cause and the way out, or None where the fp8 kernels run."""
    try:
        if devices.runs_kernels(device):
            return None
    except RuntimeError as error:
        return str(error)
    way_out = "Pass --device cuda to check the GPU"
    if not torch.cuda.is_available():
        way_out = f"{_why_no_gpu()}. The kernels need an NVIDIA L4, L40, RTX 40, H100 or newer"
    return f"A CPU emulates fp8, with the same numerics and none of the speed.\n  {way_out}."


def recipe_routes(device: torch.device) -> dict[str, str]:
    if why_no_fp8(device):
        when = "" if device.type == "cpu" else ", and only with emulate=True"
        return dict.fromkeys(RECIPES, f"emulated in PyTorch{when}")
    products = dict.fromkeys(RECIPES, "cuBLAS products")
    if not devices.cublas_has_fine_scaling(device):
        products["rowwise"] = "torch's rowwise products, rounded to bf16"
        products["blockwise"] = "Triton products (cuBLAS's need Hopper and CUDA 12.9)"
    return {name: f"Triton casts, {through}" for name, through in products.items()}


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "This build of torch has no CUDA"
    return "torch finds no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
