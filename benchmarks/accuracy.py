"""The error that each recipe adds to a pretrained model's predictions and gradients.

Everything but the linear layers runs in fp32, and the reference is the same model all in fp32.
"""

import argparse
import copy
import json
import statistics
from pathlib import Path

import torch

from benchmarks.peers import convert_torchao
from benchmarks.pretrained import CONTEXT, MODEL, model_and_sequences
from lightning_fp8 import convert

HISTORY_STEPS = 1
VARIANTS = {
    "tensorwise": {},
    "tensorwise, fused": {"fuse": True},
    "tensorwise, e5m2 gradients": {"grad_format": "e5m2"},
    "backward only": {"high_precision": "output"},
    "backward only, e5m2 gradients": {"high_precision": "output", "grad_format": "e5m2"},
    "rowwise, backward only": {"recipe": "rowwise", "high_precision": "output"},
    "blockwise, backward only": {"recipe": "blockwise", "high_precision": "output"},
    "rowwise": {"recipe": "rowwise"},
    "blockwise": {"recipe": "blockwise"},
    "torchao tensorwise": {"torchao": "tensorwise"},
    "torchao rowwise": {"torchao": "rowwise"},
    "delayed": {"recipe": "delayed"},
    "tensorwise, power of two": {"power_of_two": True},
    "rowwise, power of two": {"recipe": "rowwise", "power_of_two": True},
    "blockwise, power of two": {"recipe": "blockwise", "power_of_two": True},
    "delayed, power of two": {"recipe": "delayed", "power_of_two": True},
}


def run(model, tokens):
    """The logits, and the gradient of each weight matrix in the blocks."""
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if name.endswith("proj.weight")}
    return output.logits.detach(), grads


def errors(result, reference):
    (logits, grads), (true_logits, true_grads) = result, reference
    divergences = [
        torch.kl_div(ours.log_softmax(-1), true.log_softmax(-1), log_target=True).sum(-1).mean()
        for ours, true in zip(logits, true_logits, strict=True)
    ]
    missed = torch.stack([(grads[name] - true).norm() for name, true in true_grads.items()])
    sizes = torch.stack([true.norm() for true in true_grads.values()])
    return {
        "kl": round(statistics.fmean(map(float, divergences)), 5),
        "gradient_error": round(float(missed.norm() / sizes.norm()), 4),
        "worst_layer_gradient_error": round(float((missed / sizes).max()), 4),
    }


def variant_of(model, options, earlier_batches):
    model = copy.deepcopy(model)
    if "torchao" in options:
        return convert_torchao(model, options["torchao"], emulate=model.device.type == "cpu")
    if convert(model, min_width=0, **{"fuse": False} | options).history is not None:
        for tokens in earlier_batches:
            run(model, tokens)
            torch.optim.SGD(model.parameters(), lr=0.0).step()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sequences", type=int, default=16, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--batch", type=int, default=0, help="which sample of the text to use")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/accuracy.json"))
    args = parser.parse_args()

    model, sequences = model_and_sequences(args.model)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(args.batch))
    batch, *earlier = sequences[order].split(args.sequences)[: 1 + HISTORY_STEPS]
    model.gradient_checkpointing_enable({"use_reentrant": False})

    reference = run(copy.deepcopy(model), batch)
    saved = json.loads(args.output.read_text()) if args.output.exists() else {}
    sample = f"{args.model}, {batch.numel()} tokens, batch {args.batch}, {model.device.type}"
    results = saved.setdefault(sample, {})
    for name in args.variants:
        results[name] = errors(run(variant_of(model, VARIANTS[name], earlier), batch), reference)
        print(name, results[name], flush=True)
        args.output.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
