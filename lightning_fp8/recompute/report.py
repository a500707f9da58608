"""Says what is recomputed."""

from collections import Counter
from dataclasses import dataclass

MODES = ("none", "selective", "full")


@dataclass
class RecomputeReport:
    """`modes` maps each chosen module's name to "full", "selective" or "none".

    Under a memory budget, the first backward fills in the choice and the two sizes.
    """

    modes: dict[str, str]
    chunk_size: int = 1
    saved_bytes: int | None = None
    plain_bytes: int | None = None

    def __str__(self) -> str:
        counts = Counter(self.modes.values())
        words = {"full": "recomputed in full", "selective": "selectively", "none": "not at all"}
        text = ", ".join(f"{counts[mode]} {words[mode]}" for mode in words if counts[mode])
        if not counts["full"]:
            text = text.replace(" ", " recomputed ", 1)
        if self.chunk_size > 1:
            text += f", in chunks of {self.chunk_size}"
        if self.saved_bytes is not None and self.plain_bytes is not None:
            text += (
                f"; a step saves {self.saved_bytes / 1e6:,.1f} of {self.plain_bytes / 1e6:,.1f} MB"
            )
        return f"Activation checkpointing of {len(self.modes)} modules: {text}."
