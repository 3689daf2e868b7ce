"""Ampere for workstations and desktops."""

from cutegen.archs.arch import Arch

SM86 = Arch(
    name="sm86",
    cards="A40, A10, RTX 30 series",
    capability=(8, 6),
    code="sm_86",
    oldest_cuda=(12, 0),
    sm_count=84,
    shared_bytes=99 * 1024,
    prefetch_lines=False,  # XQA's authors found it slower on these cards
)
