"""Keeps a run's fp32 master weights exact, for a model that was loaded in 16 bits."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.trainer.states import TrainerFn

from lightning_fp8.comm.full_state import shard_model_state
from lightning_fp8.nn.master_weights import FrozenHalves, copies_held_by, upcast_to_fp32


class MasterWeights:
    """Upcasts a module, and the copies of it that callbacks average weights in."""

    def __init__(self, module: LightningModule) -> None:
        callbacks: list[Callback] = module.trainer.callbacks  # type: ignore[attr-defined]
        will_unfreeze = any(isinstance(callback, BaseFinetuning) for callback in callbacks)
        self._module = module
        self._former_dtypes = upcast_to_fp32(module, will_unfreeze)
        self._averagers = []
        for callback in callbacks:
            changes = [upcast_to_fp32(m, will_unfreeze) for m in copies_held_by(callback, module)]
            if any(changes):
                self._averagers.append(callback)
        self.frozen = FrozenHalves(module)

    @torch.no_grad()
    def undo_rounding(self, checkpoint: dict[str, Any]) -> None:
        """Lightning loads weights before they are upcast, which rounds them to 16 bits."""
        module, trainer = self._module, self._module.trainer
        rounded = {k: v for k, v in checkpoint["state_dict"].items() if k in self._former_dtypes}
        live = module.state_dict() if rounded else {}
        for name, saved in shard_model_state(rounded, module).items():
            if name in live and saved.shape == live[name].shape:
                exact = saved.to(live[name].device)
                # A callback may have put other weights in since.
                untouched = live[name] == exact.to(self._former_dtypes[name]).float()
                live[name].copy_(torch.where(untouched, exact, live[name]))
        for callback in self._averagers if trainer.state.fn == TrainerFn.FITTING else ():
            callback.on_load_checkpoint(trainer, module, checkpoint)
            if state := checkpoint.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)
