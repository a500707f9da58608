"""Times the memory-bound kernels over many tile shapes, to fill `kernels/tiles.py`."""

import itertools
import multiprocessing
import os
import statistics

import torch

from benchmarks.kernels import BF16, FP32, KERNELS, Kernel
from lightning_fp8.kernels import tiles
from lightning_fp8.kernels.layout import BLOCK, BLOCK_SCALINGS
from lightning_fp8.kernels.tiles import Tile

SHAPES = [(16384, 14336), (16384, 4096)]


def candidates(kernel: Kernel) -> list[Tile]:
    if kernel.scaling in BLOCK_SCALINGS:
        options = itertools.product((4, 8, 16), (1, 8), (None, 128, 64))
        return [Tile(BLOCK, BLOCK, *option) for option in options if option[::2] != (4, 64)]
    sizes = [(128, 128), (64, 128), (128, 64), (64, 64), (32, 256), (64, 256), (32, 128)]
    if kernel.layouts in ("amax", "plain"):
        sizes = [(128, 128), (64, 128), (32, 256), (32, 128), (8, 512), (16, 256)]
    groups = (1,) if kernel.layouts in ("amax", "plain") else (1, 8)
    free = [Tile(*size, *rest) for size, *rest in itertools.product(sizes, (4, 8), groups)]
    # Two layouts take many registers, and a cap lets more tiles be in flight.
    capped = [Tile(64, 128, 4, 1, 128), Tile(128, 128, 8, 1, 128), Tile(64, 64, 4, 1, 64)]
    return free + capped if kernel.layouts == "both" else free


def use(tile: Tile) -> None:
    tiles.TENSOR_AMAX = tiles.ROW_AMAX = tile
    tiles.for_cast = lambda *_: tile


def compile_into_cache(kernel: Kernel, tile: Tile) -> None:
    use(tile)
    kernel.bind(torch.ones(1024, 1024, device="cuda", dtype=kernel.dtype))()


def main() -> None:
    trials = [(kernel, tile) for kernel in KERNELS for tile in candidates(kernel)]
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(compile_into_cache, trials, chunksize=4)
    inputs = {
        dtype: [torch.randn(shape, device="cuda", dtype=dtype) for shape in SHAPES]
        for dtype in (BF16, FP32)
    }
    for kernel in KERNELS:
        rates = {}
        for tile in candidates(kernel):
            use(tile)
            rates[tile] = [kernel.terabytes_per_second(x) for x in inputs[kernel.dtype]]
        print(f"{kernel}: TB/s at {SHAPES}")
        for tile in sorted(rates, key=lambda tile: -statistics.fmean(rates[tile])):
            print("   ", *(f"{rate:.2f}" for rate in rates[tile]), tuple(tile), flush=True)


if __name__ == "__main__":
    main()
