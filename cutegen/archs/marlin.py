"""The terms in which a target lists its Marlin layouts and states their costs."""

from dataclasses import dataclass

from cutegen.archs.mma import MmaCosts


@dataclass(frozen=True)
class MarlinLayout:
    """Two warpgroups, each with `slabs` times 64 channels on the tensor cores' M side."""

    widths: tuple[int, ...]  # the token counts that a tile can round up to
    slabs: int
    resident_ctas: int


@dataclass(frozen=True)
class MarlinCosts:
    """Of the wgmma schedule, in microseconds and bytes per microsecond.

    A slab is 64 channels by 128 columns. They are fitted together, so none is the
    hardware's own figure.
    """

    dequantize_us: float  # a slab
    multiply_us: float  # a slab by one token
    alone: float  # how much slower a narrow tile's CTA is with no second one on its SM
    paired: float  # and with one
    rounding: float  # how much of an SM's last, partial round of tiles counts
    cluster_packing: float  # the share of SMs left in use as a cluster doubles past two
    latency_us: float  # of a load, as far as a ring's stages do not hide it
    tile_us: float  # between tiles
    store_us: float  # more, for 64 channels of one token
    start_us: float
    late_start_us: float  # more, for a layer's second GEMM where it needs whole SMs
    wave_us: float  # for each further wave of clusters
    reduce_us: float  # per halving of K
    sort_us: float
    l2_rate: float
    memory_rate: float
    overlap: float  # bounds combine as a norm of this order


@dataclass(frozen=True)
class MarlinMenu:
    layouts: tuple[MarlinLayout, ...]
    costs: MarlinCosts | MmaCosts
