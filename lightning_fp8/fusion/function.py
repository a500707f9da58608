"""The autograd function of fused modules: a norm, layers that share it, an activation, a layer.

Only the shared layers must be there. Backward computes the norm's and the activation's results
again as it casts them, so neither is ever stored or saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fp8.kernels import fused_ops
from lightning_fp8.kernels.layout import Source, Wanted
from lightning_fp8.nn import products, replay_end
from lightning_fp8.nn.products import Fp8, Operands, Plan
from lightning_fp8.nn.recipe import Operand


class Norm(NamedTuple):
    width: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool


class _Settings(NamedTuple):
    plan: Plan
    dtype: torch.dtype
    eps: float | None  # None without a norm
    centred: bool
    activation: str | None
    carries: bool
    # Each layer's `slots`, `ready` and `probe`.
    extras: tuple[tuple[Any, Any, Any], ...]


def run_fused(
    x: Tensor,
    layers: list[Operands],
    plan: Plan,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    addend: Tensor | None = None,
    carries: bool = False,
) -> list[Tensor]:
    """Each layer's output for `norm(x + addend)`, or with `activation` the last layer's alone.

    That layer then takes `activation(first) * second`, or without a second `activation(first)`.
    With `carries`, `x + addend` comes last: a residual made from it adds its gradient for free.
    """
    _check_sizes(x, addend, norm, layers, activation is not None)
    dtype = products.output_dtype(x, layers[0].weight)
    weight, bias, eps, centred = (None, None, None, False) if norm is None else norm[1:]
    weight, bias = (None if each is None else each.contiguous() for each in (weight, bias))
    extras = tuple((layer.slots, layer.ready, layer.probe) for layer in layers)
    settings = _Settings(plan, dtype, eps, centred, activation, carries, extras)
    tensors = [_flat(x), None if addend is None else _flat(addend), weight, bias]
    for layer in layers:
        tensors += layer.weight, layer.bias
    if torch.is_grad_enabled():
        outputs = _Fused.apply(settings, *tensors)
    else:
        outputs = _forward(settings, tensors, [False] * len(tensors), record=False)[0]
    return [products.unflatten(output, x) for output in outputs]


def _check_sizes(
    x: Tensor, addend: Tensor | None, norm: Norm | None, layers: list[Operands], has_last: bool
) -> None:
    """The kernels would read out of bounds."""
    for layer in layers[:-1] if has_last else layers:
        products.check_features(x, layer.weight)
        if has_last and layer.weight.shape[0] != layers[-1].weight.shape[1]:
            raise RuntimeError(
                f"This MLP's last layer takes {layers[-1].weight.shape[1]} features, but a layer "
                f"before it gives {layer.weight.shape[0]}."
            )
    if norm is not None and norm.width != x.shape[-1]:
        raise RuntimeError(f"This norm takes {norm.width} features, and not {x.shape[-1]}.")
    if addend is not None and addend.shape != x.shape:
        raise RuntimeError(
            f"A residual of shape {x.shape} meets one of {addend.shape}. Pass fuse=False."
        )
    for tensor in (
        addend,
        None if norm is None else norm.weight,
        *(layer.weight for layer in layers),
    ):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"The input is on {x.device}, but a weight is on {tensor.device}.")


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _wanted(operand: Operand, plain: bool, transposed: bool) -> Wanted:
    return Wanted(operand.dtype, operand.scaling, plain, transposed)


class _Needs(NamedTuple):
    """What backward has to find."""

    input: bool  # the gradient of the shared layers' input
    weights: list[bool]
    biases: list[bool]
    shared: int  # how many layers share the input

    @classmethod
    def of(cls, settings: _Settings, flags: Any) -> "_Needs":
        shared = len(settings.extras) - (settings.activation is not None)
        return cls(any(flags[:4]), list(flags[4::2]), list(flags[5::2]), shared)

    def shared_weights(self) -> bool:
        return any(self.weights[: self.shared])


def _forward(
    settings: _Settings, tensors: Any, flags: Any, record: bool
) -> tuple[tuple[Tensor, ...], list[Tensor | None]]:
    """The outputs, and the tensors to save."""
    (x, addend, weight, bias), plan = tensors[:4], settings.plan
    layers = [
        Operands(tensors[4 + 2 * index], tensors[5 + 2 * index], *extra)
        for index, extra in enumerate(settings.extras)
    ]
    needs, weight_state = _Needs.of(settings, flags), []
    shared = layers[: needs.shared]

    def cast(source: Source, maxima: Any, users: Any, transposed: bool) -> tuple[Any, ...]:
        layer = users[0]
        measured, *layouts = fused_ops.cast_source(
            *source, *_wanted(plan.input, True, transposed), maxima, layer.slots.input, record,
            plan.power_of_two, None, plan.emulate,
        )  # fmt: skip
        if layer.probe is not None:
            layer.probe.see("input", layouts, source, [other.probe for other in users[1:]])
        return maxima if measured is None else measured, *layouts

    def product(fp8: Fp8, layer: Operands, saved: list[Any]) -> Tensor:
        maxima, *fp8_weight = products.cast_weight(layer, plan, record)
        weight_state.extend([maxima, layer.weight if layer.ready is None else None])
        if (
            len(weight_state) == 2 * len(layers)
            and any(flags)
            and replay_end.ends_with(saved + weight_state)
        ):
            return x.new_empty(0)
        rows = x.shape[0]
        return products.output_product(fp8, fp8_weight, layer.bias, rows, settings.dtype, plan)

    if settings.eps is None:
        _, *layouts = cast(Source(x), None, shared, needs.shared_weights())
        saved = [None, None, None, None, None, None, *layouts[2:]]
    else:
        with_amax = plan.input.scaling == "tensor" and layers[0].slots.input is None
        total, mean, rstd, maxima = fused_ops.norm_statistics(
            x, addend, weight, bias, settings.eps, settings.centred, with_amax, plan.emulate
        )
        x = x if total is None else total
        maxima, *layouts = cast(Source(x, None, mean, rstd, weight, bias), maxima, shared, False)
        saved = [x, mean, rstd, weight, bias, maxima, None, None]
    outputs = [product(layouts[:2], layer, saved) for layer in shared]

    activation_state: list[Any] = [None] * 3
    if settings.activation is not None:
        gate, up = outputs[0], outputs[1] if needs.shared > 1 else None
        source = Source(gate, up, activation=settings.activation)
        maxima, *layouts = cast(source, None, layers[-1:], False)
        activation_state = [gate, up, maxima]
        outputs = [product(layouts[:2], layers[-1], saved + activation_state)]
    if settings.carries:
        outputs.append(x)
    return tuple(outputs), saved + activation_state + weight_state


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = _forward(settings, tensors, ctx.needs_input_grad[1:], record=True)
        ctx.save_for_backward(*saved)
        ctx.settings = settings
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        products.refuse_second_derivative()
        return None, *_Backward(ctx).run(grads)


class _Backward:
    def __init__(self, ctx: Any) -> None:
        self.settings, self.dtypes, self.saved = ctx.settings, ctx.dtypes, ctx.saved_tensors
        self.plan, self.flags = self.settings.plan, ctx.needs_input_grad[1:]
        self.needs = _Needs.of(self.settings, self.flags)
        self.found: list[Any] = [None] * len(self.dtypes)

    def run(self, grads: tuple[Tensor, ...]) -> list[Any]:
        needs, plan, self.rows = self.needs, self.plan, grads[0].shape[0]
        x, mean, rstd, weight, bias, maxima, *x_t = self.saved[:8]
        source = Source(x, None, mean, rstd, weight, bias)
        if self.settings.activation is None:
            casts = [self._cast_gradient(i, grads[i], needs.input) for i in range(needs.shared)]
        else:
            casts = self._through_activation(grads[0])
        if rstd is not None and needs.shared_weights():
            x_t = fused_ops.cast_source(
                *source, *_wanted(plan.input, False, True), maxima, None, False, plan.power_of_two,
                grads[0], plan.emulate,
            )[3:]  # fmt: skip
        parts = []
        for index in range(needs.shared):
            layouts = casts.pop(0)  # which frees each once it is used
            self._weight_gradient(index, layouts, x_t)
            if needs.input:
                parts.append(self._input_gradient(index, layouts))
        if needs.input and rstd is None:
            self.found[0] = sum(parts[1:], parts[0])
        elif needs.input:
            self._through_norm(
                source, parts, grads[-1].contiguous() if self.settings.carries else None
            )
        return [
            found.to(dtype) if is_needed else None
            for found, dtype, is_needed in zip(self.found, self.dtypes, self.flags, strict=True)
        ]

    def _cast_gradient(self, index: int, grad: Tensor, plain: bool) -> tuple[Any, ...]:
        if self.needs.biases[index]:
            self.found[5 + 2 * index] = grad.sum(0, dtype=torch.float32)
        (slots, _, probe), layouts = self.settings.extras[index], (plain, self.needs.weights[index])
        return products.quantize(grad, "grad", self.plan, slots.grad, probe, True, *layouts)[1:]

    def _weight_gradient(self, index: int, layouts: tuple[Any, ...], x_t: Fp8) -> None:
        if self.needs.weights[index]:
            place = 4 + 2 * index
            self.found[place] = products.weight_gradient(
                layouts[2:4], x_t, self.dtypes[place], self.plan
            )

    def _input_gradient(self, index: int, layouts: tuple[Any, ...]) -> Tensor:
        maxima, weight = self.saved[11 + 2 * index : 13 + 2 * index]
        weight = self.settings.extras[index][1] if weight is None else weight
        return products.input_gradient(
            layouts[:2], weight, maxima, self.rows, self.settings.dtype, self.plan
        )

    def _through_activation(self, grad: Tensor) -> list[tuple[Any, ...]]:
        needs, plan, last = self.needs, self.plan, self.needs.shared
        gate, up, maxima = self.saved[8:11]
        layouts = self._cast_gradient(last, grad, True)
        slots = [
            self.settings.extras[index][0].grad if index < last else None for index in range(2)
        ]
        source = Source(gate, up, activation=self.settings.activation)
        grad = self._input_gradient(last, layouts)
        outputs = fused_ops.cast_activation_gradients(
            *source, grad, *slots,
            *_wanted(plan.grad, needs.input, needs.shared_weights()), any(needs.biases[:last]),
            *_wanted(plan.input, False, needs.weights[last]), maxima, plan.power_of_two,
            plan.emulate,
        )  # fmt: skip
        casts = [outputs[5 * index : 5 * index + 4] for index in range(last)]
        for index in range(last):
            self.found[5 + 2 * index] = outputs[4 + 5 * index]
            if (probe := self.settings.extras[index][2]) is not None:
                probe.see_gradient_inside(casts[index], source, grad, index == 1)
        del grad  # before the weight's gradient takes its own room
        self._weight_gradient(last, layouts, outputs[10:])
        return casts

    def _through_norm(self, source: Source, parts: list[Tensor], carried: Tensor | None) -> None:
        # The sum has the wider dtype of its two terms, and the kernel also writes the narrower.
        narrower = [d for d in self.dtypes[:2] if d is not None and d != source.x.dtype]
        grad, copy, self.found[2], self.found[3] = fused_ops.norm_backward(
            *source, parts, carried, narrower[0] if narrower else None, any(self.flags[2:4]),
            self.plan.emulate,
        )  # fmt: skip
        for place in range(2):
            self.found[place] = (
                grad if self.dtypes[place] == grad.dtype else copy if copy is not None else grad
            )
