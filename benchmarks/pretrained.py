"""The pretrained model and the text that the accuracy benchmarks share."""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512


def model_and_sequences(
    name: str, kind=AutoModelForCausalLM
) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model in fp32, and Python's reference manual in rows of `CONTEXT` tokens."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids).to(device)
    model = kind.from_pretrained(name, dtype=torch.float32).to(device).train()
    return model, tokens.unfold(0, CONTEXT, CONTEXT)
