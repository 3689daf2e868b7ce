"""Marlin's choices, and its ops' checks."""

import pytest
import torch
import weights
from hypothesis import given
from hypothesis import strategies as st
from tracing import meta, on_meta

import cutegen
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.marlin import choose, variants
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed
from cutegen.emitters.marlin.tma import TmaMarlinSpec
from cutegen.emitters.marlin.variants import INT4

GATED = MarlinVariant(activation="silu", gated=True)


@given(
    st.integers(1, 100) | st.integers(1, 100_000),
    st.integers(1, 2000),
    st.integers(1, 2000),
    st.integers(1, 1024),
    st.sampled_from([0, 1, 8, 48, 128]),
    st.builds(Machine, st.just(SM90), st.integers(1, 144), st.booleans(), st.booleans()),
)
def test_every_launch_meets_the_kernels_assumptions(rows, n, k, experts, block_rows, machine):
    layer = MarlinProblem(rows, 16 * n, 8 * k, DataType.bf16, INT4, GATED, experts)
    problem = routed(layer, block_rows, experts)
    choices = choose.ranked(problem, machine)
    assert choices
    for choice in choices:
        ctas, splits = choice.launch["ctas"], choice.launch["cluster_ctas"]
        assert 0 < choice.score < float("inf")
        assert choice.spec.tile_m >= block_rows
        assert 0 < ctas <= (machine.sm_count if machine.shared else 2**31)
        if splits > 1:  # every possible tile has a cluster to itself, and every CTA a block
            blocks = problem.most_blocks if block_rows else rows
            assert ctas == blocks * -(-problem.n // choice.spec.tile_n) * splits
            assert splits <= -(-problem.k // 128)
            assert choice.spec.splits_k
            assert not machine.batch_invariant


@given(
    st.integers(1, 300) | st.integers(1, 100_000),
    st.integers(1, 4000),
    st.integers(1, 4000),
    st.builds(Machine, st.just(SM90), st.integers(1, 300), st.booleans(), st.booleans()),
)
def test_every_tma_launch_meets_the_kernels_assumptions(rows, n, k, machine):
    problem = MarlinProblem(rows, 8 * n, 8 * k, DataType.bf16, INT4)
    choices = [x for x in choose.ranked(problem, machine) if isinstance(x.spec, TmaMarlinSpec)]
    assert choices
    for choice in choices:
        spec, least = choice.spec, choice.launch["least_blocks"]
        ctas, size, height = (choice.launch[x] for x in ("ctas", "cluster_ctas", "tile_rows"))
        assert 0 < choice.score < float("inf")
        assert 0 < 2 * ctas <= min(2 * machine.sm_count, spec.counter_words)
        assert ctas % size == 0 == height % 32
        assert height <= spec.tile_m
        assert not (least and machine.batch_invariant)
        # Each cluster starts one split, and each tile of the last wave may start one more.
        tiles = -(-rows // height) * -(-problem.n // (spec.tile_n * size))
        slots = bool(least) * (ctas + min(tiles * size, ctas))
        assert choice.workspace_floats == slots * spec.tile_m * spec.tile_n


@pytest.mark.parametrize(
    ("packing", "variant", "uses_tma"),
    [
        ("int4g128", MarlinVariant(bias=DataType.f32), True),
        ("mxfp8", MarlinVariant(), True),
        ("int4g1", MarlinVariant(), False),
        ("int4channelzfloat", MarlinVariant(), False),
        ("int4g128", MarlinVariant(activation_dtype=DataType.s8), False),
    ],
)
def test_many_tokens_come_by_tma_where_they_can(packing, variant, uses_tma):
    problem = MarlinProblem(4096, 4096, 4096, DataType.bf16, Packing.parse(packing), variant)
    assert isinstance(choose.choose(problem, Machine(SM90, 132)).spec, TmaMarlinSpec) == uses_tma


@pytest.mark.parametrize(("tokens", "block_rows"), [(1, 0), (8192, 144)])
def test_one_token_skips_the_sort_and_many_take_the_largest_blocks(tokens, block_rows):
    up, down = (
        MarlinProblem(8 * tokens, n, k, DataType.bf16, INT4, variant, 128)
        for n, k, variant in ((1536, 2048, GATED), (2048, 768, MarlinVariant()))
    )
    scores = choose.layer_options(up, down, 128, Machine(SM90, 132))
    assert min(scores, key=scores.get) == block_rows


def test_every_format_fits_every_layout_and_is_found_by_its_name():
    for packing in variants.packings():
        assert Packing.parse(str(packing)) == packing
        specs = variants.specs(
            SM90, DataType.f16, packing, MarlinVariant("sorted", row_weight="output")
        )
        assert all(s.shared.nbytes <= SM90.shared_budget(s.resident_ctas) for s in specs)
        assert catalog.named(specs[0].name) == specs[0]
    names = [spec.name for spec in variants.variants(SM90, "marlin_gemm_sm90_nvfp4_bf16*")]
    assert len(set(names)) == len(names)


def weight(*shape):
    return weights.exact("int4g128", *shape, device="cpu")


def calls():
    ids, index = meta(5, 2, dtype=torch.int64), meta(16, dtype=torch.int32)
    experts = on_meta(cutegen.pack_experts(None, weight(4, 130, 256), weight(4, 256, 130)))
    routing = {"sorted_token_ids": index, "expert_ids": index, "num_tokens_past_padded": index[:1]}
    return {
        "marlin_gemm": {"x": meta(5, 256), "weight": on_meta(cutegen.pack_weight(weight(77, 256)))},
        "marlin_moe_gemm": {
            "x": meta(5, 256),
            "weight": on_meta(cutegen.pack_weight(weight(4, 64, 256))),
            "block_size": 8,
            "top_k": 2,
            **routing,
        },
        "moe_align": {"topk_ids": ids, "num_experts": 4, "block_size": 8},
        "fused_moe": {
            "x": meta(5, 256),
            "experts": experts,
            "topk_weights": meta(5, 2),
            "topk_ids": ids,
        },
    }


def test_shapes_of_the_results():
    results = {op: getattr(cutegen, op)(**arguments) for op, arguments in calls().items()}
    assert [tuple(tensor.shape) for tensor in results.pop("moe_align")] == [(38,), (5,), (1,)]
    assert [tuple(result.shape) for result in results.values()] == [(5, 77), (10, 64), (5, 256)]


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("marlin_gemm", {"x": meta(5, 255)}, r"x has shape \[5, 255\]; .* = \[5, 256\]"),
        ("marlin_gemm", {"x": meta(5, 256, dtype=torch.float32)}, "x is torch.float32"),
        ("marlin_gemm", {"weight": weight(8, 256)}, "must come from pack_weight"),
        ("marlin_gemm", {"bias": meta(80)}, r"bias has shape \[80\]"),
        ("marlin_gemm", {"out": meta(5, 77, dtype=torch.half)}, "out is torch.float16"),
        ("marlin_gemm", {"x": torch.ones(5, 256).bfloat16()}, "x is on cpu"),
        ("marlin_moe_gemm", {"block_size": 256}, "block_size is 256"),
        ("marlin_moe_gemm", {"top_k": 0}, "top_k is 0"),
        (
            "marlin_moe_gemm",
            {"expert_ids": meta(2, dtype=torch.int64)},
            "expert_ids is torch.int64",
        ),
        ("marlin_moe_gemm", {"topk_weights": meta(5, 3)}, r"topk_weights has shape \[5, 3\]"),
        ("moe_align", {"num_experts": 1025}, "num_experts is 1025"),
        ("moe_align", {"topk_ids": meta(5, 2)}, "topk_ids is torch.bfloat16"),
        ("fused_moe", {"activation": "tanh"}, "activation is 'tanh'"),
        ("fused_moe", {"activation": "swigluoai"}, "without a gate"),
        ("fused_moe", {"topk_weights": meta(5, 3)}, r"topk_weights has shape \[5, 3\]"),
        ("fused_moe", {"topk_ids": meta(4, 2, dtype=torch.int32)}, r"topk_ids has shape \[4, 2\]"),
        ("fused_moe", {"expert_map": meta(8)}, "expert_map is torch.bfloat16"),
        ("fused_moe", {"experts": None}, "must come from pack_experts"),
    ],
)
def test_errors_name_the_argument_its_value_and_the_rule(op, changes, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        getattr(cutegen, op)(**calls()[op] | changes)
