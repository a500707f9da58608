"""What the monitor and each front end add to a step, against a bare loop on a converted model."""

import argparse
import itertools

import torch
from accelerate import Accelerator
from lightning import Fabric
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cpu_bf16 import bf16_through_fp32
from benchmarks.timing import milliseconds, rounded
from lightning_fp8 import Fp8Monitor, convert, fabric
from lightning_fp8.accelerate import Fp8Accelerator


def overheads(device, sizes, shape, rounds=5):
    """Also the stock front ends on a converted model, which is the cost that is not ours."""
    tokens = torch.randint(sizes["vocab_size"], shape, device=device)
    with torch.device(device):
        bare = LlamaForCausalLM(LlamaConfig(**sizes))
    convert(bare, min_width=0)

    def twin():
        """Another module on the same parameters, so that all contenders fit in memory."""
        with torch.device(device):
            model = LlamaForCausalLM(LlamaConfig(**sizes))
        model.load_state_dict(bare.state_dict(keep_vars=True), assign=True)
        return model

    def step(model, backward):
        backward(model(tokens, labels=tokens, use_cache=False).loss)
        bare.zero_grad()

    def bare_step(model):
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        bare.zero_grad()

    def monitored(every_n_steps):
        model, monitor, steps = twin(), Fp8Monitor(every_n_steps), itertools.count()
        convert(model, min_width=0)

        def call():
            with monitor.watching(model, next(steps)):
                bare_step(model)

        return call

    def through(front_end, is_converted):
        model = twin()
        if is_converted:
            convert(model, min_width=0)
        model = (front_end.setup if isinstance(front_end, Fabric) else front_end.prepare)(model)
        return lambda: step(model, front_end.backward)

    one_device = {"accelerator": device, "devices": 1}
    options = {"cpu": device == "cpu", "mixed_precision": "bf16"}
    calls = {
        "bare": lambda: bare_step(bare),
        "monitor, other step": monitored(10**9),
        "monitor, measured step": monitored(1),
        "Fabric": through(Fabric(**one_device, plugins=[fabric.Fp8Precision(min_width=0)]), False),
        "stock Fabric": through(Fabric(**one_device, precision="bf16-mixed"), True),
        "Accelerate": through(Fp8Accelerator(**options, min_width=0), False),
        "stock Accelerate": through(Accelerator(**options), True),
    }
    with bf16_through_fp32(device):
        times = milliseconds(calls, device, rounds)
    yield f"width {sizes['hidden_size']}, {tokens.numel()} tokens", times


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    for width, shape, rounds in ((64, (2, 32), 301), (256, (4, 256), 41)):
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 256}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
        for name, figures in overheads("cpu", sizes, shape, rounds):
            print(name, rounded(figures), flush=True)


if __name__ == "__main__":
    main()
