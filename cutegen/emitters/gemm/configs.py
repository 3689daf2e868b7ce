"""The GEMM schedules' tile configs and cost constants, by schedule and target.

The first config of a table is the one that serves best when it is the only one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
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
    persistent_start_us: float
    pair_us: float  # extra time to start in clusters of two
    pair_slowdown: float  # the factor on a tile whose CTA must keep in step with its peer CTA
    split_k_start_us: float
    late_start_us: float  # extra time if the SMs have no room for the next kernel's prologue
    reduce_us: float  # the cluster reduction, per halving of K
    split_slowdown: float  # the factor on memory time when CTAs read only parts of rows
    latency_us: float  # a load's latency, which a pipeline spreads over its stages
    sm_rate: float  # the rate at which one SM can load
    l2_rate: float
    memory_rate: float
    overlap: float  # the bounds combine as a norm of this order; infinity would be their maximum
    idle_power: float  # the time grows as (busy SMs / all SMs) to this power, as the clock drops
    cluster_packing: float  # the share of SMs left in use as a cluster doubles past two


# Fitted on an H100 80GB HBM3 by `python -m benchmarks.gemm_candidates`.
_SM90_COSTS = WgmmaCosts(
    block_us={
        (8, 64): 0.048, (16, 64): 0.059, (32, 64): 0.084, (64, 64): 0.11,
        (128, 64): 0.192, (128, 96): 0.264, (128, 128): 0.345, (128, 144): 0.395,
        (128, 160): 0.428, (128, 176): 0.48, (128, 192): 0.496, (128, 224): 0.633,
        (128, 256): 0.663,
    },
    store_us={
        (8, 64): 0.032, (16, 64): 0.038, (32, 64): 0.169, (64, 64): 0.772,
        (128, 64): 0.275, (128, 96): 0.451, (128, 128): 0.591, (128, 144): 0.788,
        (128, 160): 0.832, (128, 176): 0.747, (128, 192): 0.688, (128, 224): 0.971,
        (128, 256): 0.885,
    },
    last_store_us=5.02e-05,
    persistent_start_us=1.47,
    pair_us=0.102,
    pair_slowdown=1.082,
    split_k_start_us=1.67,
    late_start_us=0.384,
    reduce_us=0.0875,
    split_slowdown=1.036,
    latency_us=0.349,
    sm_rate=1.56e5,
    l2_rate=1.27e7,
    memory_rate=2.98e6,
    overlap=2.78,
    idle_power=0.071,
    cluster_packing=0.739,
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
