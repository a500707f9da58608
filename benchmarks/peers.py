"""The contenders of a benchmark, named like "bf16", "rowwise" or "torchao rowwise, compiled"."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn


def recipe_of(contender: str) -> str:
    return contender.removeprefix("torchao ").removesuffix(", compiled")


def convert_torchao(model: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    """Converts every linear layer but the language-model head, as torchao's manual does."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: not name.endswith("lm_head")
    )


def follow_cpu_autocast(model: nn.Module) -> None:
    """torchao casts a layer's input under CUDA's autocast, and fails under a CPU's."""

    def in_bf16(forward):
        return torch.autocast("cpu", enabled=False)(lambda x: forward(x.bfloat16()))

    for module in model.modules():
        if type(module).__name__ == "Float8Linear":
            module.forward = in_bf16(module.forward)


@contextlib.contextmanager
def liger_patches(wanted: bool) -> Iterator[None]:
    """A Llama that is built and run in here uses Liger-Kernel's norm, SwiGLU and rotary kernels."""
    from transformers.models.llama import modeling_llama

    stock = dict(vars(modeling_llama))
    if wanted:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    yield
    vars(modeling_llama).update(stock)


def compile_if_named(contender: str, module: nn.Module, device: str) -> None:
    if contender.endswith(", compiled"):
        # A CPU run only rehearses the benchmark, so it can do without generating code.
        module.compile(dynamic=False, backend="inductor" if device == "cuda" else "aot_eager")
