"""A stand-in for `F.scaled_mm` that refuses what an H100 refuses.

The CPU's own `scaled_mm` checks none of this. The scales are expanded here without the package's
help, so that a layout mistake cannot cancel itself out. `test_matmul.py` holds the rules against
the real function on a GPU.
"""

import math

import torch
from torch.nn.functional import ScalingType

from lightning_fp8.kernels import devices

TENSOR, ROW = ScalingType.TensorWise, ScalingType.RowWise
LINE, SQUARE = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"cuBLAS would refuse this: {rule}")


def has_layout(tensor, shape, strides):
    pairs = zip(shape, tensor.stride(), strides, strict=False)
    return tensor.shape == shape and all(size == 1 or got == want for size, got, want in pairs)


def expand(scale, kind, rows, depth, second):
    """One scale for each element of a (rows, depth) operand."""
    require(scale.dtype == torch.float32, "scales are fp32")
    blocks = math.ceil(depth / 128)
    if kind == TENSOR:
        require(scale.numel() == 1, "a tensor has one scale")
        return scale.reshape(())
    if kind == ROW:
        shape = (1, rows) if second else (rows, 1)
        require(scale.shape == shape and scale.is_contiguous(), f"row scales are {shape}")
        return scale.reshape(rows, 1)
    block_of = torch.arange(depth, device=scale.device) // 128
    if kind == LINE:
        require(has_layout(scale, (rows, blocks), (1, rows)), "1x128 scales are column-major")
        return scale[:, block_of]
    padded = math.ceil(blocks / 4) * 4
    shape = padded, math.ceil(rows / 128)
    require(has_layout(scale, shape, (1, padded)), "128x128 scales are padded and column-major")
    return scale.T[torch.arange(rows, device=scale.device) // 128][:, block_of]


def scaled_mm(
    a, b, a_scale, a_kind, b_scale, b_kind,
    bias=None, output_dtype=torch.bfloat16, use_fast_accum=False,
):  # fmt: skip
    (rows, depth), cols = a.shape, b.shape[1]
    require(depth == b.shape[0], "the reduced sizes match")
    require(has_layout(a, a.shape, (depth, 1)), "A is row-major")
    require(has_layout(b, b.shape, (1, depth)), "B is column-major")
    require(depth % 16 == 0 and cols % 16 == 0, "K and N divide by 16")
    require({a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}, "operands are fp8")
    require(torch.float8_e4m3fn in (a.dtype, b.dtype), "e5m2 does not multiply e5m2")
    if bias is not None:
        require(bias.dtype == output_dtype != torch.float32, "bias has the 16-bit output's dtype")
        require(bias.shape == (cols,) and bias.is_contiguous(), "bias is one contiguous row")
    kinds = a_kind, b_kind
    fine_scaling = devices.cublas_has_fine_scaling(a.device)
    if kinds == (ROW, ROW):
        require(fine_scaling or output_dtype == torch.bfloat16, "rowwise output is bf16")
        require(b.dtype == torch.float8_e4m3fn, "rowwise B is e4m3")
    elif kinds != (TENSOR, TENSOR):
        require(kinds in ((LINE, LINE), (LINE, SQUARE), (SQUARE, LINE)), "these scalings pair")
        require(fine_scaling, "block scales need Hopper")
        require(a.dtype == b.dtype, "block-scaled operands are e4m3")
        require(rows % 4 == 0, "with block scales, M divides by 4")
        require(not use_fast_accum, "block scales refuse fast accumulation")
    left = a.double() * expand(a_scale, a_kind, rows, depth, second=False)
    right = b.T.double() * expand(b_scale, b_kind, cols, depth, second=True)
    return (left @ right.T + (0 if bias is None else bias)).to(output_dtype)
