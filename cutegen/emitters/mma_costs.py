"""The cost constants of the mma.sync GEMMs, which the FP8 and Marlin families share."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MmaCosts:
    """Times in microseconds, and rates in operations or bytes per microsecond.

    The values are estimates from each card's specifications. They were not fitted to timings.
    """

    multiply_rate: float  # one SM's, on 16-bit operands with fp32 accumulators
    unpack_us: float  # one SM's time to upcast 8,192 values to 16 bits
    sm_rate: float  # the rate at which one SM can load
    l2_rate: float
    memory_rate: float
    latency_us: float = 0.7  # a load's latency, which a pipeline spreads over its stages
    start_us: float = 3.0
    tile_us: float = 0.3  # the gap between two tiles
    reduce_us: float = 1.5  # the stream-K reduction of a tile's partial accumulators
    sort_us: float = 3.0  # sorting an expert layer's assignments
    overlap: float = 2.5  # the bounds combine as a norm of this order


# How many times as fast sm120's block-scaled FP8 instruction is reported to be as the plain one, on
# GeForce cards. It only weighs arithmetic against memory when a block-scaled tile is chosen.
BLOCK_SCALED_SPEEDUP = 2

MMA_COSTS = {
    "sm80": MmaCosts(
        multiply_rate=2.9e6, unpack_us=0.12, sm_rate=5e4, l2_rate=4.5e6, memory_rate=1.9e6
    ),
    "sm86": MmaCosts(
        multiply_rate=1.8e6, unpack_us=0.1, sm_rate=5e4, l2_rate=2e6, memory_rate=0.7e6
    ),
    "sm89": MmaCosts(
        multiply_rate=2.5e6, unpack_us=0.07, sm_rate=7e4, l2_rate=4e6, memory_rate=0.86e6
    ),
    "sm100": MmaCosts(
        multiply_rate=4e6, unpack_us=0.09, sm_rate=9e4, l2_rate=1e7, memory_rate=7.7e6
    ),
    "sm120": MmaCosts(
        multiply_rate=1.2e6, unpack_us=0.06, sm_rate=7e4, l2_rate=6e6, memory_rate=1.8e6
    ),
}
