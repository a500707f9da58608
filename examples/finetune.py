"""Fine-tunes a pretrained language model in fp8, on all GPUs or else on two CPU processes."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_fp8 import Fp8Precision


class LanguageModel(LightningModule):
    """Nothing in here knows about fp8 or sharding."""

    def __init__(self, name: str, learning_rate: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("held_out_loss", self(tokens), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["learning_rate"], fused=True)


def split(tokens: list[int], length: int, most_held_out: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences to train on, and up to a tenth as many to hold out."""
    if len(tokens) < 20 * length:
        raise SystemExit(
            f"The text has {len(tokens)} tokens and needs {20 * length}. "
            "Pass a longer one, or a smaller --length."
        )
    sequences = torch.tensor(tokens).unfold(0, length, length)
    sequences = sequences[torch.randperm(len(sequences))]
    held_out = min(len(sequences) // 10, most_held_out)
    return sequences[held_out:], sequences[:held_out]


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Pass a UTF-8 text file.") from None


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8; by default Python's reference")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="tensorwise")
    parser.add_argument("--emulate", action="store_true", help="for a GPU without fp8")
    parser.add_argument("--steps", type=positive, default=100 if on_gpu else 30)
    parser.add_argument("--length", type=positive, default=512 if on_gpu else 128, help="in tokens")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="where to write a checkpoint")
    args = parser.parse_args()

    # This small model's layers gain no speed from fp8, so the default would leave them out.
    plugin = Fp8Precision(args.recipe, min_width=0, emulate=args.emulate)
    torch.manual_seed(0)
    text = read_text(args.text)
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    train, held_out = split(tokens, args.length, 32 if on_gpu else 8)
    model = LanguageModel(args.model, args.learning_rate)
    trainer = Trainer(
        plugins=[plugin],
        strategy="fp8_fsdp",
        accelerator="cuda" if on_gpu else "cpu",
        devices="auto" if on_gpu else 2,
        max_epochs=1,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    train = train[torch.arange(args.steps * trainer.world_size) % len(train)]
    before = trainer.validate(model, DataLoader(held_out), verbose=False)[0]["held_out_loss"]
    trainer.fit(model, DataLoader(train), DataLoader(held_out))
    trainer.print(f"Held-out loss: {before:.3f} -> {trainer.callback_metrics['held_out_loss']:.3f}")
    if args.save:
        trainer.save_checkpoint(args.save, weights_only=True)


if __name__ == "__main__":
    main()
