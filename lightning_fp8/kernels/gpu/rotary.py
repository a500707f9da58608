"""The rotary position embedding, and its backward, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.gpu.common import load_tile
from lightning_fp8.kernels.layout import empty_rotated


@triton.jit(do_not_specialize=["tokens", "tables"])
def rotary_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    tables: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    head, col = tl.arange(0, HEAD_BLOCK), tl.arange(0, HALF_BLOCK)
    x += index // tokens * batch_stride + index % tokens * token_stride
    low = load_tile(x, head, col, HEADS, HALF, head_stride, 1).to(tl.float32)
    high = load_tile(x + HALF, head, col, HEADS, HALF, head_stride, 1).to(tl.float32)
    angle, inside = index % tables * (2 * HALF) + col[None, :], col[None, :] < HALF
    cos_low = tl.load(cos + angle, inside).to(tl.float32)
    cos_high = tl.load(cos + angle + HALF, inside).to(tl.float32)
    sin_low = tl.load(sin + angle, inside).to(tl.float32)
    sin_high = tl.load(sin + angle + HALF, inside).to(tl.float32)
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    out += (index * HEADS + head[:, None]) * (2 * HALF) + col[None, :]
    stored = inside & (head[:, None] < HEADS)
    tl.store(out, low * cos_low - high * sin_low, stored)
    tl.store(out + HALF, high * cos_high + low * sin_high, stored)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    x = x if x.stride(3) == 1 else x.contiguous()
    out, (batch, heads, tokens, width) = empty_rotated(x), x.shape
    head_block, half_block = map(tiles.block_for, (heads, width // 2))
    with torch.cuda.device_of(x):
        rotary_kernel[(batch * tokens,)](
            x, cos.contiguous(), sin.contiguous(), out, tokens, len(cos) * tokens, *x.stride()[:3],
            heads, width // 2, backward, head_block, half_block,
            num_warps=tiles.warps_for(head_block * half_block),
        )  # fmt: skip
    return out
