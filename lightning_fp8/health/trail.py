"""Finds where an inf or NaN began, from the scales that a batch's casts made anyway."""

import torch
from torch import Tensor

_PARTS = {"input": "the input of", "weight": "the weight of", "grad": "the gradient that reaches"}


class Trail:
    """The casts of one batch in their order, each with its layer, its operand and its scale.

    A scale is finite only if all of its values are.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.casts: list[tuple[str, str, Tensor]] = []
        self._last: Tensor | None = None
        self._copied: torch.cuda.Event | None = None

    def end(self) -> None:
        """Sends for the last scale, where a fault anywhere before it shows, and does not wait."""
        if self.casts:
            scale = self.casts[-1][2]
            self._last = scale.amax().to("cpu", non_blocking=True)
            if scale.is_cuda:
                self._copied = torch.cuda.current_stream(scale.device).record_event()

    def first_fault(self, look_at_all: bool) -> str | None:
        if self._copied is not None:
            self._copied.synchronize()
        if self._last is None or (not look_at_all and abs(self._last.item()) < torch.inf):
            return None
        is_finite = torch.stack([scale.amax() for *_, scale in self.casts]).isfinite().tolist()
        if all(is_finite):
            return None
        first = is_finite.index(False)
        name, operand, _ = self.casts[first]
        place = f"The first inf or NaN of step {self.step} is in {_PARTS[operand]} {name}."
        if operand == "weight":
            return place
        if not first:
            return f"{place} No fp8 layer ran before it, so look at the batch and the embeddings."
        before, earlier_operand, _ = self.casts[first - 1]
        if operand == "grad" and earlier_operand != "grad":
            return f"{place} Forward was finite up to {before}, so look at the head and the loss."
        return f"{place} It came from {before}, whose operands were finite, or from code after it."
