"""One small run, written for Fabric and for Accelerate."""

import os

import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from lightning import Fabric

from lightning_fp8 import fabric as ours
from lightning_fp8.accelerate import Fp8Accelerator, endings
from tests.support.training import LanguageModel


def forget_accelerate():
    endings.wait_for_all()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)


def accelerator_on(rank=None, fsdp=None, kind=Fp8Accelerator, **options):
    """In one process, or on one of the two of `on_ranks`."""
    forget_accelerate()
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    if fsdp is not None:
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2, **fsdp)
    return kind(cpu=True, **options)


def fabric_on(ranks=1, strategy="auto", io=None, **options):
    plugins = [ours.Fp8Precision(**options), *filter(None, [io])]
    fabric = Fabric(accelerator="cpu", devices=ranks, strategy=strategy, plugins=plugins)
    fabric.launch()
    return fabric


def set_up(front_end, module=None):
    module = module or LanguageModel()
    prepare = front_end.setup if isinstance(front_end, Fabric) else front_end.prepare
    return prepare(module, module.configure_optimizers())


def train(front_end, model, optimizer, data):
    losses = []
    for tokens in data:
        front_end.backward(loss := model(tokens))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def scramble(module):
    with torch.no_grad():
        for param in module.parameters():
            param.add_(1)
    return module
