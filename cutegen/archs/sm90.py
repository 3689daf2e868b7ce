"""Hopper."""

from cutegen.archs.arch import Arch, Feature
from cutegen.archs.attention import AttentionLayout, AttentionMenu, DecodeLayout
from cutegen.archs.gemm import GemmCosts, GemmMenu, PersistentLayout, SplitKLayout
from cutegen.archs.marlin import MarlinCosts, MarlinLayout, MarlinMenu

_GEMM = GemmMenu(
    layouts=(
        PersistentLayout(tile_n=192, slab_n=192),
        PersistentLayout(tile_n=256, slab_n=128),
        PersistentLayout(tile_n=224, slab_n=112),
        *(PersistentLayout(tile_n=n, slab_n=n) for n in (176, 160, 144, 128, 96, 64)),
        SplitKLayout(tile_m=32, resident_ctas=2),
        SplitKLayout(tile_m=32, resident_ctas=3),
        SplitKLayout(tile_m=64, resident_ctas=2),
        SplitKLayout(tile_m=16, resident_ctas=3),
        SplitKLayout(tile_m=8, resident_ctas=3),
    ),
    grouped=tuple(PersistentLayout(tile_n=n, slab_n=128) for n in (256, 128)),
    # Fitted on an H100 80GB HBM3 by `python -m benchmarks.gemm_candidates`.
    costs=GemmCosts(
        block_us={
            (8, 64): 0.048, (16, 64): 0.059, (32, 64): 0.084, (64, 64): 0.11,
            (128, 64): 0.192, (128, 96): 0.264, (128, 128): 0.345, (128, 144): 0.395,
            (128, 160): 0.428, (128, 176): 0.48, (128, 192): 0.496, (128, 224): 0.633,
            (128, 256): 0.663,
        },
        store_us={
            (8, 64): 0.032, (16, 64): 0.038, (32, 64): 0.169, (64, 64): 0.772,
            (128, 64): 0.275, (128, 96): 0.451, (128, 128): 0.591, (128, 144): 0.788,
            (128, 160): 0.832, (128, 176): 0.747, (128, 192): 0.688, (128, 224): 0.971,
            (128, 256): 0.885,
        },
        last_store_us=5.02e-05,
        persistent_start_us=1.47,
        pair_us=0.102,
        pair_slowdown=1.082,
        split_k_start_us=1.67,
        late_start_us=0.384,
        reduce_us=0.0875,
        split_slowdown=1.036,
        latency_us=0.349,
        sm_rate=1.56e5,
        l2_rate=1.27e7,
        memory_rate=2.98e6,
        overlap=2.78,
        idle_power=0.071,
        cluster_packing=0.739,
    ),
)  # fmt: skip

_MARLIN = MarlinMenu(
    layouts=(
        MarlinLayout(widths=(16, 32, 48, 64), slabs=1, resident_ctas=1),
        MarlinLayout(widths=(16, 32, 48, 64, 80, 96, 112, 128, 144), slabs=2, resident_ctas=1),
        MarlinLayout(widths=(8, 16, 24, 32), slabs=1, resident_ctas=2),
        MarlinLayout(widths=(16, 24, 32, 40, 48, 64), slabs=2, resident_ctas=1),
    ),
    # Fitted on an H100 80GB HBM3 by `python -m benchmarks.marlin_candidates`. Its problems
    # leave late_start_us and wave_us open, so those are estimates.
    costs=MarlinCosts(
        dequantize_us=0.0974,
        multiply_us=0.00212,
        alone=1.08,
        paired=0.689,
        rounding=1.15,
        cluster_packing=0.623,
        latency_us=0.0642,
        tile_us=0.688,
        store_us=0.00239,
        start_us=3.17,
        late_start_us=0.8,
        wave_us=1,
        reduce_us=0.416,
        sort_us=2.84,
        l2_rate=7.11e6,
        memory_rate=2.95e6,
        overlap=3.15,
    ),
)

_ATTENTION = AttentionMenu(
    halves=(
        AttentionLayout(64, 64, block_keys=128, warpgroups=3, stages=4),
        AttentionLayout(96, 96, block_keys=128, stages=3, queries="registers"),
        AttentionLayout(128, 128, block_keys=128, stages=3, queries="registers"),
        AttentionLayout(128, 128, block_keys=128, warpgroups=3, overlap=False, cost=0.95),
        AttentionLayout(192, 128, block_keys=128, queries="single"),
        AttentionLayout(192, 192, block_keys=96, queries="single"),
        AttentionLayout(256, 256, block_keys=80, queries="single"),
    ),
    fp8=(
        AttentionLayout(64, 64, block_keys=128, warpgroups=3, stages=4, overlap=False),
        AttentionLayout(128, 128, block_keys=128, warpgroups=3, stages=3, overlap=False),
        AttentionLayout(192, 128, block_keys=128, warpgroups=3, overlap=False),
        AttentionLayout(256, 128, block_keys=128, warpgroups=3, overlap=False),
    ),
    widened=(
        AttentionLayout(64, 64, block_keys=128, stages=4),
        AttentionLayout(128, 128, block_keys=128, stages=3, queries="single"),
        AttentionLayout(192, 128, block_keys=128, queries="single"),
        AttentionLayout(256, 128, block_keys=96, queries="single"),
    ),
    l2_bytes=20 << 20,
    decode_halves=(
        DecodeLayout(64, 64, tile_keys=32, step_keys=128, stages=3),
        DecodeLayout(128, 128, tile_keys=16, step_keys=64, stages=3),
        DecodeLayout(192, 128, tile_keys=16, step_keys=64, stages=3, consumers=4),
        DecodeLayout(256, 256, tile_keys=16, step_keys=64, stages=2, consumers=4),
    ),
    decode_bytes=(
        DecodeLayout(64, 64, tile_keys=32, step_keys=256, stages=3),
        DecodeLayout(128, 128, tile_keys=32, step_keys=128, stages=3),
        DecodeLayout(192, 128, tile_keys=32, step_keys=128, stages=3, consumers=4),
        DecodeLayout(256, 256, tile_keys=16, step_keys=64, stages=3, consumers=4),
    ),
    decode_rows=64,
    prefill_lead=3.3,
    whole_steps=2,
)

SM90 = Arch(
    name="sm90",
    cards="H100, H200",
    capability=(9, 0),
    code="sm_90a",
    oldest_cuda=(12, 4),
    sm_count=132,
    shared_bytes=227 * 1024,
    features=frozenset(Feature) - {Feature.FP8_MMA_SYNC},
    emulated=frozenset({Feature.FP8_MMA_SYNC}),
    attention=_ATTENTION,
    marlin=_MARLIN,
    gemm=_GEMM,
)
