"""The quantities that the cost models of Marlin's schedules share."""

from cutegen._numbers import ceil_div
from cutegen.emitters.marlin.packing import BLOCK, SUB_TILE_CHANNELS, Packing
from cutegen.emitters.marlin.problem import MarlinProblem

RASTER_GROUP = 8  # the row blocks that sweep the channels together, and so share weights in L2


def weight_bytes(problem: MarlinProblem) -> int:
    """Return the size of one expert's packed weight."""
    return (
        ceil_div(problem.n, SUB_TILE_CHANNELS)
        * ceil_div(problem.k, BLOCK)
        * problem.packing.block_bytes
    )


def single_use(problem: MarlinProblem, row_blocks: float) -> bool:
    """Whether few experts have a second row block that would read their weights again."""
    return row_blocks < 1.1 * problem.active_experts


def dequantize_work(packing: Packing) -> float:
    """Return the work of dequantizing a format, relative to int4."""
    plain = 1.5 if packing.bits == 8 else 1 if packing.code == "int4" else 1.3
    return plain * (2 if packing.lookup else 1)
