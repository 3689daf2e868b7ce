"""Blackwell for data centres. Its kernels use mma.sync, and not tcgen05."""

from dataclasses import replace

from cutegen.archs.arch import Arch, Chip, Feature
from cutegen.archs.attention import WarpLayout
from cutegen.archs.mma import MmaCosts
from cutegen.archs.sm80 import SM80

_COSTS = MmaCosts(multiply_rate=4e6, unpack_us=0.09, sm_rate=9e4, l2_rate=1e7, memory_rate=7.7e6)
_BYTES = (
    WarpLayout(64, 64, block_keys=64, warp_rows=32, stages=4),
    WarpLayout(128, 128, block_keys=32, warp_rows=32, stages=4),
    WarpLayout(256, 128, block_keys=64, stages=4),
)
# The GEMMs' tiles are those of sm80, and so is decoding, with deeper rings.
_ATTENTION = replace(
    SM80.attention,
    halves=(
        WarpLayout(64, 64, block_keys=64, warp_rows=32, stages=4),
        WarpLayout(128, 128, block_keys=32, warp_rows=32, stages=4),
        WarpLayout(192, 128, block_keys=32, warp_rows=32, stages=4),
        WarpLayout(256, 256, block_keys=64),
    ),
    fp8=_BYTES,
    widened=_BYTES,
    l2_bytes=40 << 20,
    decode_bytes=tuple(replace(x, stages=4, consumers=4) for x in SM80.attention.decode_bytes),
    decode_halves=tuple(replace(x, stages=4) for x in SM80.attention.decode_halves),
)

SM100 = Arch(
    name="sm100",
    cards="B200",
    capability=(10, 0),
    code="sm_100f",  # a family target, so that its bundles also serve its relatives
    oldest_cuda=(12, 9),
    sm_count=148,
    shared_bytes=227 * 1024,
    features=frozenset(Feature) - {Feature.WGMMA, Feature.CLUSTERS, Feature.FP8_MMA_SYNC},
    emulated=frozenset({Feature.FP8_MMA_SYNC}),
    relatives=(
        Chip(
            name="sm103",
            cards="B300",
            capability=(10, 3),
            code="sm_103a",
            oldest_cuda=(12, 9),
            sm_count=148,
        ),
    ),
    gemm=replace(SM80.gemm, costs=_COSTS),
    marlin=replace(SM80.marlin, costs=_COSTS),
    attention=_ATTENTION,
)
