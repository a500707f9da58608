"""Sends each fp8 product to the fastest routine that takes its scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_fp8.kernels import devices
from lightning_fp8.kernels.gpu.block_matmul import block_matmul
from lightning_fp8.kernels.layout import BLOCK_SCALINGS

_SCALING_TYPES = {
    "tensor": F.ScalingType.TensorWise,
    "row": F.ScalingType.RowWise,
    "1x128": F.ScalingType.BlockWise1x128,
    "128x128": F.ScalingType.BlockWise128x128,
}


def matmul(
    a: Tensor,
    a_scale: Tensor,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor,
    b_scaling: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_accumulation: bool,
) -> Tensor:
    product_dtype = dtype
    if a_scaling in BLOCK_SCALINGS:
        both_e4m3 = a.dtype == b.dtype == torch.float8_e4m3fn
        if not (both_e4m3 and devices.cublas_has_fine_scaling(a.device)):
            return block_matmul(a, a_scale, a_scaling, b, b_scale, b_scaling, bias, dtype)
        a_scale = a_scale.T if a_scaling == "128x128" else a_scale
        b_scale = b_scale.T if b_scaling == "128x128" else b_scale
    elif "row" in (a_scaling, b_scaling):
        a_scaling = b_scaling = "row"
        a_scale = a_scale.expand(a.shape[0], 1).contiguous()
        b_scale = b_scale.expand(b.shape[0], 1).contiguous().view(1, -1)
        if not devices.cublas_has_fine_scaling(a.device):
            product_dtype = torch.bfloat16  # all that torch's own rowwise kernel writes
    fuse_bias = product_dtype == dtype != torch.float32
    out = F.scaled_mm(
        a, b.T, a_scale, _SCALING_TYPES[a_scaling], b_scale, _SCALING_TYPES[b_scaling],
        bias=bias if fuse_bias else None, output_dtype=product_dtype,
        use_fast_accum=fast_accumulation,
    )  # fmt: skip
    if product_dtype != dtype:
        out = out.to(dtype)
    return out if fuse_bias or bias is None else out.add_(bias)
