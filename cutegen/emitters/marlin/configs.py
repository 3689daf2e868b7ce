"""The Marlin schedules' tile configs and cost constants, by schedule and target."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from cutegen.emitters.mma_costs import MMA_COSTS

CostsT = TypeVar("CostsT")


@dataclass(frozen=True, kw_only=True)
class MarlinConfig:
    """A swap-AB tile of two warpgroups, with the channels on the MMA's M side."""

    widths: tuple[int, ...]  # the token counts that a tile can round up to
    sub_tiles: int  # the 64-channel sub-tiles of each warpgroup
    resident_ctas: int


@dataclass(frozen=True)
class MarlinTable(Generic[CostsT]):
    configs: tuple[MarlinConfig, ...]
    costs: CostsT  # those of a schedule that takes routed rows have `sort_us`


@dataclass(frozen=True)
class WgmmaMarlinCosts:
    """The wgmma schedule's times in microseconds, and its rates in bytes per microsecond.

    A block is 64 channels by 128 columns. The constants are fitted together, so none of them is
    the hardware's own figure.
    """

    dequantize_us: float  # dequantizing one block
    multiply_us: float  # multiplying one block by one token
    alone: float  # the factor on a small tile's time when its CTA is alone on an SM
    paired: float  # that factor when two CTAs share an SM
    paired_wide: float  # the same for a small tile of 256 channels
    rounding: float  # how much of an SM's last, partial wave of tiles counts
    cluster_packing: float  # the share of SMs left in use as a cluster doubles past two
    latency_us: float  # the part of a load's latency that the pipeline does not hide
    tile_us: float  # the gap between two tiles
    store_us: float  # storing 64 channels of one token
    start_us: float
    late_start_us: float  # extra time for a layer's down GEMM if its CTAs need whole SMs
    wave_us: float  # extra time for each further wave of clusters
    reduce_us: float  # the cluster reduction, per halving of K
    sort_us: float  # sorting an expert layer's assignments
    l2_rate: float
    memory_rate: float
    overlap: float  # the bounds combine as a norm of this order


WGMMA = {
    "sm90": MarlinTable(
        (
            MarlinConfig(widths=(16, 32, 48, 64), sub_tiles=1, resident_ctas=1),
            MarlinConfig(
                widths=(16, 32, 48, 64, 80, 96, 112, 128, 144), sub_tiles=2, resident_ctas=1
            ),
            MarlinConfig(widths=(8, 16, 24, 32), sub_tiles=1, resident_ctas=2),
            MarlinConfig(widths=(16, 24, 32, 40, 48, 64), sub_tiles=2, resident_ctas=1),
        ),
        # Fitted to expert layers on an H100 80GB HBM3 by `python -m benchmarks.marlin_candidates`.
        # Its problems do not determine late_start_us and wave_us, so those are estimates.
        # paired_wide was fitted apart from the others, on an H200.
        WgmmaMarlinCosts(
            dequantize_us=0.0974,
            multiply_us=0.00212,
            alone=1.08,
            paired=0.689,
            paired_wide=0.7,
            rounding=1.15,
            cluster_packing=0.623,
            latency_us=0.0642,
            tile_us=0.688,
            store_us=0.00239,
            start_us=3.17,
            late_start_us=0.8,
            wave_us=1,
            reduce_us=0.416,
            sort_us=2.84,
            l2_rate=7.11e6,
            memory_rate=2.95e6,
            overlap=3.15,
        ),
    ),
}

# This config serves only experts, where it suits a few rows for each of them.
FEW_ROWS = MarlinConfig(widths=(8, 16), sub_tiles=2, resident_ctas=2)

# W4A8 on experts. These constants leave the scores of 128-channel tiles as they are above. They
# scale the block time of 256-channel tiles by 0.64, so that MXFP4 layers' tiles rank as on an H200.
ROUTED_W4A8 = {
    "sm90": MarlinTable(
        WGMMA["sm90"].configs,
        replace(
            WGMMA["sm90"].costs,
            dequantize_us=0.0623,
            multiply_us=0.00136,
            alone=1.69,
            paired=1.08,
            paired_wide=1,
        ),
    ),
}

# A dense layer's launches compete with the TMA schedule's, so the two sets of constants below are
# fitted together. That was done on an H200, and `memory_rate` was then set to the H100's.
DENSE_WGMMA = {
    "sm90": MarlinTable(
        WGMMA["sm90"].configs,
        replace(
            WGMMA["sm90"].costs,
            dequantize_us=0.122,
            multiply_us=0.0025,
            alone=1.16,
            paired=0.971,
            rounding=0.967,
            cluster_packing=0.925,
            latency_us=0.0249,
            tile_us=0.773,
            store_us=0.00285,
            start_us=2.58,
            wave_us=1.76,
            reduce_us=0.00631,
            l2_rate=10.3e6,
            overlap=2.46,
        ),
    ),
}


@dataclass(frozen=True)
class TmaMarlinCosts:
    """The TMA schedule's constants. Those that `WgmmaMarlinCosts` also has mean the same."""

    dequantize_us: float
    multiply_us: float
    tile_us: float
    store_us: float
    start_us: float
    fixup_us: float  # the latency of the stream-K fix-up
    write_us: float  # writing a split's 64 channels of one token to the workspace
    read_us: float  # reading them back
    straddling: float  # the further splits that a tile seems to have if ranges span two tiles
    power: float  # the least time at the power limit, as a share of all SMs' busy times together
    burst_us: float  # how much sooner than that a launch can end
    l2_rate: float
    memory_rate: float
    overlap: float


TMA = {
    "sm90": MarlinTable(
        (
            MarlinConfig(widths=(32, 64, 96, 128), sub_tiles=1, resident_ctas=1),
            MarlinConfig(widths=(64, 128, 160, 192, 224, 256), sub_tiles=1, resident_ctas=1),
            MarlinConfig(widths=(16, 32), sub_tiles=2, resident_ctas=1),
        ),
        TmaMarlinCosts(
            dequantize_us=0.128,
            multiply_us=0.00225,
            tile_us=0.566,
            store_us=0.00112,
            start_us=2.44,
            fixup_us=1.9,
            write_us=0.000116,
            read_us=0.00324,
            straddling=2.35,
            power=0.00241,
            burst_us=0.909,
            l2_rate=103e6,
            memory_rate=2.95e6,
            overlap=1.98,
        ),
    ),
}

_MMA_CONFIGS = (
    MarlinConfig(widths=(16, 32, 48, 64), sub_tiles=2, resident_ctas=1),
    MarlinConfig(widths=(8, 16), sub_tiles=1, resident_ctas=2),
    MarlinConfig(widths=(8, 16, 24, 32), sub_tiles=2, resident_ctas=1),
)
MMA = {
    name: MarlinTable(_MMA_CONFIGS, MMA_COSTS[name])
    for name in ("sm80", "sm86", "sm89", "sm100", "sm120")
}
