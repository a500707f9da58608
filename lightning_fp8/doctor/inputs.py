"""The data that the checks run on."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lightning_fp8.kernels.layout import SLOT_AMAX, SLOT_SIZE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SCALINGS = "tensor", "row", "1x128", "128x128"
ALIGNED, RAGGED = (128, 256), (137, 144)
# More tiles than a launch has programs, so that they loop and can race.
LARGE = 4099, 4112


class Inputs:
    """Random tensors, the same in each run and for each device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)
        # Triton's interpreter, which is how a CPU runs the kernels, would take minutes.
        self.large = [] if device.type == "cpu" else [LARGE]

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype)

    def matrix(self, rows: int, cols: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Magnitudes vary along both axes, so that a misplaced scale shows."""
        sizes = torch.logspace(-1, 0, cols) * torch.logspace(0, 1, rows)[:, None]
        return (self.normal(rows, cols) * sizes.to(self.device)).to(dtype)

    def slot(self, remembered: float) -> Tensor:
        slot = torch.zeros(SLOT_SIZE, device=self.device)
        slot[SLOT_AMAX] = remembered
        return slot


# A check yields the name of each case before it runs that case, and raises if it fails.
Check = Callable[[Inputs], Iterator[str]]


def named(x: Tensor) -> str:
    return f"{'x'.join(map(str, x.shape))} {str(x.dtype).removeprefix('torch.')}"
