"""The checks, choices and tracing of paged_attention and append_kv."""

import pytest
import torch
from engine_views import POOL_ORDERS, fused_rows, layer_caches
from hypothesis import given
from hypothesis import strategies as st
from operands import E4M3
from torch._subclasses import FakeTensorMode
from tracing import BF16, RUNNER, empty, meta, traced

import cutegen
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.attention import choose_decode
from cutegen.emitters.attention.problem import AttentionProblem

I32 = torch.int32


def caches(page_size=16, **options):
    return {name: empty(9, page_size, 2, 64, **options) for name in ("k_cache", "v_cache")}


def quantized():
    return {name: empty(5, 2, 64, dtype=E4M3) for name in "kv"} | caches(dtype=E4M3)


def paged():
    indices = {"page_table": empty(3, 7, dtype=I32), "kv_lens": empty(3, dtype=I32)}
    return {"q": empty(3, 5, 4, 64), **caches(), **indices}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"kv_lens": [1, 2, 3]}, "kv_lens is of type list"),
        (lambda: {"page_table": None}, "page_table is of type NoneType"),
        (lambda: {"q": empty(3, 5, 4, 64, dtype=E4M3)}, "bfloat16; FP8 queries need an FP8 cache"),
        (lambda: {"q": empty(3, 5, 4, 64, dtype=E4M3)} | caches(dtype=torch.int8), "int8; FP8"),
        (lambda: {"q": empty(3, 5, 4, 64, dtype=torch.uint8)}, "q is torch.uint8"),
        (lambda: {"q": empty(15, 4, 64)}, r"q has shape \[15, 4, 64\]"),
        (lambda: {"cu_seqlens_q": empty(4, dtype=I32)}, "since cu_seqlens_q is given"),
        (lambda: {"q": empty(3, 5, 3, 64)}, "3 query heads and 2 KV heads"),
        (lambda: {"q": empty(3, 5, 4, 32)}, r"k_cache has shape \[9, 16, 2, 64\]"),
        (lambda: caches(dtype=torch.half), "k_cache is torch.float16"),
        (lambda: caches(dtype=torch.uint8), "k_cache is torch.uint8"),
        (lambda: {"v_cache": caches(dtype=E4M3)["v_cache"]}, "v_cache is torch.float8_e4m3fn"),
        (lambda: {"v_cache": empty(8, 16, 2, 64)}, r"v_cache has shape \[8, 16, 2, 64\]"),
        (lambda: {"k_cache": empty(144, 2, 64)}, r"\[pages, page_size, kv_heads, dim\]"),
        (lambda: caches(24), "page size is 24"),
        (lambda: caches(520), "page size is 520"),
        (lambda: {"kv_lens": empty(4, dtype=I32)}, r"kv_lens has shape \[4\]"),
        (lambda: {"kv_lens": empty(3, dtype=I32, device="cpu")}, "kv_lens is on cpu"),
        (lambda: {"page_table": empty(3, 7)}, "page_table is torch.bfloat16"),
        (lambda: {"page_table": empty(2, 7, dtype=I32)}, r"page_table has shape \[2, 7\]"),
        (lambda: {"mask": empty(3, 5, 112, dtype=torch.bool)}, r"\[batch, max_q, max_q\]"),
        (lambda: {"mask": empty(5, 4, dtype=torch.bool), "max_seqlen_q": 5}, "cover"),
        (lambda: {"max_seqlen_q": -1}, "max_seqlen_q is -1"),
        (lambda: {"out": empty(3, 5, 4, 32)}, r"out has shape \[3, 5, 4, 32\]"),
    ],
)
def test_paged_attention_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.paged_attention(**paged() | changes())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"slots": 3}, "slots is of type int"),
        (lambda: {"k": empty(5, 2, 64, dtype=E4M3)}, "v is torch.bfloat16"),
        (lambda: {"k": empty(5, 2, 64, dtype=torch.uint8)}, "k is torch.uint8"),
        (lambda: quantized() | caches(), "bfloat16; FP8 input needs an FP8 cache"),
        (lambda: quantized() | {"k_scale": 0.5}, "k_scale is 0.5; .* copied unchanged"),
        (lambda: quantized() | {"v_scale": empty(2, dtype=torch.float32)}, "v_scale is a tensor"),
        (lambda: {"k": empty(5, 128)}, r"k has shape \[5, 128\]"),
        (lambda: {"v": empty(5, 2, 32)}, r"v has shape \[5, 2, 32\]"),
        (lambda: caches(dtype=torch.float32), "k_cache is torch.float32"),
        (lambda: caches(dtype=torch.uint8), "k_cache is torch.uint8"),
        (lambda: caches(3), "page size is 3"),
        (lambda: {"slots": empty(4, dtype=I32)}, r"slots has shape \[4\]"),
        (lambda: {"k_scale": 0.0}, "k_scale is 0.0"),
        (lambda: {"v_scale": empty(5, dtype=torch.float32)}, r"v_scale has shape \[5\]"),
    ],
)
def test_append_kv_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        new = {"k": empty(5, 2, 64), "v": empty(5, 2, 64), "slots": empty(5, dtype=I32)}
        cutegen.append_kv(**new | caches() | changes())


def test_a_runner_takes_the_arguments_of_its_layout():
    with FakeTensorMode():
        tensors = list(paged().values())
        with pytest.raises(cutegen.ArgumentError, match="the runner has no page_size"):
            cutegen.AttentionRunner(**RUNNER)(*tensors)
        with pytest.raises(cutegen.ArgumentError, match="page_table and kv_lens must be given"):
            cutegen.AttentionRunner(**RUNNER, page_size=16)(*tensors[:3])


def test_a_step_traces_as_one_graph_for_any_batch():
    k_cache, v_cache = caches(dtype=E4M3, device="meta").values()

    def step(q, slots, table, bounds, longest):
        cutegen.append_kv(q[:, :2], q[:, 2:], k_cache, v_cache, slots, k_scale=0.5)
        return cutegen.paged_attention(
            q, k_cache, v_cache, table, table[:, 0], cu_seqlens_q=bounds, max_seqlen_q=longest
        )

    compiled, graphs = traced(step)
    for tokens, batch in ((100, 5), (300, 11)):
        shapes = (tokens,), (batch, 7), (batch + 1,)
        q, indices = meta(tokens, 4, 64), [meta(*x, dtype=I32) for x in shapes]
        assert compiled(q, *indices, tokens // 2).dtype == BF16
    assert len(graphs) == 1


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm120"])
@pytest.mark.parametrize(("dtype", "cache"), [(BF16, BF16), (BF16, E4M3), (E4M3, E4M3)], ids=str)
@pytest.mark.parametrize("order", POOL_ORDERS)
def test_an_engines_views_reach_the_kernels_without_a_copy(dry, order, dtype, cache, arch):
    q, k, v = fused_rows(600, 8, 2, 64, dtype, "cpu")
    k_cache, v_cache, _ = layer_caches(order, 3, 528, 2, 64, cache, "cpu")
    table, slots = torch.zeros(9, 12, dtype=I32)[:4, :7], torch.zeros(600, dtype=torch.int64)
    scales = {"k_scale": torch.ones(()), "v_scale": torch.ones(2)}
    others = {"q_scale": torch.ones(1), "sinks": torch.ones(8), **scales}
    with cutegen.override(arch=arch):
        cutegen.append_kv(k, v, k_cache, v_cache, slots, **({} if dtype == E4M3 else scales))
        out = cutegen.paged_attention(
            q,
            k_cache,
            v_cache,
            table,
            table[:, 0],
            cu_seqlens_q=torch.zeros(5, dtype=I32),
            **others,
        )
    assert out.dtype == BF16
    assert [spec.op for spec in dry] == ["append_kv", "attention", "decode"]
    assert all(catalog.named(spec.name) == spec for spec in dry)
    written = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots}
    read = {"q": q, "k": k_cache, "v": v_cache, "page_table": table, "out": out, **others}
    for launch, tensors in zip(dry.launches, (written, read, read), strict=True):
        assert {x: launch[x] for x in tensors} == {x: y.data_ptr() for x, y in tensors.items()}
        assert launch["page_size"] == 528


def problem(sequences, heads=32, kv_heads=8, dim=128, tokens=1):
    types = DataType.bf16, DataType.bf16
    return AttentionProblem(sequences, tokens, heads, kv_heads, dim, dim, *types, cache=types[0])


def test_only_a_small_batch_decodes_longer_queries_unless_the_batch_must_not_matter():
    def short(*sizes, **settings):
        return choose_decode.short_tokens(problem(*sizes), Machine(SM90, 132, **settings))

    assert (short(64), short(1), short(1, batch_invariant=True)) == (16, 160, 0)
    assert short(64, 128, 1) == 1


@given(st.integers(1, 32), st.integers(1, 100_000), st.integers(1, 1000))
def test_the_workspace_stays_under_64_mb(dim, tokens, sm_count):
    sizes = problem(1, dim=8 * dim, tokens=tokens)
    choice = choose_decode.choose(sizes, Machine(SM90, sm_count))
    assert 0 < choice.launch["ctas"] <= sm_count
    assert 4 * choice.workspace_floats <= 64e6


@given(st.integers(1, 50_000), st.integers(1, 64), st.integers(1, 128), st.integers(1, 2**30))
def test_steps_are_counted_within_31_bits(sequences, kv_heads, group, keys):
    tokens = choose_decode.countable_tokens(problem(sequences, kv_heads * group, kv_heads), keys)
    assert tokens * group <= 2**30
    items, steps = sequences * kv_heads * -(-tokens * group // 8), -(-keys // 32) + 2
    assert items * steps <= 2**30


@pytest.mark.parametrize(("longest", "rows"), [(1, 8), (2, 8), (3, 16), (None, 16)])
def test_requests_of_few_rows_decode_on_kernels_of_their_own(longest, rows):
    sizes = 9, 9, 32, 8, 128, 128, DataType.bf16, DataType.bf16
    problem = AttentionProblem(*sizes, cache=DataType.e4m3, page_size=16, longest=longest)
    machine = Machine(SM90, 132)
    first, *others = choose_decode.ranked(problem, machine)
    assert first.spec.warp_rows == rows
    assert choose_decode.choose(problem, machine, [x.spec for x in others]).spec.warp_rows == 16
