"""A plain Accelerate script. `lightning-fp8 launch --config_file fp8.yaml` runs it in fp8."""

import argparse
from pathlib import Path

from accelerate import Accelerator
from tiny_llama import TinyLlama, text_batches

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output", type=Path, default=Path("demo_output"))
args = parser.parse_args()

accelerator, module = Accelerator(), TinyLlama()
batches = text_batches(args.steps * accelerator.num_processes)
model, optimizer, batches = accelerator.prepare(module, module.configure_optimizers(), batches)
for step, tokens in enumerate(batches):
    loss = model(tokens)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} loss {loss.item():.3f}")
accelerator.save_state(args.output)
accelerator.end_training()
