"""The terms in which a target lists its GEMM layouts and states their costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PersistentLayout:
    """128 tokens on wgmma's M side, by tile_n weight rows."""

    tile_n: int
    slab_n: int  # the width of one wgmma


@dataclass(frozen=True)
class SplitKLayout:
    """64 weight rows on wgmma's M side, by tile_m tokens."""

    tile_m: int
    resident_ctas: int  # how many fit on an SM, which sets the depth of the pipeline


@dataclass(frozen=True)
class GemmMenu:
    layouts: tuple[PersistentLayout | SplitKLayout, ...]
