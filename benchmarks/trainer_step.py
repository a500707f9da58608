"""A whole Trainer step on a stock Hugging Face model, with fused AdamW."""

import gc
import json
import logging
import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from transformers import AutoConfig, AutoModel

from benchmarks.peers import compile_if_named, convert_torchao, liger_patches, recipe_of
from benchmarks.timing import now, rounded
from lightning_fp8 import Fp8Precision
from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.nn.recipe import RECIPES

WARM_UP_STEPS, TIMED_STEPS = 3, 8


class Blocks(LightningModule):
    """A Llama, unless `sizes` has another `model_type`."""

    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        config = AutoConfig.for_model(**{"model_type": "llama"} | sizes, use_cache=False)
        self.model = AutoModel.from_config(config)

    def batches(self, *shape: int) -> torch.Tensor:
        """The last size is that of a sequence, or of an image's side."""
        if self.model.main_input_name == "pixel_values":
            return torch.randn(*shape[:-1], 3, shape[-1], shape[-1])
        return torch.randint(self.model.config.vocab_size, shape)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch).last_hidden_state.float().sin().mean()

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
    sizes: dict[str, Any],
    batch: tuple[int, int],
    precision: str,
    contenders: list[str],
) -> Iterator[tuple[str, dict]]:
    """After a contender's recipe may come "compiled", "fuse=False", "Liger" or a strategy."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    for contender in contenders:
        gc.collect()
        torch.compiler.reset()
        name, _, variant = contender.partition(", ")
        with liger_patches(variant == "Liger"):
            with torch.device(device):
                module = Blocks(sizes)
            options: dict[str, Any] = {"precision": precision}
            if name in RECIPES:
                switches = {
                    "fuse": variant != "fuse=False",
                    "compile": variant == "compiled" and device == "cuda",
                }
                options = {"plugins": [Fp8Precision(name, precision=precision, **switches)]}
            elif name.startswith("torchao"):
                convert_torchao(module, recipe_of(name), emulate=device == "cpu")
            for block in () if name in RECIPES else find_blocks(module).values():
                compile_if_named(contender, block, device)
            meter = Meter(device)
            Trainer(
                **options,
                strategy=variant if variant in ("fp8_fsdp", "ddp_fp16") else "auto",
                accelerator=device,
                devices=1,
                max_epochs=1,
                callbacks=[meter],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(module, iter(module.batches(WARM_UP_STEPS + TIMED_STEPS, *batch)))
        steps = [end - start for start, end in pairwise(meter.starts[WARM_UP_STEPS:])]
        yield contender, {"ms": 1e3 * statistics.median(steps), "saved GB": meter.saved_bytes / 1e9}


if __name__ == "__main__":
    emulations = ["tensorwise", "tensorwise, fuse=False", "torchao tensorwise"]
    for width, shape in [(64, (2, 32)), (256, (4, 256)), (1024, (2, 256))]:
        llama = {
            "hidden_size": width,
            "intermediate_size": 7 * width // 2,
            "num_attention_heads": 4,
        }
        llama |= {"num_hidden_layers": 2, "vocab_size": 256}
        times = trainer_times("cpu", llama, shape, "bf16-mixed", emulations)
        print(json.dumps({f"width {width}": rounded({name: t["ms"] for name, t in times})}))
