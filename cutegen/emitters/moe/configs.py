"""The MoE GEMM's tile configs and cost constants, by target."""

from dataclasses import dataclass, replace

from cutegen.emitters.mma_costs import MMA_COSTS, MmaCosts


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    """A tile shape. The spec has these fields under the same names."""

    tile_m: int  # tokens
    tile_n: int  # weight rows
    sub_tiles: int = 1  # the m16 row tiles of a warp
    atoms: int = 1  # the depth of a stage, in units of 128 bytes
    gather_warps: int = 2  # the activation producers, where TMA loads the weights
    resident_ctas: int = 1  # the CTAs that share an SM, which sets the number of stages


# A small tile leaves half of the SM to the next kernel, which loads its first weights meanwhile.
_SMALL = ExpertConfig(tile_m=16, tile_n=64, atoms=2, resident_ctas=2)
_MEDIUM = ExpertConfig(tile_m=64, tile_n=128, atoms=2)
_LARGE = ExpertConfig(tile_m=128, tile_n=256, sub_tiles=2, gather_warps=4)
_MMA_SMALL = ExpertConfig(tile_m=32, tile_n=64, resident_ctas=2)
_MMA_LARGE = ExpertConfig(tile_m=80, tile_n=256, sub_tiles=2)
_MMA_LARGE_99_KB = ExpertConfig(tile_m=96, tile_n=128)  # the largest tile with three stages there

# The first config of a table is the one that serves best when it is the only one.
CONFIGS = {
    "sm90": (_LARGE, _MEDIUM, _SMALL),
    **dict.fromkeys(("sm80", "sm100"), (_MMA_LARGE, _MMA_SMALL)),
    **dict.fromkeys(("sm86", "sm89", "sm120"), (_MMA_LARGE_99_KB, _MMA_SMALL)),
}
# Each token's block scale takes registers, so the largest tile is lower.
BLOCKWISE_CONFIGS = {"sm90": (replace(_LARGE, tile_m=96), _MEDIUM, _SMALL)}

# sm90's rates are those that whole layers reach on an H100.
COSTS = MMA_COSTS | {
    "sm90": MmaCosts(multiply_rate=5e6, unpack_us=0, sm_rate=6e4, l2_rate=9e6, memory_rate=3.05e6)
}
