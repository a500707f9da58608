"""The keys of the `lightning_fp8:` section, which are also flags and arguments."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

from lightning_fp8.nn.choices import check_choice, check_flags
from lightning_fp8.nn.options import Options
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.recompute.options import Options as RecomputeOptions

SECTION = "lightning_fp8"
# How the launcher hands the section to its workers, in JSON.
VARIABLE = "LIGHTNING_FP8_SETTINGS"
SPLIT_LAYERS = "tensor, context or sequence parallelism"


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


_LAYER_DEFAULTS = _defaults(Options.parse) | {field.name: field.default for field in fields(Recipe)}
_SWITCHES = {
    "fp8": True,
    "fp16_gradients": False,
    "scale": True,
    "fp8_all_gather": True,
    "async_checkpoint": False,
}
DEFAULTS = _LAYER_DEFAULTS | {"activation_checkpointing": False} | _SWITCHES


@dataclass(frozen=True)
class Setup:
    """What Accelerate's own options ask for."""

    mixed_precision: str
    num_processes: int
    fsdp_version: int | None
    fsdp_recomputes: bool
    fsdp_unserved: str | None  # an option of FSDP that has no counterpart
    other_fp8: str | None  # the option that turns on torchao or Transformer Engine
    other_engine: str | None  # such as DeepSpeed


@dataclass(frozen=True)
class Settings:
    layers: Options | None  # None with `fp8: false`
    recompute: RecomputeOptions | None
    fp16_gradients: bool
    scale: bool
    fp8_all_gather: bool
    async_checkpoint: bool
    given: frozenset[str]

    @classmethod
    def parse(cls, section: dict[str, Any]) -> "Settings":
        for key in section:
            check_choice(f"{SECTION} key", key, DEFAULTS)
        switches = {name: section.get(name, default) for name, default in _SWITCHES.items()}
        check_flags(**switches)
        layer_options = {key: value for key, value in section.items() if key in _LAYER_DEFAULTS}
        layers = Options.parse(**layer_options) if switches.pop("fp8") else None
        if layers is None and (idle := section.keys() & {*_LAYER_DEFAULTS, "fp8_all_gather"}):
            raise ValueError(f"{min(idle)} would do nothing with fp8: false. Leave one out.")
        if "scale" in section and not switches["fp16_gradients"]:
            raise ValueError("scale would do nothing here. Add fp16_gradients: true.")
        recompute = _recompute_options(section.get("activation_checkpointing", False))
        return cls(layers, recompute, **switches, given=frozenset(section))

    def check(self, setup: Setup) -> None:
        """Refuses what would do nothing, or clash, beside Accelerate's own options."""
        if setup.other_engine is not None:
            raise ValueError(
                f"{SECTION} does not work with {setup.other_engine}. Use DDP or FSDP2 instead."
            )
        if self.layers is not None and setup.other_fp8 is not None:
            raise ValueError(
                f"{setup.other_fp8} is for torchao or Transformer Engine, which clash with "
                f"{SECTION}. Leave it out, and use mixed_precision: bf16."
            )
        if self.layers is not None and setup.mixed_precision == "fp16":
            raise ValueError("fp8 layers go with bf16, not fp16. Use mixed_precision: bf16.")
        if self.layers is not None and setup.fsdp_version == 1:
            raise ValueError("FSDP1 flattens the weights that fp8 casts. Set fsdp_version: 2.")
        if setup.fsdp_unserved is not None:
            raise ValueError(
                f"{SECTION} shards block by block, without {setup.fsdp_unserved}. Leave it out."
            )
        if "fp8_all_gather" in self.given and setup.fsdp_version is None:
            raise ValueError(
                "fp8_all_gather would do nothing without FSDP2. Leave it out, or set "
                "distributed_type: FSDP and fsdp_version: 2."
            )
        if self.fp16_gradients and setup.num_processes < 2:
            raise ValueError(
                "fp16_gradients would do nothing in one process, which sends no gradient. Leave it "
                "out, or start more processes."
            )
        if self.layers is None and setup.fsdp_version is not None:
            raise ValueError("Under FSDP, the other features need fp8. Leave out fp8: false.")
        if self.recompute is not None and setup.fsdp_recomputes:
            raise ValueError(
                "activation_checkpointing and fsdp_activation_checkpointing do the same. Keep one."
            )


def _recompute_options(value: Any) -> RecomputeOptions | None:
    if isinstance(value, bool):
        return RecomputeOptions.parse() if value else None
    if isinstance(value, str):
        return RecomputeOptions.parse(granularity=value)
    if not isinstance(value, dict):
        raise TypeError(
            "activation_checkpointing takes true, a granularity, or options such as "
            f"{{memory_budget: 0.5}}, not {value!r}."
        )
    for key in value:
        check_choice("activation_checkpointing key", key, _defaults(RecomputeOptions.parse))
    return RecomputeOptions.parse(**value)
