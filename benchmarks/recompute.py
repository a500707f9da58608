"""Bytes held and step time of activation checkpointing, beside torch's and Hugging Face's."""

import argparse
import copy
import json
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.held_memory import held_bytes
from benchmarks.timing import milliseconds, rounded
from lightning_fp8 import checkpoint_activations
from lightning_fp8.recompute.selective import DEAR_OPERATORS


def llama(width: int, layers: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "vocab_size": 1024}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 2}


# The model, and the shape of a batch.
CASES = {"tiny": (llama(64, 8), (2, 32)), "small": (llama(256, 8), (4, 256))}


def wrap_with_torch(model: nn.Module, first: int | None = None, **options: object) -> None:
    layers = model.model.layers
    for index in range(first or len(layers)):
        layers[index] = checkpoint_wrapper(layers[index], **options)


def wrap_attention_with_torch(model: nn.Module) -> None:
    for layer in model.model.layers:
        layer.self_attn = checkpoint_wrapper(layer.self_attn)


same_policy = partial(create_selective_checkpoint_contexts, list(DEAR_OPERATORS))
CONTENDERS: dict[str, Callable[[nn.Module], object]] = {
    "plain": lambda model: None,
    "full": checkpoint_activations,
    "full, torch": wrap_with_torch,
    "full, Hugging Face": lambda model: model.gradient_checkpointing_enable(),
    "chunks of 2": partial(checkpoint_activations, num_layers=2),
    "first 2": partial(checkpoint_activations, method="block", num_layers=2),
    "first 2, torch": partial(wrap_with_torch, first=2),
    "selective": partial(checkpoint_activations, granularity="selective"),
    "selective, torch": partial(wrap_with_torch, context_fn=same_policy),
    "attention": partial(checkpoint_activations, granularity="selective", modules="self_attn"),
    "attention, torch": wrap_attention_with_torch,
    "budget of half": partial(checkpoint_activations, memory_budget=0.5),
}


def recompute_costs(
    device: str, sizes: dict[str, int], batch: tuple[int, int], rounds: int = 5
) -> Iterator[tuple[str, dict]]:
    """Forward and backward, in fp32 on a CPU and under bf16 autocast on a GPU."""
    with torch.device(device):
        base = LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False))
        tokens = torch.randint(sizes["vocab_size"], batch)

    def forward(model: nn.Module) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return model(tokens, labels=tokens).loss

    def step(model: nn.Module) -> None:
        model.zero_grad()
        forward(model).backward()

    models = {}
    for name, apply in CONTENDERS.items():
        models[name] = copy.deepcopy(base, {id(param): param for param in base.parameters()})
        apply(models[name])
    times = milliseconds({name: partial(step, m) for name, m in models.items()}, device, rounds)
    for name, model in models.items():
        yield name, {"ms": times[name], "held MB": held_bytes(partial(forward, model)) / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for case in parser.parse_args().cases:
        for name, figures in recompute_costs("cpu", *CASES[case], rounds=21):
            print(json.dumps({f"{case}, {name}": rounded(figures)}), flush=True)
