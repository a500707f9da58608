"""What the notebooks share: quiet output, and options that suit a small model on any machine."""

import logging
import warnings

import lightning  # noqa: F401, which sets its loggers' levels
import torch
import transformers

warnings.simplefilter("ignore")
for name in ("lightning.pytorch", "lightning.fabric", "torch.utils._pytree"):
    logging.getLogger(name).setLevel(logging.ERROR)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_FP8 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)
# Layers this narrow gain no speed from fp8, so the default would leave them out.
SMALL = {"min_width": 0, "emulate": not HAS_FP8}
QUIET = {
    "accelerator": DEVICE,
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
