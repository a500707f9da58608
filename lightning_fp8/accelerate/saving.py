"""An asynchronous `save_state`, which writes the files that stock `load_state` reads."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.checkpointing import save_accelerator_state
from accelerate.utils import broadcast_object_list, clean_state_dict_for_safetensors
from torch import Tensor, UntypedStorage
from torch.distributed.checkpoint import state_dict as sharded_state
from torch.distributed.fsdp import StateDictType

from lightning_fp8.checkpoint import bundles, files, safetensors_file
from lightning_fp8.checkpoint.bundles import Bundle, Entry
from lightning_fp8.checkpoint.checkpointer import Checkpointer
from lightning_fp8.checkpoint.files import Location
from lightning_fp8.checkpoint.pickling import split, storage_of_bytes
from lightning_fp8.checkpoint.sharded import Shards, lay_out_for_torch

Contents = tuple[Entry, list[UntypedStorage]]

_SAFETENSORS_DTYPES = {
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


def numbered_folders(parent: Path) -> list[Path]:
    """Those of automatic naming, the oldest first."""
    found = (re.fullmatch(r"checkpoint_(\d+)", path.name) for path in parent.glob("*"))
    return [parent / name[0] for name in sorted(filter(None, found), key=lambda m: int(m[1]))]


def save_in_background(
    accelerator: Accelerator, checkpointer: Checkpointer, output_dir: Any, as_safetensors: bool
) -> Path:
    project, is_main = accelerator.project_configuration, accelerator.is_main_process
    if project.save_on_each_node:
        raise ValueError(
            "async_checkpoint writes one folder that all nodes share. Leave out it or "
            "save_on_each_node."
        )
    checkpointer.drain()  # the save would wait anyway, and then the folders are as they will stay
    target, staging_parent, outdated = _places(accelerator, output_dir)
    staging = staging_parent / files.temporary_name() / target.name
    if project.automatic_checkpoint_naming or accelerator.is_fsdp2:
        has_company = True
        (staging,) = broadcast_object_list([staging])
    else:  # a script may call this on the main process alone
        has_company, staging = False, staging if is_main else target
    if is_main:
        alike = re.sub(r"\d+", "*", glob.escape(staging_parent.name))  # such as step_100
        for folder in glob.glob(alike, root_dir=staging_parent.parent):
            files.remove_stale_files(staging_parent.parent / folder)
    try:
        staging.mkdir(parents=True, exist_ok=True)
        contents = list(_contents(accelerator, staging, as_safetensors))
        if has_company:
            accelerator.wait_for_everyone()  # for each rank's random state
    except BaseException:
        with contextlib.suppress(OSError):
            if is_main:
                files.remove(Location(str(staging.parent)))
        raise
    project.iteration += 1
    if is_main or contents:
        entries = [entry for entry, _ in contents]
        replaced = bundles.stamps(staging, target, entries) if is_main else {}
        bundle = Bundle(str(staging), entries, accelerator.process_index, outdated, replaced)
        # An arena cannot be empty, as it would be if hooks had saved everything.
        sources = [s for _, own in contents for s in own] or [storage_of_bytes([b"0"])]
        checkpointer.save(Shards(sources, bundle), Location(str(target)))
    return target


def _places(accelerator: Accelerator, output_dir: Any) -> tuple[Path, Path, list[str]]:
    """The folder, where its staging folder goes, and those that `total_limit` removes after it."""
    project = accelerator.project_configuration
    if not project.automatic_checkpoint_naming:
        if output_dir is None:
            raise ValueError("save_state needs a folder. Pass one, or turn on automatic naming.")
        os.makedirs(output_dir, exist_ok=True)  # for the files that a script adds to it
        return Path(output_dir).resolve(), Path(output_dir).resolve(), []
    os.makedirs(parent := Path(accelerator.project_dir, "checkpoints").resolve(), exist_ok=True)
    target, older = parent / f"checkpoint_{project.iteration}", numbered_folders(parent)
    outdated = older[: max(0, len(older) + 1 - (project.total_limit or len(older) + 1))]
    if accelerator.is_main_process and target in older[len(outdated) :]:
        raise ValueError(
            f"{target} exists already. Set accelerator.project_configuration.iteration to the "
            "number to go on from."
        )
    # Stock `load_state` would take a staging folder among the checkpoints for the newest one.
    beside = parent if parent.is_mount() else parent.parent
    return target, beside, [str(path) for path in outdated if path != target]


def _contents(accelerator: Accelerator, staging: Path, as_safetensors: bool) -> Iterator[Contents]:
    """The large files. The small ones, and those of hooks, go to `staging` at once."""
    models, is_fsdp = accelerator._models, accelerator.is_fsdp2
    weights = [] if is_fsdp else [accelerator.get_state_dict(m, unwrap=False) for m in models]
    for hook in accelerator._save_model_state_pre_hook.values():
        hook(models, weights, str(staging))
    save_accelerator_state(
        str(staging), [], [], accelerator._schedulers, accelerator._dataloaders,
        accelerator.process_index, accelerator.step, accelerator.scaler,
    )  # fmt: skip
    if is_fsdp:
        yield from _fsdp_contents(accelerator)
    if not accelerator.is_main_process:
        return
    for index, state in enumerate(weights):
        if as_safetensors:
            yield _safetensors(f"model{_suffix(index)}.safetensors", state)
        else:
            yield _archive(f"pytorch_model{_suffix(index)}.bin", state)
    for index, optimizer in enumerate(() if is_fsdp else accelerator._optimizers):
        yield _archive(f"optimizer{_suffix(index)}.bin", optimizer.state_dict())
    for index, custom in enumerate(accelerator._custom_objects):
        yield _archive(f"custom_checkpoint_{index}.pkl", custom.state_dict())


def _fsdp_contents(accelerator: Accelerator) -> Iterator[Contents]:
    is_whole = accelerator.state.fsdp_plugin.state_dict_type == StateDictType.FULL_STATE_DICT
    options = sharded_state.StateDictOptions(full_state_dict=is_whole, cpu_offload=is_whole)

    def contents(name: str, index: int, key: str, state: Any) -> Iterator[Contents]:
        if not is_whole:
            sources, part = lay_out_for_torch({key: state})
            yield Entry(f"{name}_{index}", len(sources), part), sources  # type: ignore[arg-type]
        elif accelerator.is_main_process:
            yield _archive(f"{name}{_suffix(index)}.bin", state)

    for index, model in enumerate(accelerator._models):
        weights = sharded_state.get_model_state_dict(model, options=options)
        yield from contents("pytorch_model_fsdp", index, "model", weights)
    for index, wrapper in enumerate(accelerator._optimizers):
        model = accelerator._models[index]
        state = sharded_state.get_optimizer_state_dict(model, wrapper.optimizer, options=options)
        yield from contents("optimizer", index, "optimizer", state)


def _suffix(index: int) -> str:
    return f"_{index}" if index else ""


def _archive(name: str, state: Any) -> Contents:
    *storages, pickled = split(state)
    return Entry(name, 1 + len(storages)), [pickled, *storages]


def _safetensors(name: str, state: dict[str, Any]) -> Contents:
    for key, value in state.items():
        if not (isinstance(value, Tensor) and value.dtype in _SAFETENSORS_DTYPES):
            raise ValueError(f"safetensors cannot hold {key!r}. Pass safe_serialization=False.")
    # The widest first, so that each is aligned.
    tensors = sorted(clean_state_dict_for_safetensors(state).items(), key=lambda t: -t[1].itemsize)
    head = safetensors_file.header(
        {key: (_SAFETENSORS_DTYPES[t.dtype], t.shape, t.nbytes) for key, t in tensors}
    )
    storages = [
        (t if t.untyped_storage().nbytes() == t.nbytes else t.clone()).untyped_storage()
        for _, t in tensors
    ]
    return Entry(name, 1 + len(storages)), [storage_of_bytes([head]), *storages]
