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
        fused: Names of the outermost modules whose parts run as one.
        unfused: The name of every other module of such a class, with its reason.
        emulated: Whether PyTorch emulates fp8 on the device that the conversion was for.
        history: The state of delayed scaling, to save and restore with a run.
        gathered_in_fp8: Under sharding, the converted layers whose weights travel in fp8.
        gathered_unchanged: Under sharding, every other converted layer, with its reason.
    """

    converted: list[str]
    skipped: dict[str, str]
    fused: list[str]
    unfused: dict[str, str]
    recipe: Recipe
    emulated: bool
    history: AmaxHistory | None = field(compare=False, repr=False)
    gathered_in_fp8: list[str] = field(default_factory=list, compare=False)
    gathered_unchanged: dict[str, str] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        route = "emulated: same numerics, no speed-up" if self.emulated else "Triton and cuBLAS"
        total = len(self.converted) + len(self.skipped)
        lines = [f"fp8 ({self.recipe}; {route}): {len(self.converted)} of {total} linear layers"]
        lines += _reasons("high precision", self.skipped)
        if self.fused:
            more = f" and {len(self.fused) - 1} more" if self.fused[1:] else ""
            lines.append(f"  fused: {self.fused[0] or 'the model'}{more}")
        lines += _reasons("not fused", self.unfused if self.converted else {})
        if self.gathered_in_fp8 or self.gathered_unchanged:
            lines.append(self.all_gather_summary())
        return "\n".join(lines)

    def all_gather_summary(self) -> str:
        head = f"fp8 all-gather: {len(self.gathered_in_fp8)} of {len(self.converted)} fp8 layers"
        return "\n".join([head, *_reasons("gathered unchanged", self.gathered_unchanged)])


def _reasons(label: str, reasons: dict[str, str]) -> list[str]:
    """One line for each kind of reason."""
    by_kind: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_kind.setdefault(reason.partition(":")[0], []).append(name)
    return [
        f"  {label}: {first or 'the model'} ({reasons[first]})"
        + (f" and {len(others)} more" if others else "")
        for first, *others in by_kind.values()
    ]
