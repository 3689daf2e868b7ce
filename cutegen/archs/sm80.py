"""Ampere for data centres."""

from cutegen.archs.arch import Arch, Feature

SM80 = Arch(
    name="sm80",
    cards="A100, A30",
    capability=(8, 0),
    code="sm_80",
    oldest_cuda=(12, 0),
    sm_count=108,
    shared_bytes=163 * 1024,
    features=frozenset({Feature.CP_ASYNC, Feature.MMA_SYNC}),
)
