"""A small model with blocks, and ways to train it sharded and to see what it sends."""

import torch
from lightning import Callback, LightningModule
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_fp8 import Fp8FSDPStrategy, Fp8Precision
from tests.support.training import quiet_trainer


def ranks_on(device):
    return 1 if device == "cuda" else 2


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Stack(LightningModule):
    block_class = Block

    def __init__(self, width=16, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.embed = nn.Linear(3, width)
        self.blocks = nn.ModuleList(self.block_class(width) for _ in range(3))
        self.head = nn.Linear(width, 1)
        self.losses = []

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, x):
        loss = (self(x).float() - x[:, :1]).square().mean()
        self.losses.append(loss.item())
        return loss

    def validation_step(self, x):
        self.log("loss", self(x).float().square().mean())

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def points(count=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(torch.randn(count, 4, 3, generator=generator), batch_size=None)


def sharded_trainer(ranks=2, device="cpu", plugin=None, io=None, fsdp=None, **options):
    options.setdefault("strategy", Fp8FSDPStrategy(**fsdp or {}))
    plugins = [Fp8Precision(min_width=0, **plugin or {}), *filter(None, [io])]
    return quiet_trainer(device, devices=ranks, plugins=plugins, **options)


def whole_state(model):
    device = model.trainer.strategy.root_device
    state = {name: value.to(device) for name, value in model.state_dict().items()}
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


class Wire(TorchDispatchMode, Callback):
    """Notes each collective of the last batch, with its dtype and the bytes this rank puts in."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            name = next(
                (n for n in ("gather", "reduce_scatter") if n in func.__name__), "all_reduce"
            )
            sent = args[0][0] if name == "all_reduce" else args[1]
            self.calls.append((name, sent.dtype, sent.nbytes))
        return func(*args, **kwargs or {})

    def on_train_batch_start(self, *_):
        self.calls = []
        self.__enter__()

    def on_before_optimizer_step(self, *_):
        self.__exit__(None, None, None)

    def sizes(self, name, dtype=None):
        return [size for n, d, size in self.calls if n == name and dtype in (None, d)]
