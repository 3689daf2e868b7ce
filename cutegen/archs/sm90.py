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
            (8, 64): 0.043, (16, 64): 0.046, (32, 64): 0.061, (64, 64): 0.109,
            (128, 64): 0.214, (128, 96): 0.309, (128, 128): 0.386, (128, 144): 0.445,
            (128, 160): 0.467, (128, 176): 0.547, (128, 192): 0.547, (128, 224): 0.709,
            (128, 256): 0.758,
        },
        store_us={
            (8, 64): 0.04, (16, 64): 0.049, (32, 64): 0.061, (64, 64): 0.108,
            (128, 64): 0.203, (128, 96): 0.295, (128, 128): 0.446, (128, 144): 0.506,
            (128, 160): 0.615, (128, 176): 0.505, (128, 192): 0.54, (128, 224): 0.687,
            (128, 256): 0.717,
        },
        last_store_us=4.96e-05,
        persistent_start_us=1.6,
        pair_us=0.184,
        pair_slowdown=1.029,
        split_k_start_us=1.72,
        late_start_us=0.433,
        reduce_us=0.182,
        split_slowdown=1.035,
        latency_us=0.529,
        sm_rate=1.03e5,
        l2_rate=1.42e7,
        memory_rate=3.02e6,
        overlap=3.04,
        idle_power=0.178,
        cluster_packing=0.816,
    ),
)  # fmt: skip

_MARLIN = MarlinMenu(
    layouts=(
        MarlinLayout(widths=(16, 32, 48, 64), slabs=1, resident_ctas=1),
        MarlinLayout(widths=(16, 32, 48, 64, 80, 96, 112, 128, 144), slabs=2, resident_ctas=1),
        MarlinLayout(widths=(8, 16, 24, 32), slabs=1, resident_ctas=2),
        MarlinLayout(widths=(16, 24, 32, 40, 48, 64), slabs=2, resident_ctas=1),
    ),
    # Fitted on an H100 80GB HBM3 by `python -m benchmarks.marlin_candidates`.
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
