"""What a conversion did."""

from dataclasses import dataclass, field

from lightning_fp8.nn.history import AmaxHistory
from lightning_fp8.nn.recipe import Recipe


@dataclass(frozen=True)
class Report:
    """Prints as a short summary.

    Attributes:
        converted: Names of the layers that run in fp8.
        skipped: The name of every other linear layer, with its reason.
        emulated: Whether PyTorch emulates fp8 on the device that the conversion was for.
        history: The state of delayed scaling, to save and restore with a run.
    """

    converted: list[str]
    skipped: dict[str, str]
    recipe: Recipe
    emulated: bool
    history: AmaxHistory | None = field(compare=False, repr=False)

    def __str__(self) -> str:
        route = "emulated: same numerics, no speed-up" if self.emulated else "Triton and cuBLAS"
        total = len(self.converted) + len(self.skipped)
        lines = [f"fp8 ({self.recipe}; {route}): {len(self.converted)} of {total} linear layers"]
        by_kind: dict[str, list[str]] = {}
        for name, reason in self.skipped.items():
            by_kind.setdefault(reason.partition(":")[0], []).append(name)
        for first, *others in by_kind.values():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  high precision: {first or 'the model'} ({self.skipped[first]}){more}")
        return "\n".join(lines)
