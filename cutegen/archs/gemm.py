"""The terms in which a target lists its GEMM layouts and states their costs."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutegen.archs.mma import MmaCosts


@dataclass(frozen=True)
class PersistentLayout:
    """128 tokens on wgmma's M side, by tile_n weight rows."""

    tile_n: int
    slab_n: int  # the width of one wgmma


@dataclass(frozen=True)
class SplitKLayout:
    """64 weight rows on wgmma's M side, by tile_m tokens."""

    tile_m: int
    resident_ctas: int  # how many fit on an SM, which sets the depth of the pipeline


@dataclass(frozen=True)
class MmaLayout:
    """Slabs of 128 weight rows on mma.sync's M side, by up to tile_m tokens."""

    tile_m: int
    tile_n: int
    resident_ctas: int


GemmLayout = PersistentLayout | SplitKLayout | MmaLayout


@dataclass(frozen=True)
class GemmCosts:
    """The wgmma schedules' constants, in microseconds and in bytes per microsecond."""

    block_us: Mapping[tuple[int, int], float]  # one K block of a (tile_m, tile_n) tile on one SM
    store_us: Mapping[tuple[int, int], float]  # storing such a tile and starting the next
    last_store_us: float  # more per element of the last tile, whose stores nothing overlaps
    persistent_start_us: float
    pair_us: float  # more, for starting in clusters of two
    pair_slowdown: float  # of a tile whose CTA must keep in step with another
    split_k_start_us: float
    late_start_us: float  # more, if the SMs have no room for the next kernel to set itself up
    reduce_us: float  # per halving of K
    split_slowdown: float  # of memory, when CTAs read pieces of rows
    latency_us: float  # of a load, which a ring spreads over its stages
    sm_rate: float  # what one SM can take in
    l2_rate: float
    memory_rate: float
    overlap: float  # the bounds combine as a norm of this order; infinity would be their maximum
    idle_power: float  # the time grows as (busy SMs / all SMs) to this power, as the clock drops
    cluster_packing: float  # the share of SMs left in use as a cluster doubles past two


@dataclass(frozen=True)
class GemmMenu:
    """The first layout of each schedule is the one that serves best when it is the only one."""

    layouts: tuple[GemmLayout, ...]
    grouped: tuple[PersistentLayout | MmaLayout, ...]
    costs: GemmCosts | MmaCosts
