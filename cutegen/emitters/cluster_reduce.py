"""The cluster sizes and shared memory of the split-K reduction in sync/cluster_reduce.cuh."""

import math

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Barriers
from cutegen.core.roles import Role
from cutegen.core.tile import Buffer, Tile

SPLITS = (1, 2, 4, 8)  # up to the largest cluster that every Hopper card runs


def usable_sms(sm_count: int, splits: int, packing: float) -> float:
    """Return the SMs that clusters can fill. Each doubling past two leaves `packing` of them."""
    return sm_count * math.pow(packing, max(math.log2(splits) - 1, 0))


def reduction_regions(tokens: int, consumer: Role) -> tuple[Buffer, Barriers]:
    """Return each warp's inbox and its barrier.

    An inbox slot holds 16 rows by 8 tokens from one peer CTA, which is four values per lane.
    """
    slots = max(ceil_div(tokens // 8, n) * (n - 1) for n in SPLITS)
    tile = Tile(DataType.f32, slots, WARP_THREADS * 4)
    return (
        Buffer("inbox", tile, consumer.warps, "the peer CTAs' partial accumulators"),
        Barriers("delivered", consumer.warps, "one barrier for each warp's inbox"),
    )
