"""Trains the same model on the same batches in bf16 and in each recipe, and compares the losses.

Finished runs are kept in the output file, so running it again goes on where it stopped.
"""

import argparse
import json
import math
import sysconfig
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cpu_bf16 import bf16_through_fp32
from benchmarks.peers import convert_torchao, follow_cpu_autocast, recipe_of
from benchmarks.pretrained import MODEL, model_and_sequences
from lightning_fp8 import Fp8Precision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULTS = Path(__file__).parent / "results"
CONTENDERS = ["bf16", "tensorwise", "delayed", "rowwise", "blockwise", "torchao tensorwise"]
KEEPING = "tensorwise, keep_sensitive=0.1"


@dataclass(frozen=True)
class Task:
    steps: int
    batch: int
    length: int
    learning_rate: float
    held_out: int  # batches
    width: int | None = None  # of a new model, or None for the pretrained one
    blocks: int | None = None


TASKS = {
    "pretrain": Task(700, 8, 128, 2e-3, 32, width=256, blocks=2),
    "finetune": Task(32, 2, 256, 1e-4, 12),
    "pretrain-gpu": Task(2000, 16, 512, 1e-3, 32, width=768, blocks=4),
    "tiny": Task(4, 2, 16, 2e-3, 1, width=64, blocks=1),
}


def library_bytes(length: int) -> torch.Tensor:
    """The source of Python's standard library, which every machine has, in rows."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    own = (path for path in paths if path.parent.name not in ("test", "site-packages"))
    text = bytearray(b"".join(path.read_bytes() for path in own))
    return torch.frombuffer(text, dtype=torch.uint8).unfold(0, length, length)


def model_and_rows(task: Task) -> tuple[torch.nn.Module, torch.Tensor]:
    if task.width is None:
        model, sequences = model_and_sequences(MODEL)
        return model, sequences.reshape(-1, task.length)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=task.width,
        intermediate_size=3 * task.width,
        num_hidden_layers=task.blocks,
        num_attention_heads=task.width // 64,
    )
    return LlamaForCausalLM(config), library_bytes(task.length)


class Run(LightningModule):
    def __init__(self, model: torch.nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task, self.losses = model, task, []

    def forward(self, rows):
        return self.model(rows.long(), labels=rows.long(), use_cache=False).loss

    def training_step(self, rows):
        loss = self(rows)
        self.losses.append(loss.detach())
        return loss

    def validation_step(self, rows):
        self.log("loss", self(rows))

    def configure_optimizers(self):
        def warm_then_cosine(step):
            progress = (step + 1) / self.task.steps
            return min(10 * progress, (1 + math.cos(math.pi * progress)) / 2)

        optimizer = torch.optim.AdamW(self.parameters(), self.task.learning_rate, (0.9, 0.95))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_then_cosine)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def trainer_for(contender: str) -> Trainer:
    recipe, precision = contender.partition(",")[0], {"precision": "bf16-mixed"}
    if contender != "bf16" and not contender.startswith("torchao"):
        keeping = {"keep_sensitive": 0.1} if contender == KEEPING else {}
        precision = {"plugins": [Fp8Precision(recipe, min_width=0, **keeping)]}
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"devices": 1, "max_epochs": 1, "gradient_clip_val": 1.0}
    return Trainer(**precision, **options, **dict.fromkeys(quiet, False))


def train(task: Task, contender: str, seed: int) -> dict:
    """The seed sets the initial weights and the batches. The held-out rows are always the same."""
    torch.manual_seed(seed)
    model, rows = model_and_rows(task)
    count = task.held_out * task.batch
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    held_out, rest = DataLoader(rows[order[:count]], task.batch), order[count:]
    turns = torch.arange(task.steps * task.batch) % len(rest)
    batches = DataLoader(rows[rest[torch.randperm(len(rest))][turns]], task.batch)
    if contender.startswith("torchao"):
        convert_torchao(model, recipe_of(contender), emulate=DEVICE == "cpu")
        if DEVICE == "cpu":
            follow_cpu_autocast(model)

    run, trainer = Run(model, task), trainer_for(contender)
    trainer.fit(run, batches)
    as_trained = trainer.validate(run, held_out, verbose=False)[0]["loss"]
    plain = Run(model_and_rows(task)[0], task)
    plain.load_state_dict(run.state_dict())
    in_bf16 = trainer_for("bf16").validate(plain, held_out, verbose=False)[0]["loss"]
    windows = torch.stack(run.losses).float().split(max(1, task.steps // 35))
    return {
        "held_out": round(as_trained, 5),
        "held_out_in_bf16": round(in_bf16, 5),
        "curve": " ".join(f"{window.mean():.4f}" for window in windows),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=[*CONTENDERS, KEEPING], default=CONTENDERS)
    parser.add_argument("--output", type=Path, default=RESULTS, help="a folder")
    args = parser.parse_args(arguments)

    path = args.output / f"convergence-{args.task}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for seed in args.seeds:
        for contender in args.only:
            runs = results.setdefault(contender, {})
            if str(seed) not in runs:
                with warnings.catch_warnings(action="ignore"), bf16_through_fp32(DEVICE):
                    run = runs[str(seed)] = train(TASKS[args.task], contender, seed)
                path.write_text(json.dumps(results, indent=1) + "\n")
                print(contender, seed, run["held_out"], run["held_out_in_bf16"], flush=True)


if __name__ == "__main__":
    main()
