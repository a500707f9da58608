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


def for_cast(scaling: str, transposed: bool) -> Tile:
    if scaling in ("1x128", "128x128"):
        return Tile(128, 128, 8)
    if not transposed:
        return Tile(32, 256, 8)
    return Tile(64, 128, 8 if scaling == "row" else 4)  # row scales spill with 4 warps
