"""`lightning-fp8 launch`: checks the settings, and then has Accelerate start our workers."""

import copy
import json
import os
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.commands import launch as stock
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.utils import str_to_bool

from lightning_fp8.accelerate import flags
from lightning_fp8.accelerate.config_file import read_config, section_of
from lightning_fp8.accelerate.fsdp import unserved_option
from lightning_fp8.accelerate.settings import (
    DEFAULTS,
    SECTION,
    SPLIT_LAYERS,
    VARIABLE,
    Settings,
    Setup,
)
from lightning_fp8.nn.choices import check_choice

# Accelerate still reads the last two.
_TOP_LEVEL_KEYS = [SECTION, *(f.name for f in fields(ClusterConfig)), "fp16", "dynamo_backend"]
_ENGINES = {"use_deepspeed": "DeepSpeed", "use_megatron_lm": "Megatron-LM", "tpu": "XLA"}


def launch(words: list[str]) -> None:
    parser = flags.build_parser()
    with tempfile.TemporaryDirectory() as folder:
        try:
            args = _checked_arguments(*flags.parse(parser, words), Path(folder))
        except (ValueError, TypeError, OSError) as error:
            parser.exit(2, f"{parser.prog}: error: {error}\n")
        stock.launch_command(args)


def _checked_arguments(args: Any, flagged: dict[str, Any], scratch: Path) -> Any:
    path = args.config_file
    if path is None and os.path.isfile(stock.default_config_file) and not args.cpu:
        path = stock.default_config_file
    config = {} if path is None else read_config(path)
    for key in config:
        if key in DEFAULTS:
            raise ValueError(f"{key} belongs inside the section `{SECTION}:`. Indent it there.")
        check_choice("config key", key, _TOP_LEVEL_KEYS)
        is_theirs = key not in (SECTION, "fp8_config") and isinstance(config[key], dict)
        for stray in config[key].keys() & {SECTION, *DEFAULTS} if is_theirs else ():
            raise ValueError(f"{stray} would do nothing inside {key}. Use the top-level {SECTION}.")
    section = section_of(config) | flagged
    settings = Settings.parse(section)
    if settings.layers is not None and not (args.mixed_precision or "mixed_precision" in config):
        config["mixed_precision"] = "bf16"
    args.config_file = str(scratch / "config.yaml")
    Path(args.config_file).write_text(yaml.safe_dump(_for_accelerate(config, args)))

    resolved = stock._validate_launch_command(copy.deepcopy(args))[0]
    on_cpu = resolved.cpu or resolved.use_cpu or not torch.accelerator.is_available()
    settings.check(_setup(resolved, config, on_cpu))
    needs_group = resolved.num_processes > 1 or resolved.use_fsdp
    if on_cpu and needs_group and not resolved.mpirun_hostfile:
        # Accelerate would start one process, or several that each train alone.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        args.cpu, args.use_fsdp, args.multi_gpu = False, resolved.use_fsdp, not resolved.use_fsdp
        args.use_parallelism_config = resolved.use_parallelism_config
    _run_through_worker(args)
    os.environ[VARIABLE] = json.dumps(section)
    return args


def _for_accelerate(config: dict[str, Any], args: Any) -> dict[str, Any]:
    """Without our section, and with what Accelerate assumes when there is no file."""
    config = {key: value for key, value in config.items() if key != SECTION}
    if config.get("mixed_precision") is False:  # YAML's reading of a bare `no`
        config["mixed_precision"] = "no"
    if config.get("distributed_type") is False:
        config["distributed_type"] = "NO"
    if "distributed_type" not in config:
        gpus = 0 if args.cpu or config.get("use_cpu") else torch.cuda.device_count()
        count = args.num_processes or config.setdefault("num_processes", max(gpus, 1))
        config["distributed_type"] = "MULTI_GPU" if count > 1 else "NO"
    return config


def _setup(args: Any, config: dict[str, Any], on_cpu: bool) -> Setup:
    other_fp8 = {
        "mixed_precision: fp8": args.mixed_precision == "fp8",
        "fp8_config": config.get("fp8_config"),
        **{f"--{n}": True for n in getattr(args, "nondefault", ()) if n.startswith("fp8_")},
    }
    splits = (getattr(args, f"parallelism_config_{kind}_size", 1) for kind in ("tp", "cp", "sp"))
    engines = {name: getattr(args, flag) for flag, name in _ENGINES.items()}
    engines[SPLIT_LAYERS] = args.use_parallelism_config and max(map(int, splits)) > 1
    is_by_size = str(args.fsdp_auto_wrap_policy).upper() == "SIZE_BASED_WRAP"
    offloads = str(getattr(args, "fsdp_activation_checkpointing_offload", False))
    fsdp_options = {
        "ignored_modules": getattr(args, "fsdp_ignored_modules", None),
        "min_num_params": is_by_size,
        "activation_checkpointing_offload": str_to_bool(offloads),
    }
    is_parallel = args.multi_gpu or args.use_fsdp or on_cpu
    return Setup(
        mixed_precision=args.mixed_precision,
        num_processes=args.num_processes if is_parallel else 1,
        fsdp_version=int(args.fsdp_version) if args.use_fsdp else None,
        fsdp_recomputes=args.use_fsdp and str_to_bool(str(args.fsdp_activation_checkpointing)),
        fsdp_unserved=unserved_option(fsdp_options) if args.use_fsdp else None,
        other_fp8=next((name for name, is_on in other_fp8.items() if is_on), None),
        other_engine=next((name for name, is_on in engines.items() if is_on), None),
    )


def _run_through_worker(args: Any) -> None:
    if args.no_python:
        raise ValueError(
            "--no_python starts a program in which Accelerator cannot be substituted. Name the "
            "Python script itself, or use Fp8Accelerator in it with `accelerate launch`."
        )
    if not (args.module or os.path.exists(args.training_script)):
        raise FileNotFoundError(f"There is no script {args.training_script!r}.")
    kind = "module" if args.module else "script"
    args.training_script_args = [kind, args.training_script, *args.training_script_args]
    args.training_script, args.module = f"{__package__}.worker", True
