"""The terms in which a target states the costs of its mma.sync GEMMs, FP8 and Marlin alike."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MmaCosts:
    """In microseconds, and in operations or bytes per microsecond.

    They are estimates from the card's specifications, and were not fitted on it.
    """

    multiply_rate: float  # of one SM, on 16-bit operands with fp32 sums
    unpack_us: float  # one SM's time to make 8,192 narrow values 16 bits wide
    sm_rate: float  # what one SM can take in
    l2_rate: float
    memory_rate: float
    latency_us: float = 0.7  # of a load, which a ring spreads over its stages
    start_us: float = 3.0
    tile_us: float = 0.3  # between tiles
    reduce_us: float = 1.5  # to hand a stripe's sums on
    sort_us: float = 3.0
    overlap: float = 2.5  # bounds combine as a norm of this order
