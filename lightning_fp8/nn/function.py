"""The one autograd function behind a linear layer, for every recipe."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_fp8.nn import products
from lightning_fp8.nn.products import Fp8Weight, Operands, Plan, Probe, Slots


def fp8_linear(x: Tensor, layer: Operands, plan: Plan) -> Tensor:
    """`F.linear` with fp8 products. The output has the dtype that `F.linear` would give it."""
    weight, bias, slots, ready, probe = layer
    products.check_features(x, weight)
    if x.numel() == 0:
        return F.linear(x, weight, bias)
    dtype = products.output_dtype(x, weight)
    flat = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        out = Fp8LinearFunction.apply(flat, weight, bias, plan, dtype, ready, probe, *slots)
    else:
        out = _forward(flat, layer, plan, dtype, False, False, False)[0]
    return products.unflatten(out, x)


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
        probe: Probe | None,
        input_slot: Tensor | None,
        weight_slot: Tensor | None,
        grad_slot: Tensor | None,
    ) -> Tensor:
        layer = Operands(weight, bias, Slots(input_slot, weight_slot, grad_slot), ready, probe)
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        out, *saved = _forward(x, layer, plan, dtype, True, needs_x, needs_weight)
        ctx.save_for_backward(*saved, weight if needs_x and ready is None else None)
        ctx.ready = ready  # its storage is freed after forward, and filled again for backward
        # Not a saved tensor: hooks may copy those, and backward has to write to this very one.
        ctx.grad_slot = grad_slot
        ctx.plan, ctx.probe = plan, probe
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        products.refuse_second_derivative()
        x_t, x_scale_t, weight_maxima, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x_dtype, weight_dtype, bias_dtype = ctx.dtypes
        plan, slot, probe = ctx.plan, ctx.grad_slot, ctx.probe
        fp8_x = needs_x and plan.high_precision != "grad_input"
        fp8_weight = needs_weight and plan.high_precision != "grad_weight"
        layouts = products.quantize(grad, "grad", plan, slot, probe, True, fp8_x, fp8_weight)[1:]

        grad_x = grad_weight = grad_bias = None
        if fp8_x:
            source, rows = weight if ctx.ready is None else ctx.ready, grad.shape[0]
            grad_x = products.input_gradient(
                layouts[:2], source, weight_maxima, rows, x_dtype, plan
            )
        elif needs_x:
            grad_x = (grad @ weight.to(grad.dtype)).to(x_dtype)
        if fp8_weight:
            grad_weight = products.weight_gradient(
                layouts[2:], (x_t, x_scale_t), weight_dtype, plan
            )
        elif needs_weight:
            grad_weight = (grad.T @ x_t.T).to(weight_dtype)
        if needs_bias:
            grad_bias = grad.sum(0, dtype=torch.float32).to(bias_dtype)
        return grad_x, grad_weight, grad_bias, None, None, None, None, None, None, None


def _forward(
    x: Tensor,
    layer: Operands,
    plan: Plan,
    dtype: torch.dtype,
    record: bool,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The output, then what backward needs: the transposed input, its scale, the weight's amax."""
    weight, bias, slots, _, probe = layer
    fp8_output = plan.high_precision != "output"
    keep_fp8 = needs_weight and plan.high_precision != "grad_weight"
    _, a, a_scale, x_t, x_scale_t = products.quantize(
        x, "input", plan, slots.input, probe, record, fp8_output, keep_fp8
    )
    if needs_weight and not keep_fp8:
        x_t = x.to(dtype).T
    if fp8_output:
        weight_maxima, b, b_scale = products.cast_weight(layer, plan, record)
        out = products.output_product((a, a_scale), (b, b_scale), bias, x.shape[0], dtype, plan)
    else:
        weight_maxima = products.maxima_of(weight, plan.weight, plan) if needs_x else None
        out = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return out, x_t, x_scale_t, weight_maxima if needs_x else None
