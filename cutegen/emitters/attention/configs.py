"""The attention schedules' tile configs and constants, by schedule and target.

Each list of configs runs from narrow heads to wide ones. Under batch invariance, only the first
config of each width is used. Where V is wider than every prefill config, each range of its columns
gets a launch of its own.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AttentionConfig:
    """A config serves heads up to `dim` wide in Q and K, and up to `dim_v` wide in V."""

    dim: int
    dim_v: int


@dataclass(frozen=True, kw_only=True)
class PrefillConfig(AttentionConfig):
    block_keys: int
    stages: int = 2  # K and V each have this many
    relative_time: float = 1.0  # per row and column, against other configs of the same width


@dataclass(frozen=True, kw_only=True)
class WgmmaPrefillConfig(PrefillConfig):
    warpgroups: int = 2  # each has 64 query rows
    queries: str = "double"  # a tile's Q stays in "registers", or in a "single" or "double" buffer
    overlap: bool = True  # intra-warpgroup overlap of softmax and PV GEMM, which costs registers


@dataclass(frozen=True, kw_only=True)
class ClusterPrefillConfig(PrefillConfig):
    """K and V move in chunks of 128 columns. K has `stages` of them, and V has one block's."""

    held_chunks: int  # the chunks of Q that stay in registers
    lead_chunks: int  # the chunks of a QK GEMM that are issued before the previous block's PV GEMM


@dataclass(frozen=True, kw_only=True)
class MmaPrefillConfig(PrefillConfig):
    warps: int = 8
    warp_rows: int = 16
    resident_ctas: int = 1
    paired: bool = False  # in the PV GEMM, two warps share their rows and each has half the columns


@dataclass(frozen=True, kw_only=True)
class Tcgen05PrefillConfig(PrefillConfig):
    warpgroups: int = 2  # each has 128 query rows; two CTAs with one each share an SM


@dataclass(frozen=True, kw_only=True)
class PrefillTable:
    sixteen_bit: tuple[PrefillConfig, ...]
    fp8: tuple[PrefillConfig, ...]
    eight_bit_cache: tuple[PrefillConfig, ...]  # K and V are upcast, and so are e4m3 queries
    l2_bytes: int  # how much K and V the tiles in flight can keep in L2


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(AttentionConfig):
    tile_keys: int  # the keys that a consumer warp takes at a time
    step_keys: int  # the keys in one pipeline stage
    stages: int
    consumers: int = 8  # warps
    producers: int = 4  # producer warps


@dataclass(frozen=True, kw_only=True)
class DecodeTable:
    sixteen_bit: tuple[DecodeConfig, ...]  # by the cache's dtype
    eight_bit: tuple[DecodeConfig, ...]
    prefill_speedup: float  # an SM's speed in the prefill kernel over that in the decode kernel
    decode_rows: int = 64  # a request always decodes if q_len * (heads / kv_heads) <= decode_rows
    whole_steps: int = 2  # a work item this short takes less time than merging its splits would


PREFILL_WGMMA = {
    "sm90": PrefillTable(
        sixteen_bit=(
            WgmmaPrefillConfig(64, 64, block_keys=128, warpgroups=3, stages=4),
            WgmmaPrefillConfig(96, 96, block_keys=128, stages=3, queries="registers"),
            WgmmaPrefillConfig(128, 128, block_keys=128, stages=3, queries="registers"),
            WgmmaPrefillConfig(
                128, 128, block_keys=128, warpgroups=3, overlap=False, relative_time=0.95
            ),
            WgmmaPrefillConfig(192, 128, block_keys=128, queries="single"),
            WgmmaPrefillConfig(192, 192, block_keys=96, queries="single"),
            WgmmaPrefillConfig(256, 256, block_keys=80, queries="single"),
            WgmmaPrefillConfig(512, 256, block_keys=32, queries="single"),
        ),
        fp8=(
            WgmmaPrefillConfig(64, 64, block_keys=128, warpgroups=3, stages=4, overlap=False),
            WgmmaPrefillConfig(128, 128, block_keys=128, warpgroups=3, stages=3, overlap=False),
            WgmmaPrefillConfig(192, 128, block_keys=128, warpgroups=3, overlap=False),
            WgmmaPrefillConfig(256, 128, block_keys=128, warpgroups=3, overlap=False),
            WgmmaPrefillConfig(512, 128, block_keys=64, queries="single", overlap=False),
        ),
        eight_bit_cache=(
            WgmmaPrefillConfig(64, 64, block_keys=128, stages=4),
            WgmmaPrefillConfig(128, 128, block_keys=128, stages=3, queries="single"),
            WgmmaPrefillConfig(192, 128, block_keys=128, queries="single"),
            WgmmaPrefillConfig(256, 128, block_keys=96, queries="single"),
            WgmmaPrefillConfig(512, 128, block_keys=32, queries="single"),
        ),
        l2_bytes=20 << 20,
    ),
}

PREFILL_CLUSTER = {
    "sm90": replace(
        PREFILL_WGMMA["sm90"],
        sixteen_bit=(
            ClusterPrefillConfig(512, 512, block_keys=64, stages=5, held_chunks=2, lead_chunks=3),
        ),
        fp8=(),
        eight_bit_cache=(),
    ),
}

_SM80_8_BIT = (
    MmaPrefillConfig(64, 64, block_keys=64, warps=4, warp_rows=32, resident_ctas=2),
    MmaPrefillConfig(128, 128, block_keys=32, warps=4, warp_rows=32, resident_ctas=2),
    MmaPrefillConfig(256, 128, block_keys=64),
    MmaPrefillConfig(512, 128, block_keys=64, warps=4),
)
# At head dim 512, 64 rows of Q take 64 of these targets' 99 KB of shared memory.
_SM86_WIDE = MmaPrefillConfig(512, 256, block_keys=16, warps=4, stages=1)
_SM86_WIDE_8_BIT = MmaPrefillConfig(512, 128, block_keys=32, warps=4, stages=1)
_SM86_8_BIT = (
    MmaPrefillConfig(64, 64, block_keys=64, warps=4, warp_rows=32, resident_ctas=2),
    MmaPrefillConfig(128, 128, block_keys=32, warps=4, warp_rows=32, resident_ctas=2),
    MmaPrefillConfig(256, 128, block_keys=32),
    _SM86_WIDE_8_BIT,
)
_SM86_PREFILL = PrefillTable(
    sixteen_bit=(
        MmaPrefillConfig(64, 64, block_keys=64, warps=4, warp_rows=32, resident_ctas=2),
        MmaPrefillConfig(128, 128, block_keys=32, warps=4, warp_rows=32, stages=1, resident_ctas=2),
        MmaPrefillConfig(192, 128, block_keys=32),
        MmaPrefillConfig(256, 256, block_keys=32, stages=1),
        _SM86_WIDE,
    ),
    fp8=_SM86_8_BIT,
    eight_bit_cache=_SM86_8_BIT,
    l2_bytes=3 << 20,
)
PREFILL_MMA_CP_ASYNC = {
    "sm80": PrefillTable(
        sixteen_bit=(
            MmaPrefillConfig(64, 64, block_keys=128, warps=4, warp_rows=32, resident_ctas=2),
            MmaPrefillConfig(
                128, 128, block_keys=64, warps=4, warp_rows=32, stages=1, resident_ctas=2
            ),
            MmaPrefillConfig(
                192, 128, block_keys=32, warps=4, warp_rows=32, stages=1, resident_ctas=2
            ),
            MmaPrefillConfig(256, 256, block_keys=64, stages=1, paired=True),
            MmaPrefillConfig(512, 256, block_keys=32, warps=4),
        ),
        fp8=_SM80_8_BIT,
        eight_bit_cache=_SM80_8_BIT,
        l2_bytes=16 << 20,
    ),
    "sm86": _SM86_PREFILL,
    "sm89": replace(
        _SM86_PREFILL,
        # FP8 MMAs need registers for partial accumulators, which leaves a warp one m16 row tile.
        fp8=(
            MmaPrefillConfig(64, 64, block_keys=128, warps=4, resident_ctas=2),
            MmaPrefillConfig(128, 128, block_keys=64, warps=4, resident_ctas=2),
            MmaPrefillConfig(256, 128, block_keys=64),
            _SM86_WIDE_8_BIT,
        ),
        l2_bytes=20 << 20,
    ),
    # The TMA schedule has tiles of at least 128 rows, which do not fit sm120 at head dim 512.
    "sm120": PrefillTable(
        sixteen_bit=(_SM86_WIDE,),
        fp8=(_SM86_WIDE_8_BIT,),
        eight_bit_cache=(_SM86_WIDE_8_BIT,),
        l2_bytes=20 << 20,
    ),
}

_SM100_8_BIT = (
    MmaPrefillConfig(64, 64, block_keys=64, warp_rows=32, stages=4),
    MmaPrefillConfig(128, 128, block_keys=32, warp_rows=32, stages=4),
    MmaPrefillConfig(256, 128, block_keys=64, stages=4),
    MmaPrefillConfig(512, 128, block_keys=64),
)
_SM120_8_BIT = (
    MmaPrefillConfig(64, 64, block_keys=64, warp_rows=32),
    MmaPrefillConfig(128, 128, block_keys=64),
    MmaPrefillConfig(256, 128, block_keys=32),
)
PREFILL_MMA_TMA = {
    "sm100": PrefillTable(
        sixteen_bit=(
            MmaPrefillConfig(64, 64, block_keys=64, warp_rows=32, stages=4),
            MmaPrefillConfig(128, 128, block_keys=32, warp_rows=32, stages=4),
            MmaPrefillConfig(192, 128, block_keys=32, warp_rows=32, stages=4),
            MmaPrefillConfig(256, 256, block_keys=64),
            MmaPrefillConfig(512, 256, block_keys=32),
        ),
        fp8=_SM100_8_BIT,
        eight_bit_cache=_SM100_8_BIT,
        l2_bytes=40 << 20,
    ),
    "sm120": PrefillTable(
        sixteen_bit=(
            MmaPrefillConfig(64, 64, block_keys=64, warp_rows=32),
            MmaPrefillConfig(128, 128, block_keys=64),
            MmaPrefillConfig(192, 128, block_keys=32),
            MmaPrefillConfig(256, 256, block_keys=32, stages=1),
        ),
        fp8=_SM120_8_BIT,
        eight_bit_cache=_SM120_8_BIT,
        l2_bytes=20 << 20,
    ),
}

# These relative times are estimates from NVIDIA's specifications, and none was measured. A tile of
# 128 rows reads K and V from L2 twice as often. With blocks of 64 keys, its QK GEMM also needs 1.5
# times the bandwidth of shared memory.
PREFILL_TCGEN05 = {
    "sm100": PrefillTable(
        sixteen_bit=(
            Tcgen05PrefillConfig(64, 64, block_keys=128, stages=4),
            Tcgen05PrefillConfig(64, 64, block_keys=128, warpgroups=1, relative_time=1.1),
            Tcgen05PrefillConfig(128, 128, block_keys=128),
            Tcgen05PrefillConfig(128, 128, block_keys=64, warpgroups=1, relative_time=1.25),
        ),
        fp8=(),
        eight_bit_cache=(
            Tcgen05PrefillConfig(64, 64, block_keys=128, stages=4),
            Tcgen05PrefillConfig(128, 128, block_keys=128),
        ),
        l2_bytes=PREFILL_MMA_TMA["sm100"].l2_bytes,
    ),
}

_SM80_DECODE = DecodeTable(
    sixteen_bit=(
        DecodeConfig(64, 64, tile_keys=32, step_keys=128, stages=3),
        DecodeConfig(128, 128, tile_keys=16, step_keys=64, stages=3, consumers=4),
        DecodeConfig(256, 256, tile_keys=16, step_keys=32, stages=2, consumers=4),
        DecodeConfig(512, 512, tile_keys=16, step_keys=16, stages=3, consumers=4),
    ),
    eight_bit=(
        DecodeConfig(64, 64, tile_keys=32, step_keys=256, stages=3),
        DecodeConfig(128, 128, tile_keys=32, step_keys=128, stages=2),
        DecodeConfig(256, 256, tile_keys=16, step_keys=64, stages=2, consumers=4),
        DecodeConfig(512, 512, tile_keys=16, step_keys=32, stages=3, consumers=4),
    ),
    prefill_speedup=1.8,
)
_SM86_DECODE = DecodeTable(
    sixteen_bit=(
        DecodeConfig(64, 64, tile_keys=16, step_keys=64, stages=3),
        DecodeConfig(128, 128, tile_keys=16, step_keys=64, stages=2, consumers=4),
        DecodeConfig(256, 256, tile_keys=16, step_keys=32, stages=2, consumers=2),
        DecodeConfig(512, 512, tile_keys=16, step_keys=16, stages=2, consumers=2),
    ),
    eight_bit=(
        DecodeConfig(64, 64, tile_keys=32, step_keys=128, stages=3),
        DecodeConfig(128, 128, tile_keys=32, step_keys=128, stages=2, consumers=4),
        DecodeConfig(256, 256, tile_keys=16, step_keys=32, stages=4, consumers=2),
        DecodeConfig(512, 512, tile_keys=16, step_keys=16, stages=4, consumers=2),
    ),
    prefill_speedup=1.8,
)
DECODE = {
    "sm80": _SM80_DECODE,
    "sm86": _SM86_DECODE,
    "sm89": _SM86_DECODE,  # sm89 and sm120 have as much shared memory as sm86
    "sm90": DecodeTable(
        sixteen_bit=(
            DecodeConfig(64, 64, tile_keys=32, step_keys=128, stages=3),
            DecodeConfig(128, 128, tile_keys=16, step_keys=64, stages=3),
            DecodeConfig(192, 128, tile_keys=16, step_keys=64, stages=3, consumers=4),
            DecodeConfig(256, 256, tile_keys=16, step_keys=64, stages=2, consumers=4),
            DecodeConfig(512, 512, tile_keys=16, step_keys=16, stages=4, consumers=4),
        ),
        eight_bit=(
            DecodeConfig(64, 64, tile_keys=32, step_keys=256, stages=3),
            DecodeConfig(128, 128, tile_keys=32, step_keys=128, stages=3),
            DecodeConfig(192, 128, tile_keys=32, step_keys=128, stages=3, consumers=4),
            DecodeConfig(256, 256, tile_keys=16, step_keys=64, stages=3, consumers=4),
            DecodeConfig(512, 512, tile_keys=16, step_keys=32, stages=4, consumers=4),
        ),
        prefill_speedup=3.3,
    ),
    "sm100": replace(
        _SM80_DECODE,
        sixteen_bit=tuple(replace(x, stages=4) for x in _SM80_DECODE.sixteen_bit),
        eight_bit=tuple(replace(x, stages=4, consumers=4) for x in _SM80_DECODE.eight_bit),
    ),
    "sm120": _SM86_DECODE,
}
