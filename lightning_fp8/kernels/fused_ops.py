"""The front door of the kernels that only fused modules use."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_fp8.kernels import fused_twins, twins
from lightning_fp8.kernels.layout import (
    BLOCK_SCALINGS,
    Source,
    Wanted,
    empty_amax,
    empty_layouts,
    empty_norm,
    empty_rotated,
)
from lightning_fp8.kernels.routing import operator, route

_SOURCE = "Tensor x, Tensor? up, Tensor? mean, Tensor? rstd, Tensor? weight, Tensor? bias, str? act"
_WANTED = "ScalarType {0}dtype, str {0}scaling, bool {0}plain, bool {0}transposed"


def _route(tensor: Tensor, emulate: bool) -> ModuleType:
    return fused_twins if (found := route(tensor, emulate)) is twins else found


def _optional_tensors(count: int) -> str:
    return f"({', '.join(['Tensor?'] * count)})"


def _sums(x: Tensor, wanted: bool) -> Tensor | None:
    return x.new_empty(x.shape[1], dtype=torch.float32) if wanted else None


def _fake_cast_source(x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    wanted, (maxima, slot) = Wanted(*rest[6:10]), rest[10:12]
    measured = None
    if slot is not None:
        measured = x.new_empty(2, dtype=torch.float32)
    elif maxima is None and wanted.scaling not in BLOCK_SCALINGS:
        measured = empty_amax(x, wanted.scaling)
    return measured, *empty_layouts(x, *wanted)


@operator(
    f"({_SOURCE}, {_WANTED.format('')}, Tensor? maxima, Tensor? slot, bool record, "
    f"bool power_of_two, Tensor? after, bool emulate) -> {_optional_tensors(5)}",
    _fake_cast_source,
)
def cast_source(*arguments: Any) -> tuple[Any, ...]:
    """Casts a `Source` as `Wanted`, with the given maxima, a slot's, or else its own.

    It returns any maxima that it measured, and then the layouts. The rest is as in `ops.cast`.
    """
    source, wanted = Source(*arguments[:7]), Wanted(*arguments[7:11])
    maxima, slot, record, power_of_two, _, emulate = arguments[11:]
    return route(source.x, emulate).cast(source, maxima, slot, record, wanted, power_of_two)


@operator(
    "(Tensor x, Tensor? addend, Tensor? weight, Tensor? bias, float eps, bool centred, "
    f"bool with_amax, bool emulate) -> {_optional_tensors(4)}",
    lambda x, addend, *rest: empty_norm(x, addend, *rest[3:5]),
)
def norm_statistics(x: Tensor, *arguments: Any) -> tuple[Any, ...]:
    """`x + addend`, the mean and rstd of each of its rows, and the maxima of its norm."""
    *options, emulate = arguments
    return _route(x, emulate).norm_statistics(x, *options)


def _fake_norm_backward(x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    copy_dtype, with_parameters = rest[8:10]
    sums = (_sums(x, with_parameters and param is not None) for param in rest[3:5])
    return torch.empty_like(x), copy_dtype and torch.empty_like(x, dtype=copy_dtype), *sums


@operator(
    f"({_SOURCE}, Tensor[] grads, Tensor? carried, ScalarType? copy_dtype, bool with_parameters, "
    f"bool emulate) -> {_optional_tensors(4)}",
    _fake_norm_backward,
)
def norm_backward(*arguments: Any) -> tuple[Any, ...]:
    """The gradient of `x` plus `carried`, a copy of that, and those of the weight and the bias.

    `grads` are up to three gradients of the norm's result, which it adds up.
    """
    source, (*options, emulate) = Source(*arguments[:7]), arguments[7:]
    return _route(source.x, emulate).norm_backward(source, *options)


def _fake_activation_gradients(x: Tensor, up: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    def outputs() -> tuple[Tensor | None, ...]:
        return *empty_layouts(x, *rest[8:12]), _sums(x, rest[12])

    return (
        *outputs(),
        *((None,) * 5 if up is None else outputs()),
        *empty_layouts(x, *rest[13:17])[2:],
    )


@operator(
    f"({_SOURCE}, Tensor grad, Tensor? slot, Tensor? up_slot, {_WANTED.format('')}, "
    f"bool with_sums, {_WANTED.format('result_')}, Tensor? result_maxima, bool power_of_two, "
    f"bool emulate) -> {_optional_tensors(12)}",
    _fake_activation_gradients,
)
def cast_activation_gradients(*arguments: Any) -> tuple[Any, ...]:
    """The layouts and column sums of the gradient of `x`, then those of the gradient of `up`.

    Last comes the transposed layout of the source itself, cast again with `result_maxima`.
    """
    source, grad, slots = Source(*arguments[:7]), arguments[7], arguments[8:10]
    wanted, with_sums, result = Wanted(*arguments[10:14]), arguments[14], Wanted(*arguments[15:19])
    result_maxima, power_of_two, emulate = arguments[19:]
    return _route(grad, emulate).cast_activation_gradients(
        source, grad, slots, wanted, with_sums, result, result_maxima, power_of_two
    )


@operator(
    "(Tensor x, Tensor cos, Tensor sin, bool backward, bool emulate) -> Tensor",
    lambda x, *_: empty_rotated(x),
)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool, emulate: bool, /) -> Tensor:
    """Turns the two halves of each head of [batch, heads, tokens, width] by its token's angles."""
    return _route(x, emulate).rotate(x, cos, sin, backward)
