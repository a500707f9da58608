"""Finds where an inf or NaN began, from the scales that a batch's casts made anyway."""

import math

import torch
from torch import Tensor

_PARTS = {"input": "the input of", "weight": "the weight of", "grad": "the gradient that reaches"}


class Trail:
    """The layer and the operand of each cast in one batch, in their order.

    A scale is finite only if all of its values are.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.casts: list[tuple[str, str]] = []
        self._scales: list[Tensor] = []
        self._largest = torch.empty(0, device="cpu")
        self._copied: torch.cuda.Event | None = None

    def note(self, layer: str, operand: str, scale: Tensor) -> None:
        self.casts.append((layer, operand))
        self._scales.append(scale)

    def end(self) -> None:
        """Sends for one number from each scale, and does not wait."""
        if scales := self._scales:
            device, self._scales = scales[0].device, []
            largest = [each.to(device) for each in torch._foreach_norm(scales, math.inf)]
            self._largest = torch.stack(largest).to("cpu", non_blocking=True)
            if device.type == "cuda":
                self._copied = torch.cuda.current_stream(device).record_event()

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def first_fault(self) -> str | None:
        if self._copied is not None:
            self._copied.synchronize()
        is_finite = list(map(math.isfinite, self._largest.tolist()))
        if all(is_finite):
            return None
        first = is_finite.index(False)
        name, operand = self.casts[first]
        place = f"The first inf or NaN of step {self.step} is in {_PARTS[operand]} {name}."
        if operand == "weight":
            return place
        if not first:
            return f"{place} No cast was seen before it, so look at the batch and the embeddings."
        before, earlier_operand = self.casts[first - 1]
        if operand == "grad" and earlier_operand != "grad":
            return f"{place} Forward was finite up to {before}, so look at the head and the loss."
        return f"{place} The last layer with finite operands was {before}."
