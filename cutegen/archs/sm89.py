"""Ada."""

from cutegen.archs.arch import Arch, Feature

SM89 = Arch(
    name="sm89",
    cards="L40S, L4, RTX 40 series",
    capability=(8, 9),
    code="sm_89",
    oldest_cuda=(12, 4),
    sm_count=142,
    shared_bytes=99 * 1024,
    features=frozenset({Feature.FP8_CONVERSIONS, Feature.FP8_MMA_SYNC}),
)
