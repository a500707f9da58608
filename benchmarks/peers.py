"""torchao, set up as its documentation says, for comparison."""

from dataclasses import replace

from torch import nn

TORCHAO_RECIPES = ("tensorwise", "rowwise")


def convert_torchao(model: nn.Module, recipe: str, emulate: bool) -> nn.Module:
    """Converts every linear layer but the language-model head."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate)
    return convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: not name.endswith("lm_head")
    )
