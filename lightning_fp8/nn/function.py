"""The one autograd function behind every recipe."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_fp8.kernels import ops
from lightning_fp8.kernels.layout import BLOCK_SCALINGS
from lightning_fp8.nn.recipe import Operand, Recipe

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Plan,
    slots: Slots,
    ready: Fp8Weight | None = None,
) -> Tensor:
    """`F.linear` with fp8 products. The output has the dtype that `F.linear` would give it.

    With `ready`, the values of `weight` are not read, but it still gets the gradient.
    """
    out_features, in_features = weight.shape
    if x.shape[-1] != in_features:
        raise RuntimeError(
            f"This layer takes {in_features} features, but its input has shape {tuple(x.shape)}."
        )
    if x.numel() == 0:
        return F.linear(x, weight, bias)
    dtype = _output_dtype(x, weight)
    flat = x.reshape(-1, in_features)
    if torch.is_grad_enabled():
        out = Fp8LinearFunction.apply(flat, weight, bias, plan, dtype, ready, *slots)
    else:
        out = _forward(flat, weight, bias, plan, dtype, ready, slots, False, False, False)[0]
    # As in torch's own matmul. Changing a real view in place would drop FSDP2's backward hook.
    return torch.ops.aten._unsafe_view.default(out, (*x.shape[:-1], out_features))


def _output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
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


class Fp8LinearFunction(torch.autograd.Function):
    """Keeps the input in fp8 for backward, and casts the weight again there.

    A saved fp8 weight would be an unsharded copy of the model on every rank.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: Plan,
        dtype: torch.dtype,
        ready: Fp8Weight | None,
        input_slot: Tensor | None,
        weight_slot: Tensor | None,
        grad_slot: Tensor | None,
    ) -> Tensor:
        slots = Slots(input_slot, weight_slot, grad_slot)
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        out, *saved = _forward(
            x, weight, bias, plan, dtype, ready, slots, True, needs_x, needs_weight
        )
        ctx.save_for_backward(*saved, weight if needs_x and ready is None else None)
        ctx.ready = ready  # its storage is freed after forward, and filled again for backward
        # Not a saved tensor: hooks may copy those, and backward has to write to this very one.
        ctx.grad_slot = grad_slot
        ctx.plan = plan
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fp8 layers have no second derivative, so create_graph=True cannot pass through "
                "them. Leave these layers out with skip=."
            )
        x_t, x_scale_t, weight_maxima, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        plan, slot = ctx.plan, ctx.grad_slot
        fp8_x = needs_x and plan.high_precision != "grad_input"
        fp8_weight = needs_weight and plan.high_precision != "grad_weight"
        _, g, g_scale, g_t, g_scale_t = _quantize(
            grad, plan.grad, plan, slot, True, fp8_x, fp8_weight
        )

        grad_x = grad_weight = grad_bias = None
        if fp8_x:
            _check_present(weight if ctx.ready is None else ctx.ready.data)
            # Without `after=grad` the compiler moves this work into forward and saves its result.
            if ctx.ready is not None:
                w_t, w_scale_t = ctx.ready.layout(True, grad, plan.emulate)
            else:
                _, _, w_t, w_scale_t = ops.cast(
                    weight, weight_maxima, plan.weight.dtype, plan.weight.scaling,
                    plan.power_of_two, False, True, grad, plan.emulate,
                )  # fmt: skip
            assert w_t is not None
            assert w_scale_t is not None
            grad_x = ops.matmul(
                g, g_scale, plan.grad.scaling, w_t, w_scale_t, plan.weight.scaling,
                None, grad.shape[0], x_dtype, False, plan.emulate,
            )  # fmt: skip
        elif needs_x:
            grad_x = (grad @ weight.to(grad.dtype)).to(x_dtype)
        if fp8_weight:
            grad_weight = ops.matmul(
                g_t, g_scale_t, plan.grad.scaling, x_t, x_scale_t, plan.input.scaling,
                None, grad.shape[1], weight_dtype, False, plan.emulate,
            )  # fmt: skip
        elif needs_weight:
            grad_weight = (grad.T @ x_t.T).to(weight_dtype)
        if needs_bias:
            grad_bias = grad.sum(0, dtype=torch.float32).to(bias_dtype)
        return grad_x, grad_weight, grad_bias, None, None, None, None, None, None


def _check_present(weight: Tensor) -> None:
    """A kernel would read from a null pointer."""
    if not torch.compiler.is_compiling() and not weight.untyped_storage().nbytes():
        raise RuntimeError("An fp8 layer's weight has a storage of size 0: sharding has freed it.")


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Plan,
    dtype: torch.dtype,
    ready: Fp8Weight | None,
    slots: Slots,
    record: bool,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The output, then what backward needs: the transposed input, its scale, the weight's amax."""
    fp8_output = plan.high_precision != "output"
    keep_fp8 = needs_weight and plan.high_precision != "grad_weight"
    _, a, a_scale, x_t, x_scale_t = _quantize(
        x, plan.input, plan, slots.input, record, fp8_output, keep_fp8
    )
    if needs_weight and not keep_fp8:
        x_t = x.to(dtype).T
    bias = None if bias is None else bias.to(dtype).contiguous()
    if fp8_output:
        if ready is not None:
            weight_maxima, (b, b_scale) = None, ready.layout(False, None, plan.emulate)
        else:
            weight_maxima, b, b_scale, _, _ = _quantize(
                weight, plan.weight, plan, slots.weight, record, True, False
            )
        out = ops.matmul(
            a, a_scale, plan.input.scaling, b, b_scale, plan.weight.scaling,
            bias, x.shape[0], dtype, plan.fast_accumulation, plan.emulate,
        )  # fmt: skip
    else:
        weight_maxima = _maxima(weight, plan.weight, plan) if needs_x else None
        out = F.linear(x.to(dtype), weight.to(dtype), bias)
    return out, x_t, x_scale_t, weight_maxima if needs_x else None


def _maxima(x: Tensor, operand: Operand, plan: Plan) -> Tensor | None:
    if operand.scaling in BLOCK_SCALINGS:
        return None  # the cast finds these by itself
    return ops.amax(x, operand.scaling, plan.emulate)


def _quantize(
    x: Tensor,
    operand: Operand,
    plan: Plan,
    slot: Tensor | None,
    record: bool,
    plain: bool,
    transposed: bool,
) -> tuple[Any, ...]:
    """The maxima of `x`, then its layouts."""
    if not (plain or transposed):
        return None, None, None, None, None
    options = plan.power_of_two, plain, transposed
    if slot is not None:
        return ops.cast_delayed(x, slot, record, operand.dtype, *options, plan.emulate)
    maxima = _maxima(x, operand, plan)
    return maxima, *ops.cast(
        x, maxima, operand.dtype, operand.scaling, *options, None, plan.emulate
    )
