"""Blackwell for workstations and desktops."""

from cutegen.archs.arch import Arch, Chip, Feature

SM120 = Arch(
    name="sm120",
    cards="RTX 5090, RTX PRO 6000",
    capability=(12, 0),
    code="sm_120f",  # a family target, so that its bundles also serve its relatives
    oldest_cuda=(12, 9),
    sm_count=170,
    shared_bytes=99 * 1024,
    features=frozenset(
        {
            Feature.FP8_CONVERSIONS,
            Feature.FP8_MMA_SYNC,
            Feature.TMA,
            Feature.DEPENDENT_LAUNCH,
            Feature.REGISTER_REALLOCATION,
        }
    ),
    opt_in=frozenset({Feature.BLOCK_SCALED_MMA}),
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
)
