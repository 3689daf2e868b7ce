"""The checks, plans and tracing of trimmed sequences, caches without pages and merged stacks."""

import pytest
import torch
from operands import E4M3
from torch._subclasses import FakeTensorMode
from tracing import RUNNER, empty, meta, traced

import cutegen
from cutegen import archs, generator

I32, F32 = torch.int32, torch.float32


def unpaged(make=empty, queries=5, slots=339):
    caches = {name: make(3, slots, 2, 64) for name in ("k_cache", "v_cache")}
    return {"q": make(3, queries, 4, 64), **caches, "cache_seqlens": make(3, dtype=I32)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"cache_seqlens": 7}, "cache_seqlens is of type int"),
        (lambda: {"cache_seqlens": empty(4, dtype=I32)}, r"cache_seqlens has shape \[4\]"),
        (lambda: {"cache_leftpad": empty(3)}, "cache_leftpad is torch.bfloat16"),
        (lambda: {"seqused_q": empty(3, 1, dtype=I32)}, r"seqused_q has shape \[3, 1\]"),
        (lambda: {"seqused_q": empty(3, dtype=I32, device="cpu")}, "seqused_q is on cpu"),
        (lambda: {"cache_batch_idx": empty(2, dtype=I32)}, r"cache_batch_idx has shape \[2\]"),
        (lambda: {"k_cache": empty(339, 2, 64)}, r"\[batch, slots, kv_heads, dim\]"),
        (lambda: dict.fromkeys(("k_cache", "v_cache"), empty(5, 9, 2, 64)), "q's batch size"),
        (lambda: {"q": empty(3, 5, 4, 64, dtype=E4M3)}, "FP8 queries need an FP8 cache"),
        (lambda: unpaged(slots=2**30), "slots at most"),
    ],
)
def test_an_error_names_the_argument_its_value_and_the_rule(changes, message):
    with FakeTensorMode(), pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.kvcache_attention(**unpaged() | changes())


@pytest.mark.parametrize("name", ["seqused_q", "seqused_k", "cache_leftpad"])
def test_a_variable_length_batch_has_a_count_for_each_sequence(name):
    q, bounds = meta(9, 2, 64), meta(4, dtype=I32)
    with pytest.raises(cutegen.ArgumentError, match=rf"{name} has shape \[4\]"):
        cutegen.attention(q, q, q, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **{name: bounds})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o, lse: (o, lse), r"without o_b it must be \[parts, "),
        (lambda o, lse: (o, lse, o), "lse_b is of type NoneType"),
        (lambda o, lse: (o, lse, o, lse, o), "5 tensors are given"),
        (lambda o, lse: (o, lse, o, lse, o.half(), lse), r"more\[0\] is torch.float16"),
        (lambda o, lse: (o, lse, o, lse, o, lse[1:]), r"more\[1\] has shape \[4, 4\]"),
        (lambda o, lse: (o[None], lse), r"lse_a has shape \[5, 4\]"),
    ],
)
def test_merging_refuses_parts_that_do_not_match(call, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.merge_attention(*call(meta(5, 4, 64), meta(5, 4, dtype=F32)))


def test_merging_never_converts_between_16_bit_dtypes():
    with pytest.raises(cutegen.ArgumentError, match=r"out_dtype is torch\.float16"):
        cutegen.merge_attention(meta(3, 5, 4, 64), meta(3, 5, 4, dtype=F32), out_dtype=torch.half)


@pytest.mark.parametrize("arch", archs.ARCHS)
def test_few_queries_take_the_decode_kernel_and_many_the_prefill_kernel(arch):
    def kinds(op, *tensors, **options):
        names = generator.plan(op, *tensors, **options, arch=arch).kernels
        assert all("_trimmed" in name for name in names)
        return [name.partition("_")[0] for name in names]

    for queries, kind in ((1, "decode"), (4000, "attention")):
        q, k, v, lengths = unpaged(meta, queries).values()
        assert kinds(cutegen.kvcache_attention, q, k, v, lengths) == [kind]
        assert kinds(cutegen.attention, q, k, v, seqused_k=lengths) == [kind]
    both = kinds(cutegen.kvcache_attention, q, k, v, lengths, seqused_q=lengths)
    assert both == ["attention", "decode"]
    few = cutegen.attention, q[:, :1], k, v
    assert kinds(*few, cache_leftpad=lengths, mask=meta(339, dtype=torch.bool)) == ["attention"]
    with cutegen.override(batch_invariant=True):
        assert kinds(*few, seqused_k=lengths) == ["attention"]


def test_a_growing_cache_needs_no_new_plan(dry, monkeypatch):
    def step(slots):
        q, k, lengths = torch.empty(3, 1, 4, 64), torch.empty(3, slots, 2, 64), torch.empty(3)
        q, k, lengths = q.bfloat16(), k.bfloat16(), lengths.int()
        cutegen.attention(q, k, k, seqused_k=lengths)
        cutegen.kvcache_attention(q, k, k, lengths)

    step(200)
    monkeypatch.setattr("cutegen.ops._execute.plan_call", None)
    for slots in (201, 1000):
        step(slots)
    assert [launch["k_rows"] for launch in dry.launches] == [200, 200, 201, 201, 1000, 1000]


def test_a_step_traces_as_one_graph_for_any_cache_length():
    runner = cutegen.AttentionRunner(**RUNNER, kvcache=True, return_lse=True)

    def layer(q, k, lengths):
        own = cutegen.attention(q, k, k, seqused_k=lengths, return_lse=True)
        cached = runner(q, k, k, cache_seqlens=lengths, cache_leftpad=lengths)
        return cutegen.merge_attention(*own, *cached, *own, out_dtype=F32)[0]

    compiled, graphs = traced(layer)
    for slots in (101, 300):
        q, k = meta(2, 3, 32, 128), meta(2, slots, 8, 128)
        assert compiled(q, k, meta(2, dtype=I32)).dtype == F32
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("fixed", "given", "message"),
    [({}, "cache_seqlens", "does not have kvcache=True"),
     ({"kvcache": True}, "cache_leftpad", "cache_seqlens must be given"),
     ({"kvcache": True}, "cache_seqlens seqused_k", "seqused_k must not"),
     ({"kvcache": True}, "cache_seqlens kv_lens", "has no page_size"),
     ({"kvcache": True, "page_size": 16}, "", "there are no pages")],
)  # fmt: skip
def test_the_runner_ignores_no_count(fixed, given, message):
    q, k = meta(2, 3, 32, 128), meta(2, 16, 8, 128)
    counts = dict.fromkeys(given.split(), meta(2, dtype=I32))
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.AttentionRunner(**RUNNER, **fixed)(q, k, k, **counts)
