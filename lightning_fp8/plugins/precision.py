"""The Lightning precision plugin."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_fp8.health.keeping import AUDITED_BATCHES
from lightning_fp8.nn.conversion import Conversion
from lightning_fp8.nn.report import Report
from lightning_fp8.plugins.master_weights import MasterWeights
from lightning_fp8.plugins.precision_base import Fp8PrecisionBase


class Fp8Precision(Fp8PrecisionBase, Precision):
    """Runs linear layers in fp8 and everything else in bf16.

    Args:
        precision: "bf16-mixed" keeps fp32 master weights; "bf16-true" casts the model to bf16.
        keep_sensitive: Audits the first training batches, which run in bf16, and then leaves the
            most sensitive layers in bf16, up to this share of the linear FLOPs.

    The other arguments are those of `convert`. Once a run has started, `report` says which layers
    run in fp8.
    """

    conversion: Conversion | None = None
    _masters: MasterWeights | None = None
    _is_fitting = False

    @property
    def report(self) -> Report | None:
        return None if self.conversion is None else self.conversion.report

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        if not isinstance(module, LightningModule):
            raise TypeError(
                f"This Fp8Precision works inside a Trainer. For a plain {type(module).__name__}, "
                "use lightning_fp8.fabric.Fp8Precision, or call lightning_fp8.convert(model)."
            )
        device = module.trainer.strategy.root_device
        self._device_type = device.type
        is_shared = module.trainer.world_size > 1
        self.conversion = Conversion(
            module, self.options, device, is_shared, rank_zero_info, self.report
        )
        self._is_fitting = module.trainer.state.fn == TrainerFn.FITTING
        if self.precision == "bf16-mixed":
            self._masters = MasterWeights(module)
        return self._casts.convert_module(module)

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self.conversion is not None:
            self.conversion.follow(optimizers)
        return model, optimizers, lr_schedulers

    @override
    def backward(self, *args: Any, **kwargs: Any) -> None:
        with self.conversion.backward() if self.conversion else nullcontext():
            super().backward(*args, **kwargs)

    @override
    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if self._masters is not None:
            self._masters.frozen.check()
        return super().post_backward(tensor, module)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        params = list(self.main_params(optimizer))
        # Only the foreach form can scale a plain scalar's gradient by a sharded norm.
        is_sharded = any(isinstance(param, DTensor) for param in params)
        nn.utils.clip_grad_norm_(params, clip_val, foreach=is_sharded or None)

    @override
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.conversion.forward() if self.conversion else nullcontext(), self._casting():
            yield

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._masters is not None:
            self._masters.undo_rounding(checkpoint)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {} if self.conversion is None else self.conversion.state_dict()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.conversion is not None:
            self.conversion.load_state_dict(state_dict)

    @override
    def teardown(self) -> None:
        self._masters = None
        if self.conversion is not None:
            self.conversion.warn_if_unchosen(
                f"this whole run was in bf16. fp8 starts after {AUDITED_BATCHES} training batches."
                if self._is_fitting
                else "this evaluation was in bf16. Pass ckpt_path= to restore a run's choice."
            )
            self.conversion.close()
