"""Launch shapes, chosen on an H100 with `python -m benchmarks.tune_tiles`.

None depends on the token count, so a new batch shape never compiles or tunes anything.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    registers: int | None = None


TENSOR_AMAX = Tile(32, 256, 8)
# Every program of the cast reads all partial maxima, so they must stay few.
AMAX_PROGRAMS = 512
ROW_AMAX = Tile(128, 128, 8)

CAST = {
    "tensor": Tile(128, 128, 8),
    "row": Tile(128, 128, 8),
    "1x128": Tile(128, 128, 8),
    "128x128": Tile(128, 128, 8),
}
# Tiles down a column that run side by side, which lengthens the transposed writes.
CAST_GROUP = 1

BLOCK_MATMUL = Tile(128, 128, 8)
BLOCK_MATMUL_STAGES = 3
BLOCK_MATMUL_GROUP = 8
