"""Ada. It has the shared memory of sm86, and so most of its layouts."""

from dataclasses import replace

from cutegen.archs.arch import Arch, Feature
from cutegen.archs.attention import WarpLayout
from cutegen.archs.mma import MmaCosts
from cutegen.archs.sm86 import SM86

_COSTS = MmaCosts(multiply_rate=2.5e6, unpack_us=0.07, sm_rate=7e4, l2_rate=4e6, memory_rate=0.86e6)
# FP8 products take registers for partial sums, which leaves a warp one strip of rows.
_FP8 = (
    WarpLayout(64, 64, block_keys=128, warps=4, resident_ctas=2),
    WarpLayout(128, 128, block_keys=64, warps=4, resident_ctas=2),
    WarpLayout(256, 128, block_keys=64),
)

SM89 = Arch(
    name="sm89",
    cards="L40S, L4, RTX 40 series",
    capability=(8, 9),
    code="sm_89",
    oldest_cuda=(12, 4),
    sm_count=142,
    shared_bytes=99 * 1024,
    features=frozenset({Feature.FP8_CONVERSIONS, Feature.FP8_MMA_SYNC}),
    gemm=replace(SM86.gemm, costs=_COSTS),
    marlin=replace(SM86.marlin, costs=_COSTS),
    attention=replace(SM86.attention, fp8=_FP8, l2_bytes=20 << 20),
)
