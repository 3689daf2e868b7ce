"""The indexer's arguments, plans and scheduler."""

import ctypes
import itertools
import random
from collections import Counter

import pytest
import torch
from host import as_arrays, built
from indexer import contiguous, ints, paged, top_k
from operands import E4M3
from tracing import traced

import cutegen
from cutegen import archs
from cutegen.emitters import catalog
from cutegen.emitters.indexer.family import INDEXER

STEP_KEYS = 128
SOURCE = """
#include "cutegen/scheduler/index_order.cuh"
using namespace cutegen;

template <int kTokens>
int walk(const TokenKeys& keys, int first, int tokens, int skip, int paged, int ctas, int* out) {
  const IndexScheduler<kTokens, 128> scheduler{keys, first, tokens, skip, paged != 0};
  const int places = scheduler.places();
  int count = 0;
  for (int cta = 0; cta < ctas; ++cta) {
    auto own = scheduler.share(scheduler.cost_between(0, places), cta, ctas);
    // Start as the kernel does, at the first place of the thread whose cost holds the beginning.
    while (own.place + 5 < places && scheduler.cost_between(0, own.place + 5) <= own.begin) {
      own.cost_before = scheduler.cost_between(0, own.place += 5);
    }
    for (IndexWork x = scheduler.next(own); x.steps; x = scheduler.next(own)) {
      const int values[] = {cta, x.token, x.tokens, x.key, x.steps, x.request, x.key_end};
      for (int value : values) out[count++] = value;
    }
  }
  return count;
}

extern "C" int schedule(int item_tokens, const int* starts, const int* ends, const int* bounds,
                        int requests, int key_count, int first, int tokens, int skip, int paged,
                        int ctas, int* out) {
  const TokenKeys keys{{starts, 1}, {ends, 1}, {bounds, 1}, requests, key_count, key_count};
  return (item_tokens == 1 ? walk<1> : walk<6>)(keys, first, tokens, skip, paged, ctas, out);
}
"""


@pytest.fixture(scope="module")
def schedule(tmp_path_factory):
    library = built(SOURCE, tmp_path_factory.mktemp("index_order"))

    def run(*arguments):
        out = (ctypes.c_int * 70_000)()
        count = library.schedule(*as_arrays(arguments), out)
        return [out[i : i + 7] for i in range(0, count, 7)]

    return run


@pytest.mark.parametrize("mode", ["contiguous", "decode", "varlen"])
@pytest.mark.parametrize("seed", range(30))
def test_each_step_that_a_token_needs_is_taken_once_and_shares_are_even(schedule, mode, seed):
    draw = random.Random(seed)
    counts = draw.choices([0, 1, 2, 3, 8, 20], k=12)
    bounds = list(itertools.accumulate(counts, initial=0))
    owners = [request for request, count in enumerate(counts) for _ in range(count)]
    total = len(owners) + 3  # the last tokens are padding
    starts, ends = (draw.choices([0, 1, 127, 128, 700, top], k=total) for top in (0, 9000))
    first, skip, ctas = draw.randrange(3), draw.choice([0, 200]), draw.choice([1, 5, 132])
    launch = first, total - first, skip, mode != "contiguous", ctas
    ranges = starts, ends, bounds if mode == "varlen" else None, 12, 9000
    parts = schedule(1 if mode == "decode" else 6, *ranges, *launch)

    taken, load = Counter(), Counter()
    for cta, token, tokens, key, steps, request, key_end in parts:
        load[cta] += steps
        assert key % STEP_KEYS == 0
        assert key + (steps - 1) * STEP_KEYS < key_end <= 9000
        for t in range(token, token + tokens):
            assert first <= t < total
            assert mode == "contiguous" or request == (owners[t] if mode == "varlen" else t)
            taken.update((t, key // STEP_KEYS + step) for step in range(steps))
    needed = {
        (t, key // STEP_KEYS)
        for t in range(first, len(owners) if mode == "varlen" else total)
        if ends[t] - starts[t] > skip
        for key in (*range(starts[t], ends[t], STEP_KEYS), ends[t] - 1)
    }
    assert needed <= taken.keys()
    assert set(taken.values()) <= {1}
    items = len({token for _, token, *_ in parts})
    assert max(load.values(), default=0) <= -(-(load.total() + items) // ctas)


def test_no_keys_give_no_work(schedule):
    assert schedule(1, None, [0] * 9, None, 9, 4096, 0, 9, 0, True, 132) == []


@pytest.mark.parametrize("seed", range(30))
def test_garbage_bounds_keep_the_work_inside_the_tensors(schedule, seed):
    draw, garbage = random.Random(seed), [-(2**31), -1, 0, 3, 9, 17, 999, 2**31 - 1]
    bounds = [-5, *draw.choices(garbage, k=4), 2**31 - 1]
    starts, ends = ([edge, *draw.choices(garbage, k=19)] for edge in (0, 999))
    parts = schedule(6, starts, ends, bounds, 5, 512, 0, 20, 0, True, 3)
    assert parts
    for _, token, tokens, key, _, request, key_end in parts:
        assert 0 <= token < token + tokens <= 20
        assert 0 <= key < key_end <= 512
        assert 0 <= request < 5


def test_the_reference_breaks_ties_as_documented():
    logits = torch.tensor([[-0.0, torch.nan, 0.0, 5, -torch.inf, 0.0, 9]] * 3)
    expected = [[0, 2, 3], [0, 1, 2], [0, -1, -1]]
    assert top_k(logits, ints([6, 3, 1], "cpu"), 3).tolist() == expected


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("tokens", [1, 200, 4096])
@pytest.mark.parametrize("keys", [100, 40_000, 200_000, 1 << 20])
def test_the_workspace_stays_within_its_bound(tokens, keys):
    inputs = meta(tokens, 64, 128, dtype=E4M3), meta(tokens, 64, dtype=torch.float32)
    inputs += meta(keys, 128, dtype=E4M3), meta(tokens), 2048
    options = {"key_scales": meta(keys, dtype=torch.float32), "arch": "sm90"}
    plan = cutegen.generator.plan(cutegen.index_topk, *inputs, **options)
    assert 4 * keys <= plan.workspace_bytes <= 256 << 20


def test_chunks_cover_the_tokens_as_their_count_and_the_keys_change(dry):
    for tokens, keys in ((10, 3000), (11, 2900), (41, 3000), (40, 5000), (1, 5000)):
        dry.launches.clear()
        arguments = contiguous([keys] * tokens, keys, heads=16, device="cpu").arguments
        cutegen.index_topk(**arguments, k=8, workspace_bytes=100_000)
        for launches in (dry.launches[::2], dry.launches[1::2]):
            covered = [x["first_token"] + i for x in launches for i in range(x["tokens"])]
            assert covered == list(range(tokens))
            assert all(0 < x["tokens"] * x["logits_stride0"] * 4 <= 100_000 for x in launches)
            assert all(x["logits_stride0"] >= x["max_keys"] == keys for x in launches)


def test_a_paged_cache_is_read_as_two_planes(dry):
    arguments = paged([100, 40], page_size=48, heads=20, device="cpu").arguments
    cutegen.index_logits(**arguments, max_keys=100)
    (spec,), (launch,), cache = dry, dry.launches, arguments["keys"]
    assert spec.name == "index_logits_sm90_wgmma_h32_t1"
    assert (launch["keys_strides"], launch["keys_box"]) == ((52 * 132, 128, 1), (1, 16))
    assert launch["key_scales"] == cache.data_ptr() + 48 * 128
    assert (launch["key_scales_stride0"], launch["key_scales_stride1"]) == (52 * 33, 1)


def test_a_paged_cache_of_bytes_is_traced_without_a_graph_break():
    def model(q, weights, cache, ends, table):
        logits = cutegen.index_logits(q, weights, cache, ends, max_keys=128, page_table=table)
        return logits[:, :8] + cutegen.index_topk(q, weights, cache, ends, 8, page_table=table)

    compiled, graphs = traced(model)
    queries = meta(3, 16, 128, dtype=E4M3), meta(3, 16, dtype=torch.float32)
    out = compiled(*queries, meta(6, 64, 132, dtype=torch.uint8), meta(3), meta(3, 2))
    assert out.shape == (3, 8) and len(graphs) == 1


def test_a_shared_gpu_gets_no_more_ctas_than_its_sms(dry):
    with cutegen.override(sm_count=20):
        cutegen.index_topk(**paged([40_000] + [9] * 30, heads=16, device="cpu").arguments, k=8)
    assert [launch["ctas"] for launch in dry.launches] == [20, 20]


@pytest.mark.parametrize("arch", archs.ARCHS.values(), ids=list(archs.ARCHS))
def test_every_variant_has_its_own_name(arch):
    variants = INDEXER.variants(arch, "*")
    assert set(INDEXER.catalog(arch)) <= set(variants)
    assert [catalog.named(spec.name) for spec in variants] == variants


PAGED = paged([100, 40], [2, 1], device="cpu").arguments
FLAT = contiguous([5, 9, 9], 9, device="cpu").arguments
CACHE = PAGED["keys"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (FLAT | {"q": FLAT["q"].bfloat16()}, "q is torch.bfloat16"),
        (FLAT | {"q": torch.zeros(3, 65, 128, dtype=E4M3)}, "1 to 64 heads"),
        (FLAT | {"q": FLAT["q"][..., :96]}, "dim must be 64 or 128"),
        (FLAT | {"weights": FLAT["weights"][:, :8]}, r"weights has shape \[3, 8\]"),
        (FLAT | {"ends": FLAT["ends"].long()}, "ends is torch.int64"),
        (FLAT | {"starts": FLAT["ends"][:2]}, r"starts has shape \[2\]"),
        (FLAT | {"key_scales": None}, "contiguous keys need key_scales"),
        (FLAT | {"key_scales": FLAT["key_scales"][:8]}, r"key_scales has shape \[8\]"),
        (FLAT | {"keys": FLAT["keys"][:, :64]}, "keys must have the dim of q"),
        (FLAT | {"keys": torch.zeros(9, 130, dtype=E4M3)[:, :128]}, "each key must be contiguous"),
        (FLAT | {"cu_seqlens_q": FLAT["ends"]}, "cu_seqlens_q is given without page_table"),
        (PAGED | {"key_scales": FLAT["key_scales"]}, "a paged cache holds its scales"),
        (PAGED | {"cu_seqlens_q": None}, "each token is a request"),
        (PAGED | {"cu_seqlens_q": PAGED["cu_seqlens_q"][:2]}, r"\[requests \+ 1\]"),
        (PAGED | {"keys": CACHE[..., :128]}, r"\[pages, page_size, 132\]"),
        (PAGED | {"keys": CACHE[:, :24]}, "page size of 24"),
        (PAGED | {"keys": CACHE[:, ::2]}, "each page must be contiguous"),
        (PAGED | {"k": 0}, "k is 0"),
        (PAGED | {"k": 2.5}, "k is 2.5"),
        (PAGED | {"max_keys": -1}, "max_keys is -1"),
        (PAGED | {"as_slots": 1}, "as_slots is 1"),
        (PAGED | {"workspace_bytes": 4096}, "workspace_bytes is 4096; it must be at least 5248"),
        (PAGED | {"out": torch.zeros(3, 8)}, "out is torch.float32"),
    ],
)
def test_index_topk_refuses_bad_arguments(dry, arguments, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        cutegen.index_topk(**{"k": 8} | arguments)
    assert dry == []


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("topk_indices", (torch.zeros(3, 9).half(), FLAT["ends"], 2), "logits is torch.float16"),
        ("topk_indices", (torch.zeros(2, 9), FLAT["ends"], 2), r"lengths has shape \[3\]"),
        ("append_index_keys", (FLAT["keys"], CACHE, FLAT["ends"]), "keys is torch.float8"),
        ("append_index_keys", (torch.zeros(3, 64), CACHE, FLAT["ends"]), r"page_size, 68\]"),
        ("append_index_keys", (torch.zeros(2, 128), CACHE, FLAT["ends"]), "each key has one slot"),
    ],
)
def test_the_other_ops_refuse_bad_arguments(dry, op, arguments, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        getattr(cutegen, op)(*arguments)
    assert dry == []
