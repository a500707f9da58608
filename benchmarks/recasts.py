"""How often delayed scaling has to cast a second time, while it fine-tunes a pretrained model."""

import argparse
from collections import Counter

import torch

from benchmarks.pretrained import CONTEXT, MODEL, model_and_sequences
from lightning_fp8 import convert
from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import SLOT_AMAX


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=40, help=f"of {CONTEXT} tokens each")
    parser.add_argument("--margin", type=int, default=1)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, sequences = model_and_sequences(args.model)
    recipe = convert(model, "delayed", min_width=0, fuse=False, margin=args.margin).recipe
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    outcomes, cast = Counter(), ops.cast_delayed

    def counted_cast(x: torch.Tensor, slot: torch.Tensor, *rest: object) -> tuple:
        maxima, *layouts = cast(x, slot, *rest)
        outcomes["one read" if maxima[1] == slot[SLOT_AMAX] else "two reads"] += 1
        return maxima, *layouts

    ops.cast_delayed = counted_cast
    for step, index in enumerate(torch.randperm(len(sequences))[: args.steps]):
        if step == recipe.history_length:
            outcomes.clear()
        batch = sequences[index, None]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"With a full history: {dict(outcomes)}")


if __name__ == "__main__":
    main()
