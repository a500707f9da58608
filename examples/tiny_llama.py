"""A small Llama that learns Python's reference manual byte by byte. It knows nothing of fp8."""

from pydoc_data.topics import topics

import torch
from lightning import LightningModule
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM


class TinyLlama(LightningModule):
    def __init__(self, width: int = 128, blocks: int = 2) -> None:
        super().__init__()
        self.save_hyperparameters()
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=blocks,
            num_attention_heads=width // 32,
        )
        torch.manual_seed(0)
        self.llama, self.losses = LlamaForCausalLM(config), []

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.llama(tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self(tokens)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def text_batches(count: int, size: int = 4, length: int = 64) -> DataLoader:
    rows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, length, length)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return DataLoader(rows[order[: count * size]], batch_size=size)
