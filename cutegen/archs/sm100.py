"""Blackwell for data centres. Its default kernels use mma.sync, and its opt-in ones tcgen05."""

from cutegen.archs.arch import Arch, Chip, Feature

SM100 = Arch(
    name="sm100",
    cards="B200",
    capability=(10, 0),
    code="sm_100f",  # a family target, so that its bundles also serve its relatives
    oldest_cuda=(12, 9),
    sm_count=148,
    shared_bytes=227 * 1024,
    features=frozenset(
        {
            Feature.FP8_CONVERSIONS,
            Feature.TMA,
            Feature.DEPENDENT_LAUNCH,
            Feature.REGISTER_REALLOCATION,
        }
    ),
    emulated=frozenset({Feature.FP8_MMA_SYNC}),
    opt_in=frozenset({Feature.TCGEN05, Feature.CLUSTERS}),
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
)
