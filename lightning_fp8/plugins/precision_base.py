"""What the precision plugins of the Trainer and of Fabric have in common."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import torch
from lightning.fabric import plugins as fabric_plugins
from lightning.fabric.plugins import HalfPrecision, Precision
from lightning.pytorch import plugins as trainer_plugins
from typing_extensions import override

from lightning_fp8.nn.choices import check_choice
from lightning_fp8.nn.options import MIN_WIDTH, Options
from lightning_fp8.nn.recipe import Recipe

PRECISIONS = ("bf16-mixed", "bf16-true")
_STOCK_PLUGINS = {
    getattr(home, name)
    for home in (fabric_plugins, trainer_plugins)
    for name in ("Precision", "MixedPrecision", "HalfPrecision")
}


class Fp8PrecisionBase(Precision):
    def __init__(
        self,
        recipe: str | Recipe = "tensorwise",
        skip: str | Iterable[str] = (),
        *,
        precision: Literal["bf16-mixed", "bf16-true"] = "bf16-mixed",
        keep_sensitive: float | None = None,
        emulate: bool = False,
        min_width: int = MIN_WIDTH,
        fuse: bool = True,
        compile: bool = False,
        **recipe_changes: Any,
    ) -> None:
        super().__init__()
        check_choice("precision", precision, PRECISIONS)
        self.options = Options.parse(
            recipe, skip, emulate, min_width, fuse, compile, keep_sensitive, **recipe_changes
        )
        self.precision = precision
        self._casts = HalfPrecision("bf16-true") if precision == "bf16-true" else Precision()
        self._device_type: str | None = None

    @classmethod
    def in_place_of(cls, plugin: Precision) -> Self:
        """Lightning hands a strategy its stock plugin for `precision=`, by default for 32-true."""
        asked: Any = plugin.precision
        if type(plugin) in _STOCK_PLUGINS and asked in ("32-true", *PRECISIONS):
            return cls() if asked == "32-true" else cls(precision=asked)
        if not isinstance(plugin, cls):
            raise ValueError(
                f'"fp8_fsdp" trains in fp8 and bf16, but got {type(plugin).__name__} ({asked}). '
                f"Leave out `precision=`, or pass plugins=[Fp8Precision()] from {cls.__module__}."
            )
        return plugin

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._casts.tensor_init_context()

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._casts.module_init_context()

    @override
    def convert_input(self, data: Any) -> Any:
        return self._casts.convert_input(data)

    def _casting(self) -> AbstractContextManager[Any]:
        if self.precision == "bf16-true":
            return self._casts.forward_context()
        device_type = self._device_type or ("cuda" if torch.cuda.is_available() else "cpu")
        # A cached bf16 weight would go stale when manual optimisation steps inside this context.
        return torch.autocast(device_type, torch.bfloat16, cache_enabled=False)
