"""Launch shapes, chosen from the compiler's register counts and not yet timed on a GPU.

`python -m benchmarks.tune_tiles` times the alternatives.
None depends on the token count, so a new batch shape never compiles or tunes anything.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    # Tiles down a column that run side by side, which lengthens the transposed writes.
    group: int = 1
    registers: int | None = None


TENSOR_AMAX = Tile(32, 256, 8)
# Every program of the cast reads all partial maxima, so they must stay few.
AMAX_PROGRAMS = 512
REPAIR_PROGRAMS = 1024
ROW_AMAX = Tile(64, 128, 8)
TRANSPOSE = Tile(128, 128, 8)

BLOCK_MATMUL = Tile(128, 128, 8, group=8)
BLOCK_MATMUL_STAGES = 3


# An H100 runs this many at once. Each program writes a row of partial sums, so more would cost.
NORM_BACKWARD_WARPS = 132 * 16
NORM_BACKWARD_REGISTERS = 128  # left to itself, the compiler takes fewer and spills
WIDEST_NORM = 16384


def block_for(size: int) -> int:
    return 1 << (size - 1).bit_length()


def warps_for(elements: int) -> int:
    """Sixteen elements for each thread make its accesses wide."""
    return min(16, max(1, elements // 512))


def for_activation_gradients(scaling: str) -> Tile:
    return Tile(128, 128, 8) if scaling in ("1x128", "128x128") else Tile(64, 128, 8)


def for_cast(scaling: str, transposed: bool, produced: bool = False) -> Tile:
    if scaling in ("1x128", "128x128"):
        return Tile(128, 128, 8)
    if not transposed:
        return Tile(32, 256, 8)
    return Tile(64, 128, 8 if scaling == "row" or produced else 4)  # those spill with 4 warps
