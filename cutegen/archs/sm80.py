"""Ampere for data centres."""

from cutegen.archs.arch import Arch, Chip
from cutegen.archs.attention import AttentionMenu, DecodeLayout, WarpLayout
from cutegen.archs.gemm import GemmMenu, MmaLayout
from cutegen.archs.marlin import MarlinLayout, MarlinMenu
from cutegen.archs.mma import MmaCosts

_COSTS = MmaCosts(
    multiply_rate=2.9e6, unpack_us=0.12, sm_rate=5e4, l2_rate=4.5e6, memory_rate=1.9e6
)
_TILES = (
    MmaLayout(tile_m=64, tile_n=256, resident_ctas=1),
    MmaLayout(tile_m=32, tile_n=128, resident_ctas=2),
)
_MARLIN = (
    MarlinLayout(widths=(16, 32, 48, 64), slabs=2, resident_ctas=1),
    MarlinLayout(widths=(8, 16), slabs=1, resident_ctas=2),
    MarlinLayout(widths=(8, 16, 24, 32), slabs=2, resident_ctas=1),
)
_BYTES = (
    WarpLayout(64, 64, block_keys=64, warps=4, warp_rows=32, resident_ctas=2),
    WarpLayout(128, 128, block_keys=32, warps=4, warp_rows=32, resident_ctas=2),
    WarpLayout(256, 128, block_keys=64),
)
_ATTENTION = AttentionMenu(
    halves=(
        WarpLayout(64, 64, block_keys=128, warps=4, warp_rows=32, resident_ctas=2),
        WarpLayout(128, 128, block_keys=64, warps=4, warp_rows=32, stages=1, resident_ctas=2),
        WarpLayout(192, 128, block_keys=32, warps=4, warp_rows=32, stages=1, resident_ctas=2),
        WarpLayout(256, 256, block_keys=64, stages=1, paired=True),
    ),
    fp8=_BYTES,
    widened=_BYTES,
    l2_bytes=16 << 20,
    decode_halves=(
        DecodeLayout(64, 64, tile_keys=32, step_keys=128, stages=3),
        DecodeLayout(128, 128, tile_keys=16, step_keys=64, stages=3, consumers=4),
        DecodeLayout(256, 256, tile_keys=16, step_keys=32, stages=2, consumers=4),
    ),
    decode_bytes=(
        DecodeLayout(64, 64, tile_keys=32, step_keys=256, stages=3),
        DecodeLayout(128, 128, tile_keys=32, step_keys=128, stages=2),
        DecodeLayout(256, 256, tile_keys=16, step_keys=64, stages=2, consumers=4),
    ),
    decode_rows=64,
    prefill_lead=1.8,
    whole_steps=2,
)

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
    gemm=GemmMenu(_TILES, _TILES, _COSTS),
    marlin=MarlinMenu(_MARLIN, _COSTS),
    attention=_ATTENTION,
)
