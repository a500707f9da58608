"""How much of fp8's error `audit`'s choice removes, on other text than it audited.

Everything but the linear layers runs in fp32, and the reference is the same model all in fp32.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from benchmarks.pretrained import MODEL, model_and_sequences
from lightning_fp8 import audit, convert

MODELS = {
    MODEL: AutoModelForCausalLM,
    "openai-community/gpt2": AutoModelForCausalLM,
    "google-bert/bert-base-uncased": AutoModelForMaskedLM,
}
AUDITED, HELD_OUT = 8, 16  # sequences, each a batch


def examples(name, sequences):
    """Inputs and labels. A masked model predicts every seventh token."""
    for tokens in sequences[:, None]:
        if MODELS[name] is AutoModelForCausalLM:
            yield tokens, tokens
        else:
            tokenizer, inputs = AutoTokenizer.from_pretrained(name), tokens.clone()
            inputs[:, 3::7] = tokenizer.mask_token_id
            inputs[:, 0], inputs[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
            yield inputs, tokens.where(inputs == tokenizer.mask_token_id, -100)


@torch.no_grad()
def predictions(model, batches):
    return (model(inputs).logits[labels >= 0].log_softmax(-1) for inputs, labels in batches)


def measure(name, sample, recipes):
    model, sequences = model_and_sequences(name, MODELS[name])
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(sample))
    batches = list(examples(name, sequences[order[: AUDITED + HELD_OUT]]))
    audited, held_out = batches[:AUDITED], batches[AUDITED:]
    result = audit(model.eval(), audited, lambda m, b: m(b[0], labels=b[1]).loss, min_width=0)
    print(result, flush=True)
    true = list(predictions(model.requires_grad_(False), held_out))

    def divergence(recipe, skip=()):
        convert(converted := copy.deepcopy(model), recipe, skip, min_width=0)
        pairs = zip(predictions(converted, held_out), true, strict=True)
        each = [torch.kl_div(ours, theirs, log_target=True).sum(-1) for ours, theirs in pairs]
        return round(torch.cat(each).mean().item(), 5)

    figures = {"layers left out": len(result.skip)}
    figures["tensorwise with skip"] = {
        "kl": divergence("tensorwise", result.skip),
        "estimate": round(result.recipes["tensorwise"].within_budget, 3),
    }
    for recipe in recipes:
        estimate = round(result.recipes[recipe].all_layers, 3)
        figures[recipe] = {"kl": divergence(recipe), "estimate": estimate}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sample", type=int, default=0, help="which sample of the text to use")
    parser.add_argument("--recipes", nargs="+", default=["tensorwise", "rowwise", "blockwise"])
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results/sensitivity.json"))
    args = parser.parse_args()
    saved = json.loads(args.output.read_text()) if args.output.exists() else {}
    for name in args.models:
        figures = saved[f"{name}, sample {args.sample}"] = measure(name, args.sample, args.recipes)
        print(name, figures, flush=True)
        args.output.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
