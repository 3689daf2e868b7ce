"""The GEMM schedules' tile configs and cost constants, by schedule and target.

The first config of a table is the one that serves best when it is the only one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from cutegen.emitters.mma_costs import MMA_COSTS

CostsT = TypeVar("CostsT")


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """A tile shape. Subclasses add fields that their schedule's spec has under the same names."""

    tile_m: int  # tokens
    tile_n: int  # weight rows
    resident_ctas: int = 1  # the CTAs that share an SM, which sets the depth of the pipeline


@dataclass(frozen=True, kw_only=True)
class PersistentConfig(GemmConfig):
    tile_m: int = 128
    sub_tile_n: int  # the width of an N sub-tile, which one wgmma computes


@dataclass(frozen=True, kw_only=True)
class Tcgen05Config(GemmConfig):
    cluster_ctas: int = 1  # 2 if a pair of CTAs computes the tile
    swap_ab: bool = False


@dataclass(frozen=True)
class GemmTable(Generic[CostsT]):
    configs: tuple[GemmConfig, ...]
    costs: CostsT


@dataclass(frozen=True)
class WgmmaCosts:
    """The wgmma schedules' times in microseconds, and their rates in bytes per microsecond."""

    block_us: Mapping[tuple[int, int], float]  # one K block of a (tile_m, tile_n) tile on one SM
    store_us: Mapping[tuple[int, int], float]  # storing such a tile and starting the next
    last_store_us: float  # extra time per element of the last tile, whose stores nothing overlaps
    last_column_us: float  # and per column of that tile
    persistent_start_us: float
    pair_us: float  # extra time to start in clusters of two
    pair_slowdown: float  # the factor on a tile whose CTA must keep in step with its peer CTA
    stream_k_slowdown: float  # the factor on the stream-K kernel, which overlaps no store
    handover_us: float  # counting a finished stream-K split
    partial_write_us: float  # per element of a split that goes to the workspace
    partial_read_us: float  # per element of each split that the last CTA adds
    split_k_start_us: float
    late_start_us: float  # extra time if the SMs have no room for the next kernel's prologue
    uneven_filling: float  # the share of its spare CTA slots that the busiest SM fills
    straggling: float  # the share of a tile's loads by which a nearly empty last wave ends late
    reduce_us: float  # the cluster reduction, per halving of K
    split_slowdown: float  # the factor on memory time when CTAs read only parts of rows
    latency_us: float  # a load's latency, which a pipeline spreads over its stages
    sm_rate: float  # the rate at which one SM can load
    l2_rate: float
    memory_rate: float
    overlap: float  # the bounds combine as a norm of this order; infinity would be their maximum
    cluster_packing: float  # the share of SMs left in use as a cluster doubles past two


# Fitted on an H100 80GB HBM3, and for many tokens also on an H200, by
# `python -m benchmarks.gemm_candidates`. The 256-wide tile's block time is then set about 4% under
# its fit: scaled_gemm shares these costs, and is faster on that tile than on the 192-wide one.
_SM90_COSTS = WgmmaCosts(
    block_us={
        (8, 64): 0.0799, (16, 64): 0.0968, (32, 64): 0.126, (64, 64): 0.16,
        (128, 64): 0.222, (128, 96): 0.285, (128, 128): 0.326, (128, 144): 0.394,
        (128, 160): 0.417, (128, 176): 0.479, (128, 192): 0.488, (128, 224): 0.615,
        (128, 256): 0.635,
    },
    store_us={
        (8, 64): 0.306, (16, 64): 0.297, (32, 64): 0.551, (64, 64): 1.26,
        (128, 64): 0.25, (128, 96): 0.4, (128, 128): 0.54, (128, 144): 0.89,
        (128, 160): 0.56, (128, 176): 1.16, (128, 192): 0.63, (128, 224): 1.27,
        (128, 256): 1.1,
    },
    last_store_us=3.21e-05,
    last_column_us=0.00629,
    persistent_start_us=1.67,
    pair_us=0.0826,
    pair_slowdown=1.047,
    stream_k_slowdown=1.031,
    handover_us=1.67,
    partial_write_us=0.000146,
    partial_read_us=3.06e-05,
    split_k_start_us=1.69,
    late_start_us=0.692,
    uneven_filling=0.773,
    straggling=1,
    reduce_us=0.0964,
    split_slowdown=1.046,
    latency_us=0.205,
    sm_rate=1.09e5,
    l2_rate=1.61e7,
    memory_rate=2.95e6,
    overlap=2.6,
    cluster_packing=0.844,
)  # fmt: skip

PERSISTENT = {
    "sm90": GemmTable(
        (
            PersistentConfig(tile_n=192, sub_tile_n=192),
            PersistentConfig(tile_n=256, sub_tile_n=128),
            PersistentConfig(tile_n=224, sub_tile_n=112),
            *(PersistentConfig(tile_n=n, sub_tile_n=n) for n in (176, 160, 144, 128, 96, 64)),
        ),
        _SM90_COSTS,
    ),
}

LAST_WAVE = {
    "sm90": GemmTable(
        (
            PersistentConfig(tile_n=128, sub_tile_n=128),
            PersistentConfig(tile_n=256, sub_tile_n=128),
            PersistentConfig(tile_n=64, sub_tile_n=64),
        ),
        _SM90_COSTS,
    ),
}

SPLIT_K = {
    "sm90": GemmTable(
        (
            GemmConfig(tile_m=32, tile_n=64, resident_ctas=2),
            GemmConfig(tile_m=32, tile_n=64, resident_ctas=3),
            GemmConfig(tile_m=64, tile_n=64, resident_ctas=2),
            GemmConfig(tile_m=16, tile_n=64, resident_ctas=3),
            GemmConfig(tile_m=8, tile_n=64, resident_ctas=3),
        ),
        _SM90_COSTS,
    ),
}

_MMA_TARGETS = ("sm80", "sm86", "sm89", "sm100", "sm120")
_MMA_CONFIGS = (
    GemmConfig(tile_m=64, tile_n=256),
    GemmConfig(tile_m=32, tile_n=128, resident_ctas=2),
)
MMA = {name: GemmTable(_MMA_CONFIGS, MMA_COSTS[name]) for name in _MMA_TARGETS}

# The grouped GEMM has no fitted constants. Its widest config comes first: only that holds a gate.
GROUPED_WGMMA = {"sm90": tuple(PersistentConfig(tile_n=n, sub_tile_n=128) for n in (256, 128))}
GROUPED_MMA = dict.fromkeys(_MMA_TARGETS, _MMA_CONFIGS)

_TCGEN05_CONFIGS = (
    Tcgen05Config(tile_m=128, tile_n=256),
    Tcgen05Config(tile_m=256, tile_n=256, cluster_ctas=2),
    Tcgen05Config(tile_m=128, tile_n=256, cluster_ctas=2, swap_ab=True),
    Tcgen05Config(tile_m=64, tile_n=128, swap_ab=True),
    Tcgen05Config(tile_m=32, tile_n=128, swap_ab=True),
    Tcgen05Config(tile_m=16, tile_n=128, swap_ab=True),
    Tcgen05Config(tile_m=128, tile_n=128),
)
# An estimate, like the others: NVIDIA specifies 2.25 PFLOPS in bf16 for a B200's 148 SMs.
_TCGEN05_COSTS = replace(MMA_COSTS["sm100"], multiply_rate=1.52e7)
TCGEN05 = {"sm100": GemmTable(_TCGEN05_CONFIGS, _TCGEN05_COSTS)}
GROUPED_TCGEN05 = {"sm100": _TCGEN05_CONFIGS}
