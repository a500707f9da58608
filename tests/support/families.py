"""A small model of each Hugging Face family that is fused."""

import torch

from lightning_fp8.nn.blocks import find_blocks

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gpt2"]


def small_model(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "gpt2":
        sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    else:
        head_dim = changes.get("hidden_size", 64) // changes.get("num_attention_heads", 4)
        sizes |= {"intermediate_size": 160, "num_key_value_heads": 2, "head_dim": head_dim}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes | tokens | changes)
    )
    with torch.no_grad():
        for param in model.parameters():
            if param.ndim == 1:  # ones and zeros would hide a mistake
                param.add_(0.2 * torch.randn_like(param))
    return model


def blocks_of(model):
    return list(find_blocks(model).values())


def loss_and_grads(model, tokens, autocast=False, **options):
    model.zero_grad()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        output = model(tokens, labels=tokens, **options)
    output.loss.backward()
    grads = {name: param.grad for name, param in model.named_parameters() if param.requires_grad}
    return {"logits": output.logits, **grads}
