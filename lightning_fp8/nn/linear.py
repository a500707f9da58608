"""The converted layer: the user's own module, given a class whose `forward` runs in fp8."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_fp8.nn.function import fp8_linear
from lightning_fp8.nn.history import STATE_VERSION, AmaxHistory, check_version
from lightning_fp8.nn.products import NO_SLOTS, Fp8Weight, Operands, Plan, Probe, Slots
from lightning_fp8.nn.recipe import Recipe


def stock_class(module: nn.Module) -> type[nn.Module] | None:
    """`nn.Linear` or Hugging Face's `Conv1D`, whichever `module` is an instance of."""
    # Looked up and not imported: a model with a Conv1D has loaded it already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((cls for cls in (nn.Linear, conv1d) if isinstance(module, cls)), None)


class Projected:
    """Stands for an input that several layers share, once they have run on it together."""

    def __init__(self, x: Tensor, layers: list[Any], outputs: list[Tensor]) -> None:
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        self._layers, self._outputs = layers, outputs

    def output_of(self, layer: nn.Module) -> Tensor:
        for known, output in zip(self._layers, self._outputs, strict=True):
            if known is layer:
                return output
        raise RuntimeError(
            "This module uses its input in a way that cannot be fused. Pass fuse=False."
        )


class Fp8Layer(nn.Module):
    """Mixed into the class of a converted layer. It adds no parameter, buffer or hook."""

    weight: Tensor
    bias: Tensor | None
    fp8_recipe: Recipe
    fp8_plan: Plan
    fp8_history: AmaxHistory | None
    fp8_index: int
    fp8_slots: Slots
    # Set by sharding, to give the weight's stand-in for autograd and its gathered fp8 values.
    fp8_gathered: Callable[[], tuple[Tensor, Fp8Weight | None]] | None = None
    fp8_probe: Probe | None = None
    _original_class: type[nn.Module]
    stores_transposed: bool

    def forward(self, input: Tensor | Projected) -> Tensor:
        if isinstance(input, Projected):
            return input.output_of(self)
        return fp8_linear(input, self.fp8_operands(), self.fp8_plan)

    def fp8_operands(self) -> Operands:
        weight, ready = (self.weight, None) if self.fp8_gathered is None else self.fp8_gathered()
        if ready is None and isinstance(weight, DTensor):
            raise RuntimeError(
                "An fp8 layer was called while its weight is sharded. Call the block around it, or "
                "do this inside `with trainer.strategy.gathered():` on every rank."
            )
        if self.stores_transposed:
            weight = weight.T
        slots = NO_SLOTS
        if self.fp8_history is not None and self.training:
            if not torch.compiler.is_compiling():
                self.fp8_history.move_to(weight.device)
            slots = self.fp8_slots
        # Never read by the compiler, so that a monitor costs it no graph.
        probe = None if torch.compiler.is_compiling() else self.fp8_probe
        return Operands(weight, self.bias, slots, ready, probe)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), f"fp8={self.fp8_recipe}"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.fp8_history is not None:
            self.fp8_history.move_to(self.weight.device)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self._original_class,), self.__getstate__()

    # A pickled model is a checkpoint too, so it holds nothing that can be derived.
    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "fp8_version": STATE_VERSION}
        state["fp8_emulate"] = state.pop("fp8_plan").emulate
        for name in ("fp8_slots", "fp8_gathered", "fp8_probe"):
            state.pop(name, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.pop("fp8_version"))
        state["fp8_plan"] = Plan.of(state["fp8_recipe"], state.pop("fp8_emulate"))
        super().__setstate__(state)
        if self.fp8_history is not None:
            self.fp8_history.attach(self, self.fp8_index)


@functools.cache
def _fp8_class(original: type[nn.Module]) -> type[Fp8Layer]:
    members = {
        "_original_class": original,
        "stores_transposed": not issubclass(original, nn.Linear),
        "__module__": __name__,
    }
    return type(f"Fp8{original.__name__}", (Fp8Layer, original), members)


def _new_layer(original: type) -> Fp8Layer:
    return object.__new__(_fp8_class(original))


def enable_fp8(module: nn.Module, recipe: Recipe, emulate: bool) -> Fp8Layer:
    """Makes `module` run in fp8, or changes its recipe if it already does."""
    if not isinstance(module, Fp8Layer):
        original: type = type(module)
        module.__class__ = _fp8_class(original)
        assert isinstance(module, Fp8Layer)
        module.fp8_history = None
    vars(module).pop("fp8_gathered", None)  # it was cast for the earlier recipe
    module.fp8_recipe, module.fp8_plan = recipe, Plan.of(recipe, emulate)
    return module


def disable_fp8(module: Fp8Layer) -> None:
    for name in [name for name in vars(module) if name.startswith("fp8_")]:
        delattr(module, name)
    module.__class__ = module._original_class  # type: ignore[assignment]
