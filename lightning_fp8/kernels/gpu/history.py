"""Moves the amax history of every operand of a model in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_fp8.kernels import layout
from lightning_fp8.kernels.gpu.common import INF_BITS, SLOT_AMAX, SLOT_SEEN, magnitude_bits

SLOT_CURSOR = tl.constexpr(layout.SLOT_CURSOR)
SLOT_SIZE = tl.constexpr(layout.SLOT_SIZE)
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def advance_history_kernel(
    slots: tl.tensor,
    history: tl.tensor,
    headroom: tl.tensor,
    LENGTH: tl.constexpr,
    PADDED_LENGTH: tl.constexpr,
) -> None:
    slot = slots + tl.program_id(0) * SLOT_SIZE
    ring = history + tl.program_id(0).to(tl.int64) * LENGTH
    seen = tl.load(slot + SLOT_SEEN)
    cursor = tl.load(slot + SLOT_CURSOR).to(tl.int32)
    position = tl.arange(0, PADDED_LENGTH)
    kept = tl.load(ring + position, (position < LENGTH) & (position != cursor), 0.0)
    amax = tl.minimum(tl.maximum(tl.max(kept), seen) * headroom, FLOAT32_MAX)
    usable = (magnitude_bits(seen) > 0) & (magnitude_bits(seen) < INF_BITS)
    tl.debug_barrier()
    tl.store(ring + cursor, seen, usable)
    tl.store(slot + SLOT_CURSOR, ((cursor + 1) % LENGTH).to(tl.float32), usable)
    tl.store(slot + SLOT_AMAX, amax, usable)
    tl.store(slot + SLOT_SEEN, 0.0)


def advance_history(slots: Tensor, history: Tensor, margin: int) -> None:
    count, length = history.shape
    with torch.cuda.device_of(slots):
        advance_history_kernel[(count,)](
            slots, history, 2.0**margin, length, triton.next_power_of_2(length)
        )
