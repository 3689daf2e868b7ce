"""Blackwell for workstations and desktops."""

from dataclasses import replace

from cutegen.archs.arch import Arch, Chip, Feature
from cutegen.archs.attention import WarpLayout
from cutegen.archs.mma import MmaCosts
from cutegen.archs.sm86 import SM86

_COSTS = MmaCosts(multiply_rate=1.2e6, unpack_us=0.06, sm_rate=7e4, l2_rate=6e6, memory_rate=1.8e6)
_BYTES = (
    WarpLayout(64, 64, block_keys=64, warp_rows=32),
    WarpLayout(128, 128, block_keys=64),
    WarpLayout(256, 128, block_keys=32),
)
# The GEMMs' tiles and decoding are those of sm86, which has the same shared memory.
_ATTENTION = replace(
    SM86.attention,
    halves=(
        WarpLayout(64, 64, block_keys=64, warp_rows=32),
        WarpLayout(128, 128, block_keys=64),
        WarpLayout(192, 128, block_keys=32),
        WarpLayout(256, 256, block_keys=32, stages=1),
    ),
    fp8=_BYTES,
    widened=_BYTES,
    l2_bytes=20 << 20,
)

SM120 = Arch(
    name="sm120",
    cards="RTX 5090, RTX PRO 6000",
    capability=(12, 0),
    code="sm_120f",  # a family target, so that its bundles also serve its relatives
    oldest_cuda=(12, 9),
    sm_count=170,
    shared_bytes=99 * 1024,
    features=frozenset(Feature) - {Feature.WGMMA, Feature.CLUSTERS},
    relatives=(
        Chip(
            name="sm121",
            cards="DGX Spark",
            capability=(12, 1),
            code="sm_121a",
            oldest_cuda=(12, 9),
            sm_count=48,
        ),
    ),
    gemm=replace(SM86.gemm, costs=_COSTS),
    marlin=replace(SM86.marlin, costs=_COSTS),
    attention=_ATTENTION,
)
