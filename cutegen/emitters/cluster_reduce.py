"""The clusters and shared memory of cluster_sum.cuh, which adds up the parts of a split K."""

import math

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Barriers
from cutegen.core.roles import Role
from cutegen.core.tile import Buffer, Tile

SPLITS = (1, 2, 4, 8)  # up to the largest cluster that every Hopper card runs


def usable_sms(sm_count: int, splits: int, packing: float) -> float:
    """Each doubling of a cluster past two CTAs leaves the share `packing` of the SMs in use."""
    return sm_count * math.pow(packing, max(math.log2(splits) - 1, 0))


def cluster_sum(tokens: int, consumer: Role) -> tuple[Buffer, Barriers]:
    """A slot of an inbox holds 16 rows by 8 tokens, four values a lane, from one other CTA."""
    slots = max(ceil_div(tokens // 8, n) * (n - 1) for n in SPLITS)
    tile = Tile(DataType.f32, slots, WARP_THREADS * 4)
    return (
        Buffer("inbox", tile, consumer.warps, "the cluster's partial sums"),
        Barriers("delivered", consumer.warps, "one barrier for each warp's inbox"),
    )
