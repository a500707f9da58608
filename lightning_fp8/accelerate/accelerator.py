"""The `Accelerator` subclass."""

import contextlib
import inspect
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DDPCommunicationHookType, parse_flag_from_env
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_fp8.accelerate import fsdp, loading
from lightning_fp8.accelerate.config_file import read_config, section_of
from lightning_fp8.accelerate.saving import save_in_background
from lightning_fp8.accelerate.settings import DEFAULTS, SECTION, VARIABLE, Settings, Setup
from lightning_fp8.checkpoint.checkpointer import Checkpointer
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.loading import load_verified
from lightning_fp8.comm.fp16_gradients import register_fp16_hook
from lightning_fp8.comm.sharding import is_sharded
from lightning_fp8.loops.run import Run
from lightning_fp8.nn.choices import check_choice
from lightning_fp8.nn.report import Report
from lightning_fp8.recompute.apply import apply_options
from lightning_fp8.recompute.options import Options as RecomputeOptions

STATE_FILE = "lightning_fp8.pt"
_STOCK_SIGNATURE = inspect.signature(Accelerator)
_ENGINES = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}


class Fp8Accelerator(Accelerator):
    """Takes the arguments of `Accelerator`, and the keys of the `lightning_fp8:` section.

    Args:
        config_file: A YAML or JSON file with those keys. Arguments override it.
    """

    has_been_used = False

    def __init__(
        self, *args: Any, config_file: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        Fp8Accelerator.has_been_used = True
        for name in options:
            check_choice("argument", name, [*DEFAULTS, *_STOCK_SIGNATURE.parameters])
        section = json.loads(os.environ.get(VARIABLE, "{}"))
        if config_file is not None:
            config = read_config(config_file)
            section |= section_of(config) if config.keys() == {SECTION} else config
        section |= {name: options.pop(name) for name in options.keys() & DEFAULTS}
        self.settings = settings = Settings.parse(section)

        stock = _STOCK_SIGNATURE.bind(*args, **options).arguments
        is_chosen = "ACCELERATE_MIXED_PRECISION" in os.environ or AcceleratorState._shared_state
        if settings.layers is not None and stock.get("mixed_precision") is None and not is_chosen:
            stock["mixed_precision"] = "bf16"
        super().__init__(**stock)
        if parse_flag_from_env("ACCELERATE_USE_FSDP"):
            fsdp.shard_on_cpu_too(self, stock.get("fsdp_plugin"))
        settings.check(self._setup())

        self._run = None if settings.layers is None else Run(settings.layers, PartialState().print)
        self._checkpointer = Checkpointer() if settings.async_checkpoint else None
        caller = sys._getframe(1).f_globals.get("__name__")
        if settings.async_checkpoint and caller == "transformers.trainer":
            warnings.warn(
                "async_checkpoint is for save_state, which transformers.Trainer does not call. It "
                "writes its checkpoints by itself, and waits for them.",
                stacklevel=2,
            )

    def _setup(self) -> Setup:
        is_fsdp = self.distributed_type == DistributedType.FSDP
        mesh, engine = self.parallelism_config, _ENGINES.get(self.distributed_type)
        if mesh and mesh.non_data_parallel_size > 1:
            engine = "tensor, context or sequence parallelism"
        handler = "An fp8 recipe in kwargs_handlers" if self.has_fp8_handler else None
        return Setup(
            mixed_precision=self.mixed_precision,
            num_processes=self.num_processes,
            fsdp_version=self.state.fsdp_plugin.fsdp_version if is_fsdp else None,
            fsdp_recomputes=is_fsdp and self.state.fsdp_plugin.activation_checkpointing,
            other_fp8="mixed_precision: fp8" if self.fp8_enabled else handler,
            other_engine=engine,
        )

    @property
    def report(self) -> Report | None:
        """Which layers of the first prepared model run in fp8."""
        return None if self._run is None else self._run.report

    def _convert(self, model: nn.Module) -> None:
        recompute = self.settings.recompute
        if self._run is not None:
            if self.mixed_precision == "bf16":
                self._run.keep_master_weights(model)
            self._run.convert(model, self.device)
        if self.is_fsdp2 and self.state.fsdp_plugin.activation_checkpointing:
            recompute = RecomputeOptions.parse()
        if recompute is not None and any(param.requires_grad for param in model.parameters()):
            report, planner = apply_options(model, recompute)
            if planner is None:
                self.print(report)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if getattr(model, "_is_accelerate_prepared", False):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if not is_sharded(model):
            self._convert(model)
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        wrapper = getattr(prepared, "_orig_mod", prepared)
        if self.settings.fp16_gradients and isinstance(wrapper, DistributedDataParallel):
            if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
                raise ValueError("DDP takes one hook. Leave out comm_hook or fp16_gradients.")
            register_fp16_hook(wrapper, self.settings.scale)
        if self._run is not None:
            self._run.enclose(prepared)
        return prepared

    def _prepare_fsdp2(self, *objects: Any) -> list[Any]:
        prepared = list(objects)
        for index, model in enumerate(objects):
            if isinstance(model, nn.Module):
                if not is_sharded(model):
                    self._shard(model, [each for each in objects if isinstance(each, Optimizer)])
                prepared[index] = self.prepare_model(model, False, evaluation_mode=True)
        for is_first_pass in (True, False):  # schedulers come after their optimizers
            prepared = [self._prepare_one(each, is_first_pass) for each in prepared]
        return prepared

    def _shard(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        assert self._run is not None
        options = fsdp.sharding_options(self, model, self.settings)
        self._convert(model)
        self._run.shard(model, optimizers, self.device, options)

    def backward(self, loss: Tensor, **options: Any) -> None:
        with contextlib.nullcontext() if self._run is None else self._run.backward(loss):
            super().backward(loss, **options)
        if self._checkpointer is not None:
            self._checkpointer.check()

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """A sharded model reduces every micro-batch, and so never holds whole gradients."""
        with contextlib.nullcontext() if self.is_fsdp2 else super().no_sync(model):
            yield

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Every rank enters it. Inside, all weights are whole, and one rank can work alone."""
        return contextlib.nullcontext() if self._run is None else self._run.gathered()

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **options: Any
    ) -> Path:
        with self.register_save_state_pre_hook(self._save_fp8_state):
            if self._checkpointer is None:
                return super().save_state(output_dir, safe_serialization, **options)
            return save_in_background(self, self._checkpointer, output_dir, safe_serialization)

    def _save_fp8_state(self, models: Any, weights: Any, folder: str) -> None:
        on_each_node = self.project_configuration.save_on_each_node
        writes = self.is_local_main_process if on_each_node else self.is_main_process
        if self._run is not None and writes:
            torch.save(self._run.state_dict(), Path(folder, STATE_FILE))

    def load_state(self, input_dir: str | None = None, *args: Any, **options: Any) -> None:
        self.wait_for_checkpoints()
        folder = loading.whole_folder(self, input_dir)
        super().load_state(str(folder), *args, **options)
        if self._run is not None and (path := folder / STATE_FILE).exists():
            self._run.load_state_dict(load_verified(Location(str(path)), weights_only=True))

    def wait_for_checkpoints(self) -> None:
        """Returns once all saves are on disk. Raises `CheckpointError` if one failed."""
        if self._checkpointer is not None:
            self._checkpointer.wait()

    def end_training(self) -> None:
        self.wait_for_checkpoints()
        if self._checkpointer is not None:
            self._checkpointer.close()
        super().end_training()
