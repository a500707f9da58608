"""Averages fp32 gradients over ranks, sending them as fp16."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lightning_fp8.kernels import fp16

_FP32_MAX = torch.finfo(torch.float32).max
_MAX_SCALE_EXPONENT = 100  # so that its inverse, over the world size, is a normal float


def summable_bound(world_size: int) -> float:
    """The largest value of which `world_size` fp16 terms cannot overflow, in any order.

    65504 / world_size can, through rounding. This bound's multiples are exact in fp16.
    """
    return 32.0 * (2047 // world_size) or 2.0 ** (15 - (world_size - 1).bit_length())


def scales_for(maxima: Tensor, world_size: int) -> Tensor:
    """Powers of two that keep a sum over the ranks within 2**15, or NaN for inf and NaN."""
    exponent = 15 - (world_size - 1).bit_length() - torch.frexp(maxima).exponent
    scales = ((exponent.clamp(-126, _MAX_SCALE_EXPONENT) + 127) << 23).view(torch.float32)
    return torch.where(maxima.isfinite(), scales, math.nan)


class _Settings(NamedTuple):
    group: dist.ProcessGroup
    scale: bool


def register_fp16_hook(model: DistributedDataParallel, scale: bool = True) -> None:
    """Makes `model` send its fp32 gradients as fp16.

    With `scale`, the ranks agree on a scale for each parameter in each step, so that gradients of
    any size keep fp16's precision. Without it they are only cast and clamped.
    """
    model.register_comm_hook(_Settings(model.process_group, check_scale(scale)), _fp16_hook)


def check_scale(scale: bool) -> bool:
    if not isinstance(scale, bool):
        raise TypeError(f"scale must be True or False, not {scale!r}.")
    return scale


def _fp16_hook(settings: _Settings, bucket: dist.GradBucket) -> Future[Tensor]:
    flat, group = bucket.buffer(), settings.group
    if flat.dtype != torch.float32 or flat.is_sparse:
        _say_unchanged("sparse" if flat.is_sparse else str(flat.dtype))
        return _sum(flat.div_(group.size()), group).then(lambda future: future.value()[0])
    if not settings.scale:
        shares, bound = flat.new_full((1,), 1 / group.size()), summable_bound(group.size())
        return _average(flat, [len(flat)], shares, bound, torch.ones_like(shares), group)

    sizes = [gradient.nbytes // flat.itemsize for gradient in bucket.gradients()]
    # As integers, so that a NaN on one rank wins on all.
    bits = fp16.segment_amax(flat, sizes).view(torch.int32)
    agreed = dist.all_reduce(bits, dist.ReduceOp.MAX, group, async_op=True).get_future()

    def average() -> Future[Tensor]:
        scales = scales_for(agreed.wait()[0].view(torch.float32), group.size())
        return _average(flat, sizes, scales, math.inf, (scales * group.size()).reciprocal(), group)

    if flat.is_cuda and "nccl" in dist.get_backend(group):
        # NCCL runs this at once, on another stream, so backward's kernels do not wait for it.
        return agreed.then(lambda _: average().wait())
    # Not in a callback: gloo's threads would start the buckets in another order on each rank.
    return average()


def _average(
    flat: Tensor,
    sizes: Sequence[int],
    before: Tensor,
    bound: float,
    after: Tensor,
    group: dist.ProcessGroup,
) -> Future[Tensor]:
    half = torch.empty_like(flat, dtype=torch.float16)
    fp16.rescale(flat, half, sizes, before, bound)

    def write_back(summed: Future[list[Tensor]]) -> Tensor:
        if after.is_cuda:  # callbacks have a stream of their own
            after.record_stream(torch.cuda.current_stream(after.device))
        fp16.rescale(summed.value()[0], flat, sizes, after, _FP32_MAX)
        return flat

    return _sum(half, group).then(write_back)


def _sum(tensor: Tensor, group: dist.ProcessGroup) -> Future[list[Tensor]]:
    return dist.all_reduce(tensor, group=group, async_op=True).get_future()


@functools.cache
def _say_unchanged(kind: str) -> None:
    warnings.warn(
        f"Only float32 gradients are sent as fp16; {kind} ones go unchanged.", stacklevel=1
    )
