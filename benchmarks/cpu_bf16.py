"""bf16 at the speed of fp32, for CPUs without bf16 instructions, where it is up to 50x slower."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.dtype == torch.bfloat16:
        return _product(a.float(), b.float()).bfloat16()
    return torch.mm(a, b, out=a.new_empty(0))  # the overload that is not replaced


@contextlib.contextmanager
def bf16_through_fp32(device: str) -> Iterator[None]:
    """On a CPU, products and attention take bf16 operands, add in fp32 and round the result."""
    if device != "cpu":
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library, sdpa_kernel(SDPBackend.MATH):
        with warnings.catch_warnings(action="ignore"):
            library.impl("mm", _product, "CPU")
        yield
