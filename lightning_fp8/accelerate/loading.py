"""Makes sure that a folder is whole before `load_state` reads it."""

import re
from pathlib import Path

from accelerate import Accelerator

from lightning_fp8.accelerate.saving import numbered_folders
from lightning_fp8.checkpoint import bundles
from lightning_fp8.checkpoint.archive import verify_archive
from lightning_fp8.checkpoint.files import CheckpointError, Location
from lightning_fp8.checkpoint.loading import verify
from lightning_fp8.checkpoint.safetensors_file import verify_safetensors
from lightning_fp8.checkpoint.sharded_loading import verify_shards

# Other ranks than 0 may write their random states ahead of the rest.
_SIGN_OF_A_SAVE = re.compile("model|optimizer|random_states_0")
_CHECKS = {
    "model*.safetensors": verify_safetensors,
    "pytorch_model*.bin": verify_archive,
    "optimizer*.bin": verify_archive,
    "custom_checkpoint_*.pkl": verify_archive,
}


def whole_folder(accelerator: Accelerator, input_dir: str | None) -> Path:
    folder = _newest(accelerator) if input_dir is None else Path(input_dir).expanduser()
    bundles.finish_move(folder)
    names = [path.name for path in folder.glob("*")]
    if folder.is_dir() and not any(map(_SIGN_OF_A_SAVE.search, names)):
        raise CheckpointError(
            f"{folder} is not a whole checkpoint from save_state. If its run was killed while it "
            "was being written, load the checkpoint before it."
        )
    for pattern, check in _CHECKS.items() if accelerator.is_local_main_process else ():
        for path in folder.glob(pattern):
            with path.open("rb") as file:
                verify(file, Location(str(path)), check)
    for path in folder.glob("*/"):
        verify_shards(Location(str(path)), accelerator.process_index, accelerator.num_processes)
    return folder


def number_on_from_newest(accelerator: Accelerator) -> None:
    """Or a resumed run would count from 0, and `total_limit` would remove its newest folders."""
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        for folder in numbered_folders(Path(accelerator.project_dir, "checkpoints")):
            project.iteration = max(project.iteration, int(folder.name.rpartition("_")[2]) + 1)


def _newest(accelerator: Accelerator) -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise ValueError("load_state needs a folder. Pass one, or turn on automatic naming.")
    if not (found := numbered_folders(parent := Path(accelerator.project_dir, "checkpoints"))):
        raise FileNotFoundError(f"There is no checkpoint in {parent} yet.")
    return found[-1]
