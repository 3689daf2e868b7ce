"""The terms in which a target lists its GEMM layouts and states their costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PersistentLayout:
    """Tokens on wgmma's M side; two consumer warpgroups take 64 rows each at a time."""

    tile_m: int
    tile_n: int
    slab_n: int  # the width of one wgmma
    cluster_m: int = 1  # CTAs along M, which share B by multicast
    cluster_n: int = 1  # CTAs along N, which share A
    partials: int = 1
    overlap: int = 1


@dataclass(frozen=True)
class SplitKLayout:
    """Weights on wgmma's M side, 64 to a consumer warpgroup, and tokens on its N side."""

    tile_m: int
    tile_n: int
    slab_m: int  # the tokens of one warpgroup
    resident_ctas: int  # how many fit on an SM, which sets the depth of the pipeline


@dataclass(frozen=True)
class GemmMenu:
    layouts: tuple[PersistentLayout | SplitKLayout, ...]
