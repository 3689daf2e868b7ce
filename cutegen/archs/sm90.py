"""Hopper."""

from cutegen.archs.arch import Arch, Feature

SM90 = Arch(
    name="sm90",
    cards="H100, H200",
    capability=(9, 0),
    code="sm_90a",
    oldest_cuda=(12, 4),
    sm_count=132,
    shared_bytes=227 * 1024,
    features=frozenset(
        {
            Feature.FP8_CONVERSIONS,
            Feature.TMA,
            Feature.CLUSTERS,
            Feature.DEPENDENT_LAUNCH,
            Feature.REGISTER_REALLOCATION,
            Feature.WGMMA,
        }
    ),
    emulated=frozenset({Feature.FP8_MMA_SYNC}),
    evict_first_keys=True,  # it is measured only here
)
