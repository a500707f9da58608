"""Switches fusion on or off in a model."""

from typing import Any

from torch import nn

from lightning_fp8.fusion import families
from lightning_fp8.fusion.hugging_face import (
    OTHER_CODE,
    FusedAttention,
    FusedBlock,
    Mixin,
)
from lightning_fp8.fusion.modules import Fusible


def layers_sharing_an_input(model: nn.Module) -> list[list[Any]]:
    groups = []
    for module in model.modules():
        if isinstance(module, Fusible):
            groups.append(module.shared_layers())
        elif (cls := families.fused_class(type(module))) and issubclass(cls, Mixin):
            groups.append([getattr(module, name, None) for name in cls.shared_names])
    return [group for group in groups if len(group) > 1]


def fuse_modules(model: nn.Module, wanted: bool) -> tuple[list[str], dict[str, str]]:
    """Returns the outermost fused modules, and the reason for each that could have been."""
    reasons: dict[str, str | None] = {}
    for name, module in reversed(list(model.named_modules())):  # children first
        if wanted and (entry := families.entry_for(type(module))) and issubclass(entry[0], Fusible):
            if not _mix_in(module):
                reasons[name] = OTHER_CODE
            for norm in module.norms() if isinstance(module, FusedBlock) else ():
                _mix_in(norm)
        if isinstance(module, Fusible):
            module.fp8_fuses, module.fp8_is_reported_fused = wanted, False
            gains_alone = not isinstance(module, FusedAttention) or len(module.shared_names) > 1
            if wanted and gains_alone:
                reasons[name] = module.obstacle()
        if not wanted and "original_class" in vars(type(module)):  # sharding's classes must stay
            module.__class__ = vars(type(module))["original_class"]
    fused: list[str] = []
    for name in reversed(reasons):
        if reasons[name] is None and not (fused and name.startswith(f"{fused[-1]}.".lstrip("."))):
            fused.append(name)
            vars(model.get_submodule(name))["fp8_is_reported_fused"] = True
    return fused, {name: why for name, why in reversed(reasons.items()) if why is not None}


def _mix_in(module: nn.Module) -> bool:
    if cls := families.fused_class(type(module)):
        module.__class__ = cls
    return cls is not None
