"""Plain PyTorch twins of the kernels that only fused modules use."""

import torch
from torch import Tensor

from lightning_fp8.kernels import twins
from lightning_fp8.kernels.layout import Source, Wanted, empty_norm, empty_rotated


def norm_statistics(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    with_amax: bool,
) -> tuple[Tensor | None, ...]:
    total, mean, rstd, maxima = empty_norm(x, addend, centred, with_amax)
    if total is not None and addend is not None:
        x = total.copy_(x + addend)
    values = x.float()
    if mean is not None:
        values = values - mean.copy_(values.mean(1))[:, None]
    rstd.copy_(values.square().mean(1).add_(eps).rsqrt_())
    if maxima is not None:
        maxima.copy_(twins.amax(Source(x, None, mean, rstd, weight, bias), "tensor")[0])
    return total, mean, rstd, maxima


def norm_backward(
    source: Source,
    grads: list[Tensor],
    carried: Tensor | None,
    copy_dtype: torch.dtype | None,
    with_parameters: bool,
) -> tuple[Tensor | None, ...]:
    assert source.rstd is not None
    normed = twins.produce(source._replace(weight=None, bias=None))
    grad = sum(grads[1:], grads[0].float())
    weight_sum = (grad * normed).sum(0) if with_parameters and source.weight is not None else None
    bias_sum = grad.sum(0) if with_parameters and source.bias is not None else None
    if source.weight is not None:
        grad = grad * source.weight
    result = grad - normed * (grad * normed).mean(1, keepdim=True)
    if source.mean is not None:
        result -= grad.mean(1, keepdim=True)
    result *= source.rstd[:, None]
    if carried is not None:
        result += carried
    copy = None if copy_dtype is None else result.to(copy_dtype, copy=True)
    return result.to(source.x.dtype), copy, weight_sum, bias_sum


def cast_activation_gradients(
    source: Source,
    grad: Tensor,
    slots: tuple[Tensor | None, Tensor | None],
    wanted: Wanted,
    with_sums: bool,
    result: Wanted,
    result_maxima: Tensor | None,
    power_of_two: bool,
) -> tuple[Tensor | None, ...]:
    def cast(values: Tensor, slot: Tensor | None) -> tuple[Tensor | None, ...]:
        layouts = twins.cast(Source(values), None, slot, True, wanted, power_of_two)[1:]
        return *layouts, values.sum(0) if with_sums else None

    source, grad = source._replace(x=source.x.float()), grad.float()
    up = (None,) * 5 if source.up is None else cast(up_gradient(source, grad), slots[1])
    result_layouts = twins.cast(source, result_maxima, None, False, result, power_of_two)
    return *cast(gate_gradient(source, grad), slots[0]), *up, *result_layouts[3:]


def gate_gradient(source: Source, grad: Tensor) -> Tensor:
    """That of `source.x`, given that of `activation(x) * up`."""
    x, grad = source.x.float(), grad.float() if source.up is None else grad.float() * source.up
    if source.activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate=twins.GELUS[source.activation])


def up_gradient(source: Source, grad: Tensor) -> Tensor:
    return twins.produce(source._replace(up=None)).mul_(grad)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    (low, high), sines = x.float().chunk(2, -1), sin.float()[:, None].chunk(2, -1)
    sin_low, sin_high = (-sines[1], -sines[0]) if backward else sines
    turned = torch.cat([-high * sin_low, low * sin_high], -1)
    return empty_rotated(x).copy_(turned.addcmul_(x, cos[:, None]))
