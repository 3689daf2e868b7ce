"""Attention's checks, choices and tracing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import E4M3
from torch._subclasses import FakeTensorMode
from tracing import RUNNER, empty, meta, traced

import cutegen
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.choose import choose
from cutegen.emitters.attention.problem import AttentionProblem


def operands(dim=64, **options):
    shapes = {"q": (2, 5, 4, dim), "k": (2, 9, 2, dim), "v": (2, 9, 2, dim)}
    return {name: empty(*shape, **options) for name, shape in shapes.items()}


def ragged(k_bounds=3):
    bounds = {"cu_seqlens_q": 3, "cu_seqlens_k": k_bounds}
    flat = {name: tensor.flatten(0, 1) for name, tensor in operands().items()}
    return flat | {name: empty(size, dtype=torch.int32) for name, size in bounds.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"q": [1.0]}, "q is of type list"),
        (lambda: operands(dtype=torch.float32), "q is torch.float32"),
        (lambda: operands(dtype=torch.uint8), "q is torch.uint8"),
        (lambda: {"k": empty(2, 9, 2, 64, dtype=torch.half)}, "k is torch.float16"),
        (lambda: {"q": empty(10, 4, 64)}, r"q has shape \[10, 4, 64\]"),
        (lambda: {"k": empty(3, 9, 2, 64)}, r"k has shape \[3, 9, 2, 64\]"),
        (lambda: {"v": empty(2, 8, 2, 64)}, r"v has shape \[2, 8, 2, 64\]; .* must match k in"),
        (lambda: {"q": empty(2, 5, 3, 64)}, "3 query heads and 2 KV heads"),
        (lambda: operands(dim=60), "head dim is 60"),
        (lambda: operands(dim=520), "head dim is 520"),
        (lambda: ragged() | {"cu_seqlens_k": None}, "give both or none"),
        (lambda: ragged(k_bounds=4), r"cu_seqlens_k has shape \[4\]"),
        (lambda: ragged() | {"cu_seqlens_q": empty(3)}, "cu_seqlens_q is torch.bfloat16"),
        (lambda: ragged() | operands(), r"\[tokens, heads, dim\], since cu_seqlens_q"),
        (lambda: {"causal": 1}, "causal is 1"),
        (lambda: {"window": 128}, "window is 128"),
        (lambda: {"window": (-2, 0)}, r"window is \(-2, 0\); each side must be >= 0"),
        (lambda: {"chunk": 0}, "chunk is 0"),
        (lambda: {"softcap": -1.0}, "softcap is -1.0"),
        (lambda: {"scale": float("nan")}, "scale is nan"),
        (lambda: {"k_scale": "1"}, "k_scale is '1'"),
        (lambda: {"mask": empty(5, 9)}, "mask is torch.bfloat16"),
        (lambda: {"mask": empty(2, 9, dtype=torch.bool)}, r"mask has shape \[2, 9\]"),
        (lambda: ragged() | {"mask": empty(4, 9, dtype=torch.bool), "max_seqlen_q": 5}, "cover"),
        (lambda: {"sinks": empty(2)}, r"sinks has shape \[2\]"),
        (lambda: {"alibi_slopes": empty(3, 4)}, r"alibi_slopes has shape \[3, 4\]"),
        (lambda: {"q_scale": empty(4, dtype=torch.float32)}, r"q_scale has shape \[4\]"),
        (lambda: {"v_scale": empty(dtype=torch.float32, device="cpu")}, "v_scale is on cpu"),
        (lambda: {"out_dtype": E4M3}, "out_dtype is torch.float8_e4m3fn"),
        (lambda: {"out": empty(2, 5, 4, 32)}, r"out has shape \[2, 5, 4, 32\]"),
        (lambda: {"out": empty(2, 5, 4, 64), "out_dtype": torch.half}, "they must agree"),
    ],
)
def test_attention_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.attention(**operands() | changes())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"o_a": empty(5, 64)}, r"o_a has shape \[5, 64\]"),
        (lambda: {"o_b": empty(6, 4, 64)}, r"o_b has shape \[6, 4, 64\]"),
        (lambda: {"lse_a": empty(5, 4)}, "lse_a is torch.bfloat16"),
        (lambda: {"lse_b": empty(4, 5, dtype=torch.float32)}, r"lse_b has shape \[4, 5\]"),
        (lambda: {"out": empty(5, 4, 64, dtype=torch.half)}, "out is torch.float16"),
    ],
)
def test_merge_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        values, lse = empty(5, 4, 64), empty(5, 4, dtype=torch.float32)
        cutegen.merge_attention(
            **{"o_a": values, "lse_a": lse, "o_b": values, "lse_b": lse} | changes()
        )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, ""),
        ({"dtype": E4M3, "head_dim": 192, "head_dim_v": 128, "window": (9, 0), "varlen": True}, ""),
        ({"head_dim": 512}, ""),
        ({"head_dim": 576}, "head dim is 576"),
        ({"kv_heads": 5}, "5 KV heads"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"kv_dtype": E4M3}, "kv_dtype is torch.float8_e4m3fn"),
        ({"page_size": 16, "kv_dtype": torch.int8, "max_seqlen_q": 4}, ""),
        ({"page_size": 24}, "page size is 24"),
        ({"page_size": 16, "kv_dtype": torch.half}, "kv_dtype is torch.float16"),
        ({"page_size": 528, "dtype": E4M3}, ""),
        ({"page_size": 16, "dtype": E4M3, "kv_dtype": torch.int8}, "need an FP8 cache"),
        ({"arch": "sm86", "head_dim": 256}, ""),
        ({"arch": "sm75"}, "needs sm80 (Ampere) or later"),
        ({"softcap": 0}, "softcap is 0"),
        ({"sinks": torch.ones(32)}, "sinks cannot be fixed"),
    ],
)
def test_the_runner_says_what_it_supports(changes, reason):
    support = cutegen.AttentionRunner.supports(**RUNNER | changes)
    assert bool(support) == (not reason)
    assert reason in support.reason


def test_a_layer_traces_as_one_graph_for_any_length():
    runner = cutegen.AttentionRunner(**RUNNER, causal=True, return_lse=True)

    def layer(q, k):
        local = cutegen.attention(q, k, k, window=(9, 0), scale=0.1, v_scale=2, return_lse=True)
        return cutegen.merge_attention(*local, *runner(q, k, k))[0]

    compiled, graphs = traced(layer)
    for length in (100, 300):
        q, k = (meta(2, length, count, 128) for count in (32, 8))
        assert compiled(q, k).shape == q.shape
    assert len(graphs) == 1


@given(st.integers(1, 300), st.integers(1, 32), st.integers(1, 32), st.integers(1, 5000))
def test_any_heads_get_a_full_tile(group, dim, dim_v, tokens):
    problem = AttentionProblem(1, tokens, group, 1, 8 * dim, 8 * dim_v, *[DataType.bf16] * 2)
    choice = choose(problem, Machine(SM90, 132))
    spec, pack = choice.spec, choice.launch["pack_heads"]
    assert spec.dim >= problem.dim
    assert spec.dim_v >= problem.dim_v
    assert pack * choice.launch["packs_per_kv_head"] == group
    assert 15 / 16 <= pack * choice.launch["tile_tokens"] / spec.tile_rows <= 1
    assert pack == group or group > 8
    rows = range(spec.tile_rows)
    assert [row * choice.launch["pack_inverse"] >> 16 for row in rows] == [
        row // pack for row in rows
    ]


def test_tall_tiles_are_for_many_tokens_unless_the_batch_must_not_matter():
    def rows(tokens, kv_heads, **settings):
        problem = AttentionProblem(1, tokens, 32, kv_heads, 128, 128, *[DataType.bf16] * 2)
        return choose(problem, Machine(SM90, 132, **settings)).spec.tile_rows

    assert (rows(256, 8), rows(1024, 32), rows(16384, 8)) == (128, 128, 192)
    assert rows(16384, 8, batch_invariant=True) == 128


def test_a_wider_kernel_serves_where_the_best_is_not_loaded():
    problem = AttentionProblem(1, 100, 8, 8, 64, 64, *[DataType.bf16] * 2)
    plain, fp8 = variants.samples(SM90)[:2]
    assert choose(problem, Machine(SM90, 132)).spec.dim == 64
    assert choose(problem, Machine(SM90, 132), [plain]).spec == plain
    assert choose(problem, Machine(SM90, 132), [fp8]) is None


def test_every_variant_is_legal_and_has_its_own_name():
    specs = set(variants.variants(SM90))
    assert len({spec.name for spec in specs}) == len(specs)
    assert all(catalog.named(spec.name) == spec for spec in variants.catalog(SM90))
