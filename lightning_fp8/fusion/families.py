"""The table of Hugging Face families, and the fused class for each of their classes."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fp8.fusion import rotary
from lightning_fp8.fusion.hugging_face import FusedAttention, FusedBlock, FusedMLP, FusedNorm
from lightning_fp8.nn.history import check_version

PICKLE_VERSION = 1
_ROTARY = "apply_rotary_pos_emb"
# A mixin, its class attributes, and the names that the stock `forward` uses, if they must match.
Entry = tuple[type, dict[str, Any], set[str] | None]


def _llama_like(prefix: str, norm: str, post_norms: bool = False) -> dict[str, Entry]:
    second = "pre_feedforward_layernorm" if post_norms else "post_attention_layernorm"
    others = ("post_attention_layernorm", "post_feedforward_layernorm") if post_norms else ()
    block = "input_layernorm", "self_attn", second, "mlp", *others
    mlp = "gate_proj", "up_proj", "down_proj", "act_fn"
    return {
        f"{prefix}DecoderLayer": (FusedBlock, {"names": block}, set(block)),
        f"{prefix}Attention": (
            FusedAttention,
            {"shared_names": ("q_proj", "k_proj", "v_proj")},
            None,
        ),
        f"{prefix}MLP": (
            FusedMLP,
            {"names": mlp, "shared_names": mlp[:2], "dropout_name": None},
            set(mlp),
        ),
        f"{prefix}RMSNorm": (FusedNorm, {"kind_of_norm": norm}, set(_NORM_NAMES[norm].split())),
    }


_NORM_NAMES = {
    "llama": "dtype to torch float32 pow mean rsqrt variance_epsilon weight",
    "gemma": "_norm float weight type_as",
}
_GPT2_BLOCK, _GPT2_MLP = ("ln_1", "attn", "ln_2", "mlp"), ("c_fc", "c_proj", "act")
_GPT2_CROSS_ATTENTION = "hasattr", "ValueError", "ln_cross_attn", "crossattention"
FAMILIES: dict[str, dict[str, Entry]] = {
    "llama": _llama_like("Llama", "llama"),
    "mistral": _llama_like("Mistral", "llama"),
    "qwen2": _llama_like("Qwen2", "llama"),
    "qwen3": _llama_like("Qwen3", "llama"),
    "gemma": _llama_like("Gemma", "gemma"),
    "gemma2": _llama_like("Gemma2", "gemma", post_norms=True),
    "gemma3": _llama_like("Gemma3", "gemma", post_norms=True),
    "gpt2": {
        "GPT2Block": (FusedBlock, {"names": _GPT2_BLOCK}, {*_GPT2_BLOCK, *_GPT2_CROSS_ATTENTION}),
        "GPT2Attention": (FusedAttention, {"shared_names": ("c_attn",)}, None),
        "GPT2MLP": (
            FusedMLP,
            {"names": _GPT2_MLP, "dropout_name": "dropout"},
            {*_GPT2_MLP, "dropout"},
        ),
    },
}
_TABLE = {
    (f"transformers.models.{family}.modeling_{family}", name): entry
    for family, entries in FAMILIES.items()
    for name, entry in entries.items()
}
_TABLE[nn.LayerNorm.__module__, "LayerNorm"] = FusedNorm, {"kind_of_norm": "layer"}, None


def entry_for(cls: type) -> Entry | None:
    return _TABLE.get((cls.__module__, cls.__name__))


def fused_class(cls: Any) -> type | None:
    """None if the class is not in the table, or its code is not what the table was written for."""
    if (entry := entry_for(cls)) is None:
        return None
    if not all(_is_stock(function, cls) for function in _methods(cls).values()):
        return None
    names = set(inspect.unwrap(cls.forward).__code__.co_names)
    return _make_class(cls) if entry[2] in (None, names) else None


def _methods(cls: type) -> dict[str, Any]:
    return {name: vars(cls)[name] for name in ("forward", "_norm") if name in vars(cls)}


def _is_stock(function: Any, cls: type) -> bool:
    """Whether it and all its decorators come from the class's own library."""
    libraries = cls.__module__.partition(".")[0], "kernels"  # Hugging Face's, if it is installed
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in libraries and (inner is None or _is_stock(inner, cls))


@functools.cache
def _make_class(cls: Any) -> type:
    mixin, members, _ = _TABLE[cls.__module__, cls.__name__]
    members = members | {"original_class": cls, "__module__": __name__, "__reduce_ex__": _reduce}
    code = [(vars(cls), name, function) for name, function in _methods(cls).items()]
    if mixin is FusedAttention:
        members["rotating_forwards"], names = _rotating_forwards(cls)
        code += names
    members["stock_code"] = code
    # Under the same name, since Hugging Face finds blocks and norms by it.
    return type(cls.__name__, (mixin, cls), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _restore, (PICKLE_VERSION, module.original_class), module.__getstate__()


def _restore(version: int, cls: type) -> Any:
    check_version(version, PICKLE_VERSION)
    return object.__new__(fused_class(cls) or cls)


def _rotating_forwards(cls: Any) -> tuple[list[Callable[..., Any]], list[tuple]]:
    """For each value of `emulate`, a copy of `forward` that finds our rotary embedding.

    Also the globals that those copies rely on.
    """
    inner = inspect.unwrap(cls.forward)
    live, names = inner.__globals__, inner.__code__.co_names
    if _ROTARY not in names or not _turns_halves(live[_ROTARY]):
        return [cls.forward] * 2, []
    used = {name: live[name] for name in (*names, "rotate_half", "__builtins__") if name in live}
    copies = [
        _with_globals(cls.forward, used | {_ROTARY: _rotary(live[_ROTARY], emulate)})
        for emulate in (False, True)
    ]
    return copies, [(live, name, value) for name, value in used.items()]


def _with_globals(function: Any, names: dict[str, Any]) -> Callable[..., Any]:
    """A copy with other globals, inside copies of its decorators."""
    inner, cells = getattr(function, "__wrapped__", None), function.__closure__
    if inner is not None:
        names, replaced = function.__globals__, CellType(_with_globals(inner, names))
        cells = tuple(replaced if cell.cell_contents is inner else cell for cell in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotary(stock: Callable[..., Any], emulate: bool) -> Callable[..., Any]:
    def apply(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            args
            or kwargs
            or not (rotary.can_rotate(q, cos, sin) and rotary.can_rotate(k, cos, sin))
        ):
            return stock(q, k, cos, sin, *args, **kwargs)
        return rotary.rotate(q, cos, sin, emulate), rotary.rotate(k, cos, sin, emulate)

    return apply


def _turns_halves(function: Callable[..., Any]) -> bool:
    """Whether it computes what ours does. A patched one may not even run on a CPU."""
    values = torch.arange(96.0, device="cpu").sin().view(3, 1, 4, 8)
    x, cos, sin = values[0, None], values[1], values[2]
    try:
        return all(
            torch.allclose(y, rotary.rotate(x, cos, sin, True), atol=1e-6)
            for y in function(x, x, cos, sin)
        )
    except Exception:
        return False
