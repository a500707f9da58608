"""The contenders of a benchmark, named like "bf16", "rowwise" or "torchao rowwise, compiled"."""

from dataclasses import replace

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


def compile_if_named(contender: str, module: nn.Module, device: str) -> None:
    if contender.endswith(", compiled"):
        # A CPU run only rehearses the benchmark, so it can do without generating code.
        module.compile(dynamic=False, backend="inductor" if device == "cuda" else "aot_eager")
