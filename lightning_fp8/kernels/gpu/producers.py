"""Computes a tile of a norm's or an activation's result, so that it never has to be stored."""

import triton
import triton.language as tl

from lightning_fp8.kernels.gpu.common import load_tile


@triton.jit
def activation_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each is `x * share(x)`. The compiler drops whichever result goes unused."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        share_slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":  # since (1 + tanh(z)) / 2 is sigmoid(2 * z)
        share = 1 / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
        share_slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        share = 1 / (1 + tl.exp(-x))
        share_slope = share * (1 - share)
    return x * share, share + x * share_slope


@triton.jit
def produce(
    x: tl.tensor,
    up: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """The values of a `Source`, in fp32, with zeros outside the matrix."""
    values = load_tile(x, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
    if ACTIVATION is not None:
        values, _ = activation_and_slope(values, ACTIVATION)
    if up is not None:
        values *= load_tile(up, row, col, rows, cols, cols, 1).to(tl.float32)
    if mean is not None:
        values -= tl.load(mean + row, row < rows, 0.0)[:, None]
    if rstd is not None:
        values *= tl.load(rstd + row, row < rows, 0.0)[:, None]
    if weight is not None:
        values *= tl.load(weight + col, col < cols, 0.0).to(tl.float32)[None, :]
    if bias is not None:
        values += tl.load(bias + col, col < cols, 0.0).to(tl.float32)[None, :]
    if mean is not None or bias is not None:
        values = tl.where((row[:, None] < rows) & (col[None, :] < cols), values, 0.0)
    return values


@triton.jit
def produce_gradients(
    x: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of `x` and of `up` in `activation(x) * up`, and then that product."""
    values = load_tile(x, row, col, rows, cols, cols, 1).to(tl.float32)
    incoming = load_tile(grad, row, col, rows, cols, cols, 1).to(tl.float32)
    activated, slope = activation_and_slope(values, ACTIVATION)
    factor = 1.0 if up is None else load_tile(up, row, col, rows, cols, cols, 1).to(tl.float32)
    return incoming * factor * slope, incoming * activated, activated * factor
