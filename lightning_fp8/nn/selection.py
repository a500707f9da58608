"""Decides which linear layers run in fp8, and why each of the others does not."""

import difflib
import re
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from lightning_fp8.kernels.layout import ALIGNMENT
from lightning_fp8.nn.blocks import find_blocks
from lightning_fp8.nn.bypass import bypassed_children
from lightning_fp8.nn.linear import Fp8Layer, stock_class
from lightning_fp8.nn.products import FLOAT_DTYPES

_HEAD_NAMES = frozenset(
    {"lm_head", "head", "classifier", "score", "output", "output_layer", "embed_out", "qa_outputs"}
)
_ROUTER_NAMES = frozenset({"gate", "gating", "shared_expert_gate"})
_PEFT_WRAPPER = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)$")


def select_layers(
    model: nn.Module, skip: tuple[str, ...], min_width: int, groups: list[list[nn.Module]]
) -> dict[str, str | None]:
    """Every linear layer's name, with its reason to stay in high precision or else None.

    The layers of each group share one cast of their input, and so count as one wide layer.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    # A layer that is used in several places has several names, and a reason under any one counts.
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        if stock_class(module):
            aliases.setdefault(module, []).append(name)
    for glob in skip:
        if error := glob_error(model, glob):
            raise error
    heads = _output_heads(model, aliases)
    wide_together = {
        layer for group in groups if _joint_width(group) >= min_width for layer in group
    }

    def reason(layer: nn.Module, names: list[str]) -> str | None:
        for name in names:
            if glob := next((glob for glob in skip if _matches(name, glob)), None):
                return f"skip: matches {glob!r}"
        if layer in heads:
            return "output head"
        for name in names:
            if role := _role(name, modules):
                return role
        return _obstacle(layer, 0 if layer in wide_together else min_width)

    return {names[0]: reason(layer, names) for layer, names in aliases.items()}


def _paths(name: str) -> list[str]:
    """The names of a module's ancestors below the root, and its own."""
    parts = name.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _matches(name: str, glob: str) -> bool:
    """A glob names a layer or a module around it, with or without `torch.compile`'s prefix."""
    paths = _paths(name) + _paths(name.replace("_orig_mod.", ""))
    return any(path == glob or fnmatchcase(path, glob) for path in paths)


def glob_error(model: nn.Module, glob: str) -> ValueError | None:
    names = [name for name, m in model.named_modules(remove_duplicate=False) if stock_class(m)]
    if any(_matches(name, glob) for name in names):
        return None
    nearest = difflib.get_close_matches(glob, names, n=5, cutoff=0)
    hint = f" Try '*{glob}'." if any(_matches(name, f"*{glob}") for name in names) else ""
    return ValueError(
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
    # A head may be a small network, of which only the last layer gives the logits.
    last_layers: dict[str, nn.Module] = {}
    for layer, names in aliases.items():
        if any(id(param) in embeddings for param in layer.parameters()):
            heads.add(layer)
        for name in names:
            if not _is_adapter(name) and blocks.keys().isdisjoint(_paths(name)):
                named = (path for path in _paths(name) if path.rpartition(".")[2] in _HEAD_NAMES)
                last_layers |= dict.fromkeys(named, layer)
    return heads | set(last_layers.values())


def _is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))


def _role(name: str, modules: dict[str, nn.Module]) -> str | None:
    if _is_adapter(name):
        return "LoRA adapter"
    if ".original_module" in name:
        return "replaced: PEFT runs the copy in modules_to_save"
    for path in _paths(name) if name else ():
        parent_name, _, part = path.rpartition(".")
        siblings = dict(modules[parent_name].named_children())
        beside_experts = any("expert" in other and other != part for other in siblings)
        if part == "router" or (beside_experts and (part in _ROUTER_NAMES or "router" in part)):
            return "MoE router"
    parent_name, _, own_name = _PEFT_WRAPPER.sub("", name).rpartition(".")
    if parent_name and isinstance(modules[parent_name], nn.ModuleList | nn.ModuleDict):
        parent_name, _, container = parent_name.rpartition(".")
        own_name = f"{container}.*"
    parent: type = type(modules[parent_name])
    if own_name in bypassed_children(parent):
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


def _width(rows: int, cols: int) -> int:
    # Products grow with rows * cols and casts with rows + cols, so the harmonic mean decides.
    return 2 * rows * cols // max(1, rows + cols)


def _joint_width(group: list[nn.Module]) -> int:
    linears = [layer for layer in group if isinstance(layer, nn.Linear)]
    if len(linears) < len(group):
        return -1
    return _width(sum(layer.out_features for layer in linears), linears[0].in_features)


def _shape_obstacle(weight: Tensor, min_width: int) -> str | None:
    rows, cols = weight.shape
    if rows % ALIGNMENT or cols % ALIGNMENT or not rows * cols:
        return f"unsupported shape: {rows} x {cols} does not divide by {ALIGNMENT}"
    width = _width(rows, cols)
    if width < min_width:
        return f"too small to gain: {rows} x {cols} has width {width}, under min_width={min_width}"
    return None
