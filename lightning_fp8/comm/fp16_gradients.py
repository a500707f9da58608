"""Averages fp32 gradients over ranks, sending them as fp16."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from lightning_fp8.comm.units import Unit
from lightning_fp8.kernels import fp16
from lightning_fp8.nn.choices import check_flags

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


class _Factors(NamedTuple):
    """For each segment: what multiplies it before the sum, within `bound`, and after."""

    before: Tensor
    bound: float
    after: Tensor

    @classmethod
    def plain(cls, flat: Tensor, group: dist.ProcessGroup) -> "_Factors":
        share = flat.new_full((1,), 1 / group.size())
        return cls(share, summable_bound(group.size()), torch.ones_like(share))

    @classmethod
    def scaled(cls, amax_bits: Tensor, group: dist.ProcessGroup) -> "_Factors":
        scales = scales_for(amax_bits.view(torch.float32), group.size())
        return cls(scales, math.inf, (scales * group.size()).reciprocal())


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
    check_flags(scale=scale)
    return scale


def _fp16_hook(settings: _Settings, bucket: dist.GradBucket) -> Future[Tensor]:
    flat, group = bucket.buffer(), settings.group
    if flat.dtype != torch.float32 or flat.is_sparse:
        _say_unchanged("sparse" if flat.is_sparse else str(flat.dtype))
        return _sum(flat.div_(group.size()), group).then(lambda future: future.value()[0])
    if not settings.scale:
        return _average(flat, [len(flat)], _Factors.plain(flat, group), group)

    sizes = [gradient.nbytes // flat.itemsize for gradient in bucket.gradients()]
    # As integers, so that a NaN on one rank wins on all.
    bits = fp16.segment_amax(flat, sizes).view(torch.int32)
    agreed = dist.all_reduce(bits, dist.ReduceOp.MAX, group, async_op=True).get_future()

    def average() -> Future[Tensor]:
        return _average(flat, sizes, _Factors.scaled(agreed.wait()[0], group), group)

    if flat.is_cuda and "nccl" in dist.get_backend(group):
        # NCCL runs this at once, on another stream, so backward's kernels do not wait for it.
        return agreed.then(lambda _: average().wait())
    # Not in a callback: gloo's threads would start the buckets in another order on each rank.
    return average()


def _average(
    flat: Tensor, sizes: Sequence[int], factors: _Factors, group: dist.ProcessGroup
) -> Future[Tensor]:
    before, bound, after = factors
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


class Fp16ReduceScatter:
    """The same for one FSDP2 unit. Its input holds, for each rank, a part of every gradient."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self._scale = unit, True
        self._sizes: list[int] = []
        self._plain = unit.default_reduce_scatter
        self._is_on = False
        unit.before_reduction(self._note_sizes)

    def configure(self, is_on: bool, scale: bool) -> None:
        self._is_on, self._scale = is_on, scale
        self._unit.module.set_custom_reduce_scatter(self if is_on else self._plain)

    def _note_sizes(self) -> None:
        params = self._unit.params if self._is_on else ()
        self._sizes = [p.padded_shard.numel() for p in params if p.whole.grad is not None]

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return self._plain.allocate(size, **options)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any
    ) -> None:
        if input_tensor.dtype != torch.float32:
            _say_unchanged(str(input_tensor.dtype))
            self._plain(output_tensor, input_tensor, group, op)
            return
        assert op == dist.ReduceOp.AVG
        assert sum(self._sizes) == len(output_tensor)
        ranks, sizes = group.size(), self._sizes if self._scale else [len(output_tensor)]
        factors = _Factors.plain(input_tensor, group)
        if self._scale:
            by_rank = fp16.segment_amax(input_tensor, sizes * ranks).view(torch.int32)
            bits = by_rank.view(ranks, -1).amax(0)
            dist.all_reduce(bits, dist.ReduceOp.MAX, group)
            factors = _Factors.scaled(bits, group)
        half, summed = (
            torch.empty_like(t, dtype=torch.float16) for t in (input_tensor, output_tensor)
        )
        fp16.rescale(input_tensor, half, sizes * ranks, factors.before.repeat(ranks), factors.bound)
        self._plain(summed, half, group, dist.ReduceOp.SUM)
        fp16.rescale(summed, output_tensor, sizes, factors.after, _FP32_MAX)


@functools.cache
def _say_unchanged(kind: str) -> None:
    warnings.warn(
        f"Only float32 gradients are sent as fp16; {kind} ones go unchanged.", stacklevel=1
    )
