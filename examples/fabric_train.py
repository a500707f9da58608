"""Shards a model from the meta device with Fabric, on all GPUs or else on two CPU processes."""

import argparse

import torch
from lightning import Fabric
from tiny_llama import TinyLlama, text_batches

from lightning_fp8 import checkpoint_activations
from lightning_fp8.fabric import Fp8Precision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--emulate", action="store_true", help="for a GPU without fp8")
plugin = Fp8Precision(min_width=0, emulate=parser.parse_args().emulate)
accelerator, devices = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", 2)
fabric = Fabric(accelerator=accelerator, devices=devices, strategy="fp8_fsdp", plugins=[plugin])
fabric.launch()

with fabric.init_module(empty_init=True):
    module = TinyLlama(blocks=4)
checkpoint_activations(module)
model, optimizer = fabric.setup(module, module.configure_optimizers())
held = sum(param.to_local().numel() for param in model.parameters())
fabric.print(f"Rank 0 holds {held:,} of {sum(p.numel() for p in model.parameters()):,} parameters")

for step, tokens in enumerate(fabric.setup_dataloaders(text_batches(21 * fabric.world_size))):
    loss = model(tokens)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        fabric.print(f"step {step} loss {loss.item():.3f}")
