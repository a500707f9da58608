"""Converts a model's linear layers to fp8, in place."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_fp8.fusion.apply import fuse_modules, layers_sharing_an_input
from lightning_fp8.kernels import devices
from lightning_fp8.nn.bypass import close_fast_paths
from lightning_fp8.nn.compiling import blocks_to_compile, compile_only
from lightning_fp8.nn.history import AmaxHistory
from lightning_fp8.nn.linear import Fp8Layer, disable_fp8, enable_fp8
from lightning_fp8.nn.options import MIN_WIDTH, Options
from lightning_fp8.nn.recipe import Recipe
from lightning_fp8.nn.report import Report
from lightning_fp8.nn.selection import select_layers


def convert(
    model: nn.Module,
    recipe: str | Recipe = "tensorwise",
    skip: str | Iterable[str] = (),
    *,
    emulate: bool = False,
    min_width: int = MIN_WIDTH,
    fuse: bool = True,
    compile: bool = False,
    device: torch.device | str | None = None,
    **recipe_changes: Any,
) -> Report:
    """Makes the linear layers of `model` run in fp8, and reports which ones do.

    Parameters, names, ties, hooks and `state_dict()` stay as they are. Converting again replaces
    the earlier settings.

    Args:
        recipe: "tensorwise", "delayed", "rowwise", "blockwise" or a `Recipe`.
        skip: Globs of module names to leave in high precision, with all that they contain.
        emulate: Computes the same numerics in plain PyTorch, as a CPU always does.
        min_width: On an fp8 GPU, leaves out layers whose two sizes have a smaller harmonic mean.
        fuse: Runs norms, activations and the layers around them as one, in the modules it knows.
        compile: Compiles each repeated block.
        device: Where the model will run, if its parameters are not there yet.
        **recipe_changes: Fields of `Recipe` to change, such as `grad_format="e5m2"`.
    """
    if "keep_sensitive" in recipe_changes:
        raise TypeError("keep_sensitive needs a run to audit. Pass skip=audit(...).skip instead.")
    options = Options.parse(recipe, skip, emulate, min_width, fuse, compile, None, **recipe_changes)
    return convert_with(model, options, None if device is None else torch.device(device))


def judge_layers(
    model: nn.Module, options: Options, device: torch.device | None
) -> tuple[dict[str, str | None], bool]:
    """Each layer's reason to stay in high precision or else None, and whether kernels will run."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}.")
    places = {device} if device else {param.device for param in model.parameters()}
    native = not options.emulate and any(sorted(map(devices.runs_kernels, places)))
    groups = layers_sharing_an_input(model) if options.fuse else []
    return select_layers(model, options.skip, options.min_width if native else 0, groups), native


def convert_with(
    model: nn.Module,
    options: Options,
    device: torch.device | None,
    held_back: Mapping[str, str] | None = None,
) -> Report:
    """`held_back` gives more layers a reason to stay in high precision."""
    reasons, native = judge_layers(model, options, device)
    reasons = {name: why or (held_back or {}).get(name) for name, why in reasons.items()}
    compiled = blocks_to_compile(model) if options.compile else []
    chosen = {name: model.get_submodule(name) for name, why in reasons.items() if why is None}
    if options.recipe.history_length and device is None:
        _check_one_device(chosen.values())

    # Nothing has changed up to here, so an error leaves the model as it was.
    skipped = {name: why for name, why in reasons.items() if why is not None}
    for name in skipped:
        if isinstance(layer := model.get_submodule(name), Fp8Layer):
            disable_fp8(layer)
    layers = {
        name: enable_fp8(module, options.recipe, options.emulate) for name, module in chosen.items()
    }
    close_fast_paths(model, set(layers.values()))
    # Also for layers that are yet to be converted, since sharding fixes a block's class for good.
    fused, unfused = fuse_modules(model, options.fuse and bool(layers or held_back))
    compile_only(model, compiled)
    history = _history(layers, options)
    report = Report(list(layers), skipped, fused, unfused, options.recipe, not native, history)
    if not (layers or held_back):
        why = f"\n{report}" if skipped else " The model has no nn.Linear or Conv1D layer."
        warnings.warn(f"No layer was converted to fp8.{why}", stacklevel=3)
    return report


def _check_one_device(layers: Iterable[nn.Module]) -> None:
    places = {str(param.device) for layer in layers for param in layer.parameters()}
    if len(places) > 1:
        raise ValueError(
            f"Delayed scaling keeps its history on one device, but the layers are on "
            f"{', '.join(sorted(places))}. Convert each device's part by itself."
        )


def _history(layers: dict[str, Fp8Layer], options: Options) -> AmaxHistory | None:
    """The layers' history. It is the one they have, if the conversion is the same as before."""
    if not (layers and options.recipe.history_length):
        for layer in layers.values():
            layer.fp8_history = None
        return None
    old, *others = {layer.fp8_history for layer in layers.values()}
    wanted = list(layers), options.recipe, options.emulate
    if old is not None and not others and (old.names, old.recipe, old.emulate) == wanted:
        return old
    return AmaxHistory(layers, options.recipe, options.emulate)
