"""The Lightning precision plugin."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import HalfPrecision, Precision
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_fp8.nn.convert import convert_with
from lightning_fp8.nn.history import AmaxHistory
from lightning_fp8.nn.options import MIN_WIDTH, Options
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.master_weights import MasterWeights

PRECISIONS = ("bf16-mixed", "bf16-true")


class Fp8Precision(Precision):
    """Runs linear layers in fp8 and everything else in bf16.

    Args:
        precision: "bf16-mixed" keeps fp32 master weights; "bf16-true" casts the model to bf16.

    The other arguments are those of `convert`. Once a run has started, `report` says which layers
    run in fp8.
    """

    def __init__(
        self,
        recipe: str | Recipe = "tensorwise",
        skip: str | Iterable[str] = (),
        *,
        precision: Literal["bf16-mixed", "bf16-true"] = "bf16-mixed",
        emulate: bool = False,
        min_width: int = MIN_WIDTH,
        fuse: bool = True,
        compile: bool = False,
        **recipe_changes: Any,
    ) -> None:
        super().__init__()
        if precision not in PRECISIONS:
            raise ValueError(f"Unknown precision {precision!r}. Choose from {PRECISIONS}.")
        self.options = Options.parse(
            recipe, skip, emulate, min_width, fuse, compile, recipe_changes
        )
        self.precision = precision
        self.report: Report | None = None
        self._casts = HalfPrecision("bf16-true") if precision == "bf16-true" else Precision()
        self._device_type = "cpu"
        self._masters: MasterWeights | None = None

    @property
    def _history(self) -> AmaxHistory | None:
        return None if self.report is None else self.report.history

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if not isinstance(module, LightningModule):
            raise TypeError(
                f"Fp8Precision works inside a Trainer. For a plain {type(module).__name__}, call "
                "lightning_fp8.convert(model)."
            )
        device = module.trainer.strategy.root_device
        self._device_type = device.type
        earlier, self.report = self.report, convert_with(module, self.options, device)
        if self.report != earlier and self.report.converted:
            rank_zero_info(str(self.report))
        if self._history is not None and module.trainer.world_size > 1:
            self._history.process_group = dist.group.WORLD
        if self.precision == "bf16-mixed":
            self._masters = MasterWeights(module)
        return self._casts.convert_module(module)

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._history is not None:
            self._history.optimizers = optimizers
        return model, optimizers, lr_schedulers

    @override
    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if self._masters is not None:
            self._masters.check_still_frozen()
        return super().post_backward(tensor, module)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        params = list(self.main_params(optimizer))
        # Only the foreach form can scale a plain scalar's gradient by a sharded norm.
        is_sharded = any(isinstance(param, DTensor) for param in params)
        nn.utils.clip_grad_norm_(params, clip_val, foreach=is_sharded or None)

    @override
    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return self._casts.tensor_init_context()

    @override
    def module_init_context(self) -> AbstractContextManager[Any]:
        return self._casts.module_init_context()

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        if self.precision == "bf16-true":
            return self._casts.forward_context()
        # A cached bf16 weight would go stale when manual optimisation steps inside this context.
        return torch.autocast(self._device_type, torch.bfloat16, cache_enabled=False)

    @override
    def convert_input(self, data: Any) -> Any:
        return self._casts.convert_input(data)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._masters is not None:
            self._masters.undo_rounding(checkpoint)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self._history is None else {"amax_history": self._history.state_dict()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._history is not None and "amax_history" in state_dict:
            self._history.load_state_dict(state_dict["amax_history"])

    @override
    def teardown(self) -> None:
        self._masters = None
        if self._history is not None:
            self._history.process_group = self._history.optimizers = None
