"""Hopper."""

from cutegen.archs.arch import Arch, Feature
from cutegen.archs.gemm import GemmMenu, PersistentLayout, SplitKLayout

_GEMM = GemmMenu((PersistentLayout(128,256,128,2,1),PersistentLayout(256,112,112,1,2),PersistentLayout(128,192,192),SplitKLayout(64,64,64,2),SplitKLayout(8,64,8,2),SplitKLayout(128,128,128,1),SplitKLayout(128,64,64,1)))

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
