"""Decides which linear layers run in fp8, and why each of the others does not."""

import difflib
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from lightning_fp8.kernels.layout import ALIGNMENT
from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.nn.bypass import bypassed_children
from lightning_fp8.nn.function import FLOAT_DTYPES
from lightning_fp8.nn.linear import Fp8Layer, stock_class

_HEAD_NAMES = frozenset(
    {"lm_head", "head", "classifier", "score", "output", "output_layer", "embed_out", "qa_outputs"}
)
_ROUTER_NAMES = frozenset({"gate", "gating", "shared_expert_gate"})


def select_layers(model: nn.Module, skip: tuple[str, ...], min_width: int) -> dict[str, str | None]:
    """Every linear layer's name, with its reason to stay in high precision or else None."""
    modules = dict(model.named_modules(remove_duplicate=False))
    # A layer that is used in several places has several names, and a reason under any one counts.
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        if stock_class(module):
            aliases.setdefault(module, []).append(name)
    _check_globs(skip, [name for names in aliases.values() for name in names])
    heads = _output_heads(model, aliases)

    def reason(layer: nn.Module, names: list[str]) -> str | None:
        for name in names:
            if glob := next((glob for glob in skip if _matches(name, glob)), None):
                return f"skip: matches {glob!r}"
        if layer in heads:
            return "output head"
        for name in names:
            if role := _role(name, modules):
                return role
        return _obstacle(layer, min_width)

    return {names[0]: reason(layer, names) for layer, names in aliases.items()}


def _paths(name: str) -> list[str]:
    """The names of a module's ancestors below the root, and its own."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _matches(name: str, glob: str) -> bool:
    """A glob names a layer or a module around it, with or without `torch.compile`'s prefix."""
    paths = _paths(name) + _paths(name.replace("_orig_mod.", ""))
    return any(path == glob or fnmatchcase(path, glob) for path in paths)


def _check_globs(globs: tuple[str, ...], names: list[str]) -> None:
    for glob in globs:
        if not any(_matches(name, glob) for name in names):
            nearest = difflib.get_close_matches(glob, names, n=5, cutoff=0)
            hint = f" Try '*{glob}'." if any(_matches(name, f"*{glob}") for name in names) else ""
            raise ValueError(
                f"skip={glob!r} matches no linear layer.{hint} Globs match whole names, and the "
                f"nearest of the {len(names)} here are: {', '.join(nearest)}."
            )


def _output_heads(model: nn.Module, aliases: dict[nn.Module, list[str]]) -> set[nn.Module]:
    embeddings, heads = set(), set[nn.Module]()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            embeddings.add(id(module.weight))
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            heads.update(head.modules() if isinstance(head, nn.Module) else ())
    blocks = find_blocks(model)
    for layer, names in aliases.items():
        tied = any(id(param) in embeddings for param in layer.parameters())
        named = any(
            _own_name(name) in _HEAD_NAMES and blocks.keys().isdisjoint(_paths(name))
            for name in names
        )
        if tied or named:
            heads.add(layer)
    return heads


def _own_name(name: str) -> str:
    """The last part of a name, looking through the wrappers that PEFT puts around a layer."""
    for wrapper in (".base_layer", ".original_module", ".modules_to_save."):
        name = name.partition(wrapper)[0]
    return name.rpartition(".")[2]


def _role(name: str, modules: dict[str, nn.Module]) -> str | None:
    if any(part.startswith("lora_") for part in name.split(".")):
        return "LoRA adapter"
    for path in _paths(name) if name else ():
        parent_name, _, part = path.rpartition(".")
        siblings = dict(modules[parent_name].named_children())
        beside_experts = any("expert" in other and other != part for other in siblings)
        if part == "router" or (beside_experts and (part in _ROUTER_NAMES or "router" in part)):
            return "MoE router"
    parent_name, _, own_name = name.rpartition(".")
    parent: type = type(modules[parent_name])
    # The encoder layer reads weights only on its fused path, which conversion closes.
    stock_encoder = modules[parent_name].__class__.forward is nn.TransformerEncoderLayer.forward
    if not stock_encoder and own_name in bypassed_children(parent):
        return f"used through its weight: {parent.__name__} does not call it on every path"
    return None


def _obstacle(layer: nn.Module, min_width: int) -> str | None:
    cls = type(layer)
    if parametrize.is_parametrized(layer):
        return "parametrized weight"
    if "forward" in vars(layer):
        return "custom forward: it was replaced on the instance, as a device map does"
    stock = stock_class(layer)
    if stock is None or cls.forward not in (stock.forward, Fp8Layer.forward):
        return f"custom forward: {cls.__name__} has its own"
    weight = layer.weight
    if isinstance(weight, nn.UninitializedParameter):
        return "lazy layer: run it once before converting"
    if not isinstance(weight, Tensor) or type(weight) not in (nn.Parameter, Tensor, DTensor):
        return f"unsupported weight: it is a {type(weight).__name__}"
    if weight.dtype not in FLOAT_DTYPES:
        return f"unsupported weight: it is {weight.dtype}"
    return _shape_obstacle(weight, min_width)


def _shape_obstacle(weight: Tensor, min_width: int) -> str | None:
    rows, cols = weight.shape
    if rows % ALIGNMENT or cols % ALIGNMENT or not rows * cols:
        return f"unsupported shape: {rows} x {cols} does not divide by {ALIGNMENT}"
    # Products grow with rows * cols and casts with rows + cols, so the harmonic mean decides.
    width = 2 * rows * cols // (rows + cols)
    if width < min_width:
        return f"too small to gain: {rows} x {cols} has width {width}, under min_width={min_width}"
    return None
