"""The `Accelerator` subclass."""

import contextlib
import inspect
import json
import os
import sys
import warnings
import weakref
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

from lightning_fp8.accelerate import endings, fsdp, loading
from lightning_fp8.accelerate.config_file import read_config, section_of
from lightning_fp8.accelerate.saving import save_in_background
from lightning_fp8.accelerate.settings import (
    DEFAULTS,
    SECTION,
    SPLIT_LAYERS,
    VARIABLE,
    Settings,
    Setup,
)
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.loading import load_verified
from lightning_fp8.comm.fp16_gradients import register_fp16_hook
from lightning_fp8.loops import sharded
from lightning_fp8.loops.run import Run, Unused, first_report, load_state_of, state_of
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
        # Stock `accelerate launch` says "no" when nobody chose.
        unchosen = (None,) if VARIABLE in os.environ else (None, "no")
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
        is_chosen = launched not in unchosen or AcceleratorState._shared_state
        if settings.layers is not None and stock.get("mixed_precision") is None and not is_chosen:
            stock["mixed_precision"] = "bf16"
        super().__init__(**stock)
        if parse_flag_from_env("ACCELERATE_USE_FSDP"):
            fsdp.shard_on_cpu_too(self, stock.get("fsdp_plugin"))
        settings.check(self._own_options())
        if self.use_distributed and self.device.type == "cpu":
            endings.pause_at_exit()

        self._run = None if settings.layers is None else Run(settings.layers, PartialState().print)
        self._seen, self._unused = weakref.WeakSet[nn.Module](), Unused()
        self._checkpointer = endings.own_checkpointer() if settings.async_checkpoint else None
        caller = sys._getframe(1).f_globals.get("__name__")
        if settings.async_checkpoint and caller == "transformers.trainer":
            warnings.warn(
                "async_checkpoint is for save_state, which transformers.Trainer does not call. It "
                "writes its checkpoints by itself, and waits for them.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        # For a data loader's worker, which gets a copy if its dataset or collator holds this.
        return vars(self) | {"_seen": set(), "_checkpointer": None}

    def _own_options(self) -> Setup:
        is_fsdp = self.distributed_type == DistributedType.FSDP
        mesh, engine = self.parallelism_config, _ENGINES.get(self.distributed_type)
        if mesh and mesh.non_data_parallel_size > 1:
            engine = SPLIT_LAYERS
        handler = "An fp8 recipe in kwargs_handlers" if self.has_fp8_handler else None
        return Setup(
            mixed_precision=self.mixed_precision,
            num_processes=self.num_processes,
            fsdp_version=self.state.fsdp_plugin.fsdp_version if is_fsdp else None,
            fsdp_recomputes=is_fsdp and self.state.fsdp_plugin.activation_checkpointing,
            fsdp_unserved=fsdp.unserved_option(vars(self.state.fsdp_plugin)) if is_fsdp else None,
            other_fp8="mixed_precision: fp8" if self.fp8_enabled else handler,
            other_engine=engine,
        )

    @property
    def _own_models(self) -> list[nn.Module]:
        return [self.unwrap_model(model, keep_torch_compile=False) for model in self._models]

    @property
    def report(self) -> Report | None:
        """Which layers of the first prepared model run in fp8."""
        return first_report(self._own_models)

    def _set_up(self, model: nn.Module) -> None:
        """Converts, recomputes and shards a bare model, once."""
        if model in self._seen or next(model.parameters(), None) is None:
            return
        self._seen.add(model)
        options = fsdp.sharding_options(self, model, self.settings) if self.is_fsdp2 else None
        if self._run is not None:
            if self.mixed_precision == "bf16":
                self._run.keep_master_weights(model)
            conversion = self._run.convert(model, self.device)
        if any(param.requires_grad for param in model.parameters()):
            self._recompute(model)
        if options is not None:
            sharded.shard(model, conversion, self.device, options)

    def _recompute(self, model: nn.Module) -> None:
        options = self.settings.recompute
        if self.is_fsdp2 and self.state.fsdp_plugin.activation_checkpointing:
            options = RecomputeOptions.parse()
        if options is None:
            return
        try:
            report, planner = apply_options(model, options)
        except ValueError as error:  # another model may have the blocks
            self._unused.note("activation_checkpointing", error)
        else:
            self._unused.note("activation_checkpointing", None)
            if planner is None:
                self.print(report)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._set_up(bare := self.unwrap_model(model, keep_torch_compile=False))
        if self.is_fsdp2:  # which leaves only autocast and the compiler to do
            device_placement, evaluation_mode = False, True
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        wrapper = getattr(prepared, "_orig_mod", prepared)
        is_new_ddp = isinstance(wrapper, DistributedDataParallel) and prepared is not model
        if self.settings.fp16_gradients and is_new_ddp:
            if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
                raise ValueError("DDP takes one hook. Leave out comm_hook or fp16_gradients.")
            register_fp16_hook(wrapper, self.settings.scale)
        if self._run is not None and bare in self._seen:
            self._run.enclose(prepared, bare)
        return prepared

    def _prepare_fsdp2(self, *objects: Any) -> list[Any]:
        prepared = [self.prepare_model(o) if isinstance(o, nn.Module) else o for o in objects]
        for each in prepared:
            if isinstance(each, Optimizer):
                sharded.adopt(getattr(each, "optimizer", each))
        for is_first_pass in (True, False):  # schedulers come after their optimizers
            prepared = [self._prepare_one(each, is_first_pass) for each in prepared]
        return prepared

    def backward(self, loss: Tensor, **options: Any) -> None:
        with contextlib.nullcontext() if self._run is None else self._run.backward(loss):
            super().backward(loss, **options)
        self._unused.check()
        if self._checkpointer is not None:
            self._checkpointer.check()

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """A sharded model reduces every micro-batch, and so never holds whole gradients."""
        with contextlib.nullcontext() if self.is_fsdp2 else super().no_sync(model):
            yield

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Every rank enters it. Inside, all weights are whole, and one rank can work alone."""
        return sharded.gathered(self._own_models)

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
            torch.save(state_of(self._own_models), Path(folder, STATE_FILE))

    def load_state(self, input_dir: str | None = None, *args: Any, **options: Any) -> None:
        self.wait_for_checkpoints()
        folder = loading.whole_folder(self, input_dir)
        super().load_state(str(folder), *args, **options)
        if self._run is not None and (path := folder / STATE_FILE).exists():
            load_state_of(self._own_models, load_verified(Location(str(path)), weights_only=True))
        loading.number_on_from_newest(self)

    def wait_for_checkpoints(self) -> None:
        """Returns once all saves are on disk. Raises `CheckpointError` if one failed."""
        if self._checkpointer is not None:
            self._checkpointer.wait()

    def end_training(self) -> None:
        self.wait_for_checkpoints()
        if self._checkpointer is not None:
            self._checkpointer.close()
        super().end_training()
