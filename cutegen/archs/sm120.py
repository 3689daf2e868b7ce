"""Blackwell for workstations and desktops."""

from cutegen.archs.arch import Arch, Feature

SM120 = Arch(
    name="sm120",
    cards="RTX 5090, RTX PRO 6000",
    capability=(12, 0),
    code="sm_120a",
    oldest_cuda=(12, 8),
    sm_count=170,
    shared_bytes=99 * 1024,
    features=frozenset(
        {
            Feature.CP_ASYNC,
            Feature.MMA_SYNC,
            Feature.TMA,
            Feature.CLUSTERS,
            Feature.DEPENDENT_LAUNCH,
            Feature.FP8_MMA_SYNC,
        }
    ),
)
