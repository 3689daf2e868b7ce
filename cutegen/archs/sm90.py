"""Hopper."""

from cutegen.archs.arch import Arch, Feature
from cutegen.archs.gemm import GemmMenu, PersistentLayout, SplitKLayout

_GEMM = GemmMenu((*(PersistentLayout(n,s) for n,s in [(192,192),(256,128),(224,112),(176,176),(160,160),(144,144),(128,128),(96,96),(64,64)]),
 *(SplitKLayout(*x) for x in [(64,2),(8,3),(8,2),(16,3),(16,2),(32,3),(32,2)])))

SM90 = Arch(
    name="sm90",
    cards="H100, H200",
    capability=(9, 0),
    code="sm_90a",
    oldest_cuda=(12, 4),
    sm_count=132,
    shared_bytes=227 * 1024,
    features=frozenset({Feature.CP_ASYNC, Feature.MMA_SYNC, Feature.TMA, Feature.CLUSTERS, Feature.DEPENDENT_LAUNCH, Feature.WGMMA}),
    ops=frozenset({"blockwise_gemm", "quantize_fp8"}),
    gemm=_GEMM,
)
