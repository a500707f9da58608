"""A small language model, its data and a quiet Trainer."""

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

from tests.support.helpers import small_llama


class LanguageModel(LightningModule):
    def __init__(self, seed=0, dtype=torch.float32, optimizer="AdamW", lr=3e-3):
        super().__init__()
        torch.manual_seed(seed)
        self.net = small_llama(tie_word_embeddings=True).to(dtype)
        self.optimizer_name, self.lr, self.losses = optimizer, lr, []

    def forward(self, tokens):
        return self.net(tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens):
        loss = self(tokens)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, tokens):
        self.log("loss", self(tokens), sync_dist=True)

    test_step = validation_step

    def predict_step(self, tokens):
        return self.net(tokens).logits

    def configure_optimizers(self):
        trainable = [param for param in self.parameters() if param.requires_grad]
        return getattr(torch.optim, self.optimizer_name)(trainable, lr=self.lr)


def batches(count=4, rank=0, world_size=1):
    """Sequences that count upwards. Ranks take turns, so together they see what one would."""
    starts = torch.randint(96, (count, 2, 1), generator=torch.Generator().manual_seed(0))
    return DataLoader(((starts + torch.arange(12)) % 96)[rank::world_size], batch_size=None)


def quiet_trainer(device="cpu", **options):
    defaults = {
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    return Trainer(accelerator=device, **defaults | options)


class Regression(LightningModule):
    """Quick to train. Its logged loss goes up and down, so that the best checkpoints vary."""

    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.BatchNorm1d(width))
        self.steps_run = 0

    def training_step(self, batch):
        self.steps_run += 1
        self.log("loss", float(self.global_step * 7 % 5))
        return (self.net(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.log("score", float(self.global_step * 3 % 7))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


def regression_batches(count=3):
    data = torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(0))
    return DataLoader(data, batch_size=None)
