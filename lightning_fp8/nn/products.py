"""The three products of an fp8 linear layer, and the casts that feed them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import BLOCK_SCALINGS, Source
from lightning_fp8.nn.recipe import Operand, Recipe

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Fp8 = Any  # a layout's data and scale


class Slots(NamedTuple):
    """Where each operand's remembered amax lives, under delayed scaling."""

    input: Tensor | None = None
    weight: Tensor | None = None
    grad: Tensor | None = None


NO_SLOTS = Slots()


class Fp8Weight(NamedTuple):
    """A weight that arrives in fp8, with the scales of its two layouts."""

    data: Tensor
    scale: Tensor
    scale_t: Tensor
    is_transposed: bool  # whether `data` is [in, out]

    def layout(self, transposed: bool, after: Tensor | None, emulate: bool) -> tuple[Tensor, ...]:
        if transposed == self.is_transposed:
            return self.data, self.scale
        return ops.transpose(self.data, after, emulate), self.scale_t


class Plan(NamedTuple):
    """A recipe unpacked once, so that each call has little Python to run."""

    input: Operand
    weight: Operand
    grad: Operand
    high_precision: str | None
    power_of_two: bool
    fast_accumulation: bool
    emulate: bool

    @classmethod
    def of(cls, recipe: Recipe, emulate: bool) -> "Plan":
        return cls(
            recipe.operand("input"),
            recipe.operand("weight"),
            recipe.operand("grad"),
            recipe.high_precision,
            recipe.power_of_two,
            # Block scales are applied between blocks, which accumulates in fp32 anyway.
            recipe.fast_accumulation and recipe.input_scaling not in BLOCK_SCALINGS,
            emulate,
        )


class Probe(Protocol):
    """Is shown each cast of one layer, while a monitor watches it."""

    def see(self, operand: str, layouts: Any, source: Source, sharers: Sequence[Any] = ()) -> None:
        """`sharers` are the probes of other layers that use this cast."""

    def see_gathered_weight(self, weight: Fp8Weight) -> None: ...

    def see_gradient_inside(self, layouts: Any, source: Source, grad: Tensor, is_up: bool) -> None:
        """That of the `x` or the `up` of an activation whose result has the gradient `grad`."""


class Operands(NamedTuple):
    """What one layer brings to a call. With `ready`, `weight` is not read but gets the gradient."""

    weight: Tensor
    bias: Tensor | None
    slots: Slots
    ready: Fp8Weight | None
    probe: Probe | None = None


def output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    if x.dtype not in FLOAT_DTYPES or weight.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"An fp8 layer takes float32, bfloat16 or float16, but got a {x.dtype} input and a "
            f"{weight.dtype} weight. Cast them, or leave the layer out with skip=."
        )
    if x.device != weight.device:
        raise RuntimeError(f"The input is on {x.device}, but the weight is on {weight.device}.")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise RuntimeError(
            f"The input is {x.dtype}, but the weight is {weight.dtype}. Cast one, or use autocast."
        )
    return x.dtype


def unflatten(out: Tensor, like: Tensor) -> Tensor:
    # As in torch's own matmul. Changing a real view in place would drop FSDP2's backward hook.
    return torch.ops.aten._unsafe_view.default(out, (*like.shape[:-1], out.shape[1]))


def check_features(x: Tensor, weight: Tensor) -> None:
    if x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"This layer takes {weight.shape[1]} features, but its input has shape "
            f"{tuple(x.shape)}."
        )


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fp8 layers have no second derivative, so create_graph=True cannot pass through "
            "them. Leave these layers out with skip=."
        )


def cast_weight(layer: Operands, plan: Plan, record: bool) -> tuple[Any, ...]:
    """The maxima that backward needs to cast it again, then its data and scale."""
    if layer.ready is not None:
        if layer.probe is not None:
            layer.probe.see_gathered_weight(layer.ready)
        return None, *layer.ready.layout(False, None, plan.emulate)
    slot = layer.slots.weight
    return quantize(layer.weight, "weight", plan, slot, layer.probe, record, True, False)[:3]


def output_product(
    x: Fp8, weight: Fp8, bias: Tensor | None, rows: int, dtype: torch.dtype, plan: Plan
) -> Tensor:
    return ops.matmul(
        x[0], x[1], plan.input.scaling, weight[0], weight[1], plan.weight.scaling,
        None if bias is None else bias.to(dtype).contiguous(), rows, dtype, plan.fast_accumulation,
        plan.emulate,
    )  # fmt: skip


def input_gradient(
    grad: Fp8,
    weight: Tensor | Fp8Weight,
    maxima: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    plan: Plan,
) -> Tensor:
    values = weight.data if isinstance(weight, Fp8Weight) else weight
    # A kernel would read from a null pointer.
    if not torch.compiler.is_compiling() and not values.untyped_storage().nbytes():
        raise RuntimeError("An fp8 layer's weight has a storage of size 0: sharding has freed it.")
    # Unless it comes after `grad`, the compiler moves this cast into forward and saves its result.
    if isinstance(weight, Fp8Weight):
        weight_t: Fp8 = weight.layout(True, grad[0], plan.emulate)
    else:
        weight_t = ops.cast(
            weight, maxima, plan.weight.dtype, plan.weight.scaling, plan.power_of_two, False, True,
            grad[0], plan.emulate,
        )[2:]  # fmt: skip
    return ops.matmul(
        grad[0], grad[1], plan.grad.scaling, weight_t[0], weight_t[1], plan.weight.scaling, None,
        rows, dtype, False, plan.emulate,
    )  # fmt: skip


def weight_gradient(grad_t: Fp8, x_t: Fp8, dtype: torch.dtype, plan: Plan) -> Tensor:
    return ops.matmul(
        grad_t[0], grad_t[1], plan.grad.scaling, x_t[0], x_t[1], plan.input.scaling, None,
        grad_t[0].shape[0], dtype, False, plan.emulate,
    )  # fmt: skip


def maxima_of(x: Tensor, operand: Operand, plan: Plan) -> Tensor | None:
    if operand.scaling in BLOCK_SCALINGS:
        return None  # the cast finds these by itself
    return ops.amax(x, operand.scaling, plan.emulate)


def quantize(
    x: Tensor,
    name: str,
    plan: Plan,
    slot: Tensor | None,
    probe: Probe | None,
    record: bool,
    plain: bool,
    transposed: bool,
) -> tuple[Any, ...]:
    """The maxima of `x`, which is the operand `name`, and then its layouts."""
    if not (plain or transposed):
        return None, None, None, None, None
    operand, options = getattr(plan, name), (plan.power_of_two, plain, transposed)
    cast: tuple[Any, ...]
    if slot is not None:
        cast = ops.cast_delayed(x, slot, record, operand.dtype, *options, plan.emulate)
    else:
        maxima, form = maxima_of(x, operand, plan), (operand.dtype, operand.scaling)
        cast = maxima, *ops.cast(x, maxima, *form, *options, None, plan.emulate)
    if probe is not None:
        probe.see(name, cast[1:], Source(x))
    return cast
