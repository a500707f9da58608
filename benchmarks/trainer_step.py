"""A whole Trainer step on a stock Hugging Face Llama, with fused AdamW."""

import gc
import logging
import statistics
from collections.abc import Iterator
from itertools import pairwise

import torch
from lightning import Callback, LightningModule, Trainer
from transformers import LlamaConfig, LlamaModel

from benchmarks.peers import compile_if_named, convert_torchao, recipe_of
from benchmarks.timing import now
from lightning_fp8 import Fp8Precision

WARM_UP_STEPS, TIMED_STEPS = 3, 8


class Blocks(LightningModule):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.model = LlamaModel(LlamaConfig(**sizes, use_cache=False))

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens).last_hidden_state.float().sin().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5, fused=True)


class Meter(Callback):
    def __init__(self, device: str) -> None:
        self.device, self.starts = device, []
        self.before_forward = self.saved_bytes = 0

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(now(self.device))

    def on_before_backward(self, *_: object) -> None:
        self.saved_bytes = torch.cuda.memory_allocated() - self.before_forward

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        module.zero_grad()
        self.before_forward = torch.cuda.memory_allocated()


def trainer_times(
    device: str,
    sizes: dict[str, int],
    batch: tuple[int, int],
    precision: str,
    contenders: list[str],
) -> Iterator[tuple[str, dict]]:
    """A contender that ends in ", fp8_fsdp" or ", ddp_fp16" uses that strategy, on one process."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for contender in contenders:
        gc.collect()
        torch.compiler.reset()
        name = contender.removesuffix(", fp8_fsdp").removesuffix(", ddp_fp16")
        with torch.device(device):
            module = Blocks(sizes)
        options = {"precision": precision}
        if name.startswith("torchao"):
            convert_torchao(module, recipe_of(name), emulate=device == "cpu")
        elif recipe_of(name) != "bf16":
            options = {"plugins": [Fp8Precision(recipe_of(name), precision=precision)]}
        for block in module.model.layers:
            compile_if_named(name, block, device)
        meter = Meter(device)
        Trainer(
            **options,
            strategy=contender.removeprefix(name).removeprefix(", ") or "auto",
            accelerator=device,
            devices=1,
            max_epochs=1,
            callbacks=[meter],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(
            module, iter(torch.randint(sizes["vocab_size"], (WARM_UP_STEPS + TIMED_STEPS, *batch)))
        )
        steps = [end - start for start, end in pairwise(meter.starts[WARM_UP_STEPS:])]
        yield contender, {"ms": 1e3 * statistics.median(steps), "saved GB": meter.saved_bytes / 1e9}
