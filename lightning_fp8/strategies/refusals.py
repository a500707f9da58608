"""What "fp8_fsdp" refuses before a run starts, since it would go wrong late or in silence."""

import warnings
from collections.abc import Iterable

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_fp8.comm.sharding import is_sharded
from lightning_fp8.nn.master_weights import copies_held_by
from lightning_fp8.nn.products import FLOAT_DTYPES
from lightning_fp8.plugins.checkpoint_io import SharedMemoryCheckpointIO
from lightning_fp8.plugins.sharded_io import ShardedCheckpointIO

_USE_DDP = 'Use strategy="ddp" with plugins=[Fp8Precision()].'


def check_trainable(module: LightningModule, callbacks: Iterable[Callback], offloads: bool) -> None:
    if offloads and not module.automatic_optimization:
        raise NotImplementedError(
            "cpu_offload=True does not work with manual optimisation. Leave one of them out."
        )
    for callback in callbacks:
        if copies_held_by(callback, module):
            raise NotImplementedError(
                f'{type(callback).__name__} keeps a whole copy of the model, which "fp8_fsdp" '
                f"cannot keep in step with the shards. {_USE_DDP}"
            )
        if isinstance(callback, OnExceptionCheckpoint) or vars(callback).get("save_on_exception"):
            warnings.warn(
                'Saving under "fp8_fsdp" needs every rank, so an exception on only some of them '
                "cannot be followed by a checkpoint. Save at intervals too.",
                stacklevel=1,
            )
    own = set(module.modules())
    for name, value in module.hparams.items():
        if isinstance(value, nn.Module) and not own.isdisjoint(value.modules()):
            raise ValueError(
                f"The hyperparameter {name!r} is part of the model, and cannot be saved once it is "
                f"sharded. Call self.save_hyperparameters(ignore=[{name!r}])."
            )


def check_precision(module: nn.Module, precision: str) -> None:
    dtype = torch.float32 if precision == "bf16-mixed" else torch.bfloat16
    trained = (param for param in module.parameters() if param.requires_grad)
    if is_sharded(module) and any(p.dtype != dtype and p.dtype in FLOAT_DTYPES for p in trained):
        raise ValueError(
            f"This model was sharded in another dtype than {precision} trains in. Load a "
            "checkpoint into a new model instead."
        )


def check_saves_shards(io: object) -> None:
    if not isinstance(io, ShardedCheckpointIO | SharedMemoryCheckpointIO):
        raise TypeError(
            f"{type(io).__name__} writes one file from one rank, and cannot save shards. Use "
            "SharedMemoryCheckpointIO or a subclass of ShardedCheckpointIO, or leave out "
            "save_distributed_checkpoint=True."
        )


def check_loggers(loggers: Iterable[object]) -> None:
    for logger in loggers:
        if getattr(logger, "_log_model", False):
            raise ValueError(
                f"{type(logger).__name__}(log_model=) uploads files alone, so it would skip every "
                "sharded checkpoint. Leave it out, and upload what consolidate() writes."
            )
