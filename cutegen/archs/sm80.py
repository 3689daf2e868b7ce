"""Ampere for data centres."""

from cutegen.archs.arch import Arch, Chip

SM80 = Arch(
    name="sm80",
    cards="A100, A30",
    capability=(8, 0),
    code="sm_80",
    oldest_cuda=(12, 0),
    sm_count=108,
    shared_bytes=163 * 1024,
    relatives=(
        Chip(
            name="sm87",
            cards="Jetson Orin",
            capability=(8, 7),
            code="sm_87",
            oldest_cuda=(12, 0),
            sm_count=16,
            tegra=True,
        ),
    ),
)
