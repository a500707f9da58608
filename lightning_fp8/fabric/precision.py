"""The Fabric precision plugin."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins import HalfPrecision
from lightning.fabric.utilities import rank_zero_info
from torch import Tensor, nn
from typing_extensions import override

from lightning_fp8.loops.run import Run, first_report, load_state_of, state_of
from lightning_fp8.nn.conversion import Conversion
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.precision_base import Fp8PrecisionBase

_HALF = HalfPrecision("bf16-true")


class Fp8Precision(Fp8PrecisionBase):
    """Takes the arguments of `lightning_fp8.Fp8Precision`. Save it with the model's state."""

    @functools.cached_property
    def run(self) -> Run:
        return Run(self.options, rank_zero_info)

    @functools.cached_property
    def _waiting(self) -> list[nn.Module]:
        """Fabric moves a model after `convert_module`, and tells no plugin where to."""
        return []

    @property
    def report(self) -> Report | None:
        """That of the first model that was set up."""
        self._convert_waiting()
        return first_report(self.run.models)

    def convert(self, module: nn.Module, device: torch.device) -> Conversion:
        if module in self._waiting:
            self._waiting.remove(module)
        self._device_type = device.type
        return self.run.convert(module, device)

    def _convert_waiting(self) -> None:
        for module in self._waiting.copy():
            self.convert(module, next(module.parameters(), torch.empty(0)).device)

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if self.precision == "bf16-mixed":
            self.run.keep_master_weights(module)
        if torch.accelerator.is_available():
            self._waiting.append(module)
        else:
            self.convert(module, torch.device("cpu"))
        return self._casts.convert_module(module)

    @override
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        self._convert_waiting()
        with self.run.forward(), self._casting():
            yield

    @override
    def convert_output(self, data: Any) -> Any:
        return _HALF.convert_output(data)  # to the default dtype, as Fabric's own plugins do

    @override
    def backward(self, tensor: Tensor, model: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        with self.run.backward(tensor):
            super().backward(tensor, model, *args, **kwargs)

    @override
    def state_dict(self) -> dict[str, Any]:
        self._convert_waiting()
        return state_of(self.run.models)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._convert_waiting()
        load_state_of(self.run.models, state_dict)
