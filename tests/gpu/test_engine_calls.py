"""append_kv and paged_attention as a serving engine calls them: on views, and in padded graphs."""

import pytest
import torch
from engine_views import POOL_ORDERS, fused_rows, layer_caches
from heads import BF16, bounds_of
from operands import E4M3, same_bits
from pages import Batch, batch

import cutegen

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

HEADS, KV_HEADS, DIM = 8, 2, 128
each_pairing = pytest.mark.parametrize(
    ("dtype", "cache"), [(BF16, BF16), (BF16, E4M3), (E4M3, E4M3)], ids=["bf16", "fp8kv", "fp8"]
)


@each_pairing
@pytest.mark.parametrize("page_size", [16, 528])
def test_every_pool_order_with_slices_of_a_fused_projection(dtype, cache, page_size):
    torch.manual_seed(0)
    new, keys = [1, 3, 400, 1, 1, 1], [1100, 70, 900, 333, 528, 529]
    q, k, v = fused_rows(sum(keys), HEADS, KV_HEADS, DIM, dtype, "cuda")
    q = q[: sum(new)]
    inputs = Batch(q.to(BF16), k.to(cache), v.to(cache), new, keys)
    table, slots, pages = inputs.slots(page_size)
    wide = table.new_full((len(table) + 5, table.shape[1] + 7), -1)
    wide[: len(table), : table.shape[1]] = table
    dense = inputs.arguments(page_size) | {"q": q.contiguous()}
    expected, lse = cutegen.paged_attention(**dense, return_lse=True)
    inputs.compare(expected, lse)
    for order in POOL_ORDERS:
        k_cache, v_cache, pool = layer_caches(order, pages, page_size, KV_HEADS, DIM, cache, "cuda")
        cutegen.append_kv(k, v, k_cache, v_cache, slots)
        views = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
        views["page_table"] = wide[: len(table), : table.shape[1]]
        assert same_bits(cutegen.paged_attention(**dense | views), expected), order
        for written in (k_cache, v_cache):
            written.view(torch.uint8)[slots // page_size, slots % page_size] = 0xFF
        assert (pool == 0xFF).all(), order


@each_pairing
@pytest.mark.parametrize("longest", [1, 400], ids=["decode", "mixed"])
def test_a_graph_that_is_padded_with_empty_requests_and_spare_rows(dtype, cache, longest):
    torch.manual_seed(0)
    requests, page_size, most_keys = 40, 48, 960
    rows = requests + longest - 1
    old = batch([1] * requests, [most_keys] * requests, cache=cache)
    arguments, all_slots = old.arguments(page_size), old.slots(page_size)[1].view(requests, -1)
    caches = arguments["k_cache"], arguments["v_cache"]
    q, k, v = fused_rows(rows, HEADS, KV_HEADS, DIM, dtype, "cuda")
    slots = torch.full((rows,), -1, device="cuda")
    out = torch.empty(rows, HEADS, DIM, dtype=BF16, device="cuda")

    def step():
        cutegen.append_kv(k, v, *caches, slots)
        options = {"q": q, "max_seqlen_q": longest, "out": out, "return_lse": True}
        return cutegen.paged_attention(**arguments | options)[1]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lse = step()
    for new, keys in (([1, longest, 1], [960, 500, 1]), ([], []), ([1] * 33, [97] * 33)):
        padding, tokens = [0] * (requests - len(new)), sum(new)
        arguments["cu_seqlens_q"].copy_(bounds_of(new + padding))
        arguments["kv_lens"].copy_(torch.tensor(keys + padding))
        used = [all_slots[index, :length] for index, length in enumerate(keys)]
        slots.fill_(-1)
        if new:
            slots[:tokens] = torch.cat([x[-count:] for x, count in zip(used, new, strict=True)])
        expected = [x.view(torch.uint8).flatten(0, 1).clone() for x in caches]
        for flat, fresh in zip(expected, (k, v), strict=True):
            flat[slots[:tokens]] = fresh[:tokens].to(cache).view(torch.uint8)
        out.fill_(7)
        graph.replay()
        for flat, written in zip(expected, caches, strict=True):
            assert torch.equal(written.view(torch.uint8).flatten(0, 1), flat)
        assert (out[tokens:] == 7).all()
        if new:
            seen = (flat[torch.cat(used)].view(cache) for flat in expected)
            Batch(q[:tokens].to(BF16), *seen, new, keys).compare(out[:tokens], lse[:tokens])


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_each_form_of_a_scale_and_each_dtype_of_sinks_gives_the_same_bits(dtype):
    inputs = batch([1, 3, 400, 1], [3000, 70, 900, 333], cache=E4M3)
    arguments = inputs.arguments() | {"q": inputs.q.to(dtype)}
    sinks, half = torch.randn(HEADS, device="cuda").to(BF16), torch.tensor(0.5, device="cuda")
    names = "q_scale", "k_scale", "v_scale"
    expected = cutegen.paged_attention(
        **arguments, **dict.fromkeys(names, 0.5), sinks=sinks.float()
    )
    for scale in (half, half[None], half.repeat(KV_HEADS), half.expand(4, KV_HEADS)):
        result = cutegen.paged_attention(**arguments, **dict.fromkeys(names, scale), sinks=sinks)
        assert same_bits(result, expected)
    k, v = (x.to(BF16) / 2 for x in (inputs.k, inputs.v))
    for scale in (half, half[None], half.repeat(KV_HEADS)):
        caches = [torch.zeros_like(arguments[name]) for name in ("k_cache", "v_cache")]
        cutegen.append_kv(k, v, *caches, inputs.slots(16)[1], k_scale=scale, v_scale=scale)
        for written, name in zip(caches, ("k_cache", "v_cache"), strict=True):
            assert torch.equal(written.float(), arguments[name].float().nan_to_num(0))
