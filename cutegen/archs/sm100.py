"""Blackwell for data centres."""

from cutegen.archs.arch import Arch, Feature

SM100 = Arch(
    name="sm100",
    cards="B200",
    capability=(10, 0),
    code="sm_100a",
    oldest_cuda=(12, 8),
    sm_count=148,
    shared_bytes=227 * 1024,
    features=frozenset(
        {
            Feature.CP_ASYNC,
            Feature.MMA_SYNC,
            Feature.TMA,
            Feature.CLUSTERS,
            Feature.DEPENDENT_LAUNCH,
            Feature.TCGEN05,
        }
    ),
)
