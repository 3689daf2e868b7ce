"""The MoE GEMM's tile configs, by target."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    """A tile shape. The spec has these fields under the same names."""

    tile_m: int  # tokens
    tile_n: int  # weight rows
    sub_tiles: int = 1  # the m16 row tiles of a warp
    atoms: int = 1  # the depth of a stage, in units of 128 bytes
    resident_ctas: int = 1  # the CTAs that share an SM, which sets the number of stages


# A small tile leaves half of the SM to the next kernel, which loads its first weights meanwhile.
_SMALL = ExpertConfig(tile_m=16, tile_n=64, atoms=2, resident_ctas=2)
_MEDIUM = ExpertConfig(tile_m=32, tile_n=128, sub_tiles=2, resident_ctas=2)
_MMA_SMALL = ExpertConfig(tile_m=32, tile_n=64, resident_ctas=2)
_MMA_LARGE = ExpertConfig(tile_m=80, tile_n=256, sub_tiles=2)
_MMA_LARGE_99_KB = ExpertConfig(tile_m=96, tile_n=128)  # the largest tile with three stages there

# The first config of a table is the one that serves best when it is the only one.
CONFIGS = {
    "sm90": (ExpertConfig(tile_m=128, tile_n=256, sub_tiles=2), _MEDIUM, _SMALL),
    **dict.fromkeys(("sm80", "sm100"), (_MMA_LARGE, _MMA_SMALL)),
    **dict.fromkeys(("sm86", "sm89", "sm120"), (_MMA_LARGE_99_KB, _MMA_SMALL)),
}
BLOCKWISE_CONFIGS = {"sm90": (_MEDIUM, _SMALL)}
