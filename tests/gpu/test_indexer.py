"""index_logits, index_topk and append_index_keys against fp64, a sort and plain torch."""

import random

import pytest
import torch
from indexer import contiguous, ints, paged, top_k, write_cache
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, quantized, same_bits
from promises import assert_overlapping_runs_agree, assert_traceable, reset_peak_memory

import cutegen

pytestmark = pytest.mark.gpu

# Of the logit that the operands' magnitudes would give. FP8 wgmma accumulates with about 14 bits.
ERROR_BOUND = 2**-12
each_head_count = pytest.mark.parametrize("heads", [1, 16, 20, 32, 48, 64])
LENGTHS = [700, 1, 0, 128, 129, 5000, 63, 2049]
TOKENS = [3, 1, 2, 0, 8, 53, 5, 7]


def logits_of(problem):
    return cutegen.index_logits(**problem.arguments, max_keys=problem.longest)


def assert_exact(problem, k=100):
    """The logits are exact and nothing else is written. Both forms of the top-k match a sort."""
    expected = problem.logits().float()
    out, frame = framed(torch.full_like(expected, 0.001))
    cutegen.index_logits(**problem.arguments, max_keys=problem.longest, out=out)
    torch.testing.assert_close(out, expected.where(problem.seen, 0.001), rtol=0, atol=0)
    assert frame_is_intact(frame)
    best = top_k(expected, problem.lengths, k)
    assert torch.equal(cutegen.index_topk(**problem.arguments, k=k), best)
    slots = cutegen.index_topk(**problem.arguments, k=k, as_slots=True)
    assert torch.equal(slots, problem.as_slots(best))


@each_head_count
def test_causal_prefill_on_contiguous_keys(heads):
    assert_exact(contiguous(range(2901, 3002), 3001, heads))


@each_head_count
def test_each_token_has_its_own_range(heads):
    starts, ends = (random.Random(seed).choices(range(-50, 1100), k=61) for seed in (0, 1))
    assert_exact(contiguous([*ends, 2**31 - 1], 999, heads, [*starts, -(2**31)]))


@each_head_count
def test_decoding_on_a_paged_cache(heads):
    assert_exact(paged(LENGTHS, heads=heads))


@each_head_count
def test_requests_have_unequal_tokens(heads):
    assert_exact(paged(LENGTHS, TOKENS, heads))


@pytest.mark.parametrize("page_size", [16, 32, 48, 128, 256])
@pytest.mark.parametrize("tokens", [None, TOKENS], ids=["decode", "varlen"])
def test_page_sizes_and_windows(page_size, tokens):
    assert_exact(paged(LENGTHS, tokens, page_size=page_size, window=1500))
    with cutegen.override(sm_count=2):  # a CTA then needs several batches of pages for one item
        assert_exact(paged(LENGTHS, tokens, page_size=page_size))


def test_dim_64():
    assert_exact(paged(LENGTHS, heads=16, dim=64))
    assert_exact(paged(LENGTHS, TOKENS, heads=16, dim=64))
    assert_exact(contiguous([5, 300], 300, heads=16, dim=64))


@pytest.mark.parametrize("count", [1, 7, 130])
def test_few_keys(count):
    assert_exact(contiguous([count], count))


def test_a_million_keys():
    assert_exact(paged([1 << 20, 300], heads=16), k=2048)
    assert_exact(contiguous([1 << 20, 1_000_000, 9000], 1 << 20, heads=16), k=2048)


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_random_values_are_within_the_bound(heads):
    for problem in (
        contiguous(range(19_950, 20_000), 20_000, heads, exact=False),
        paged([20_000, 9000], heads=heads, exact=False),
    ):
        logits = logits_of(problem)
        error = (logits - problem.logits()).abs() / problem.logits(torch.abs)
        assert float(error[problem.seen].max()) <= ERROR_BOUND
        best = top_k(logits, problem.lengths, 2048)
        assert torch.equal(cutegen.index_topk(**problem.arguments, k=2048), best)


@pytest.mark.parametrize("heads", [16, 64])
def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_schedule(heads):
    whole = paged([3000], [29], heads, exact=False)
    last = {name: whole.arguments[name][-1:] for name in ("q", "weights", "ends")}
    alone = cutegen.index_logits(**whole.arguments | last | {"cu_seqlens_q": None}, max_keys=3000)
    flat = cutegen.index_logits(**last, keys=whole.codes, key_scales=whole.scales, max_keys=3000)
    assert same_bits(alone, logits_of(whole)[-1:])
    assert same_bits(alone, flat)


def test_70000_tokens():
    problem = contiguous([i % 201 for i in range(70_000)], 200, heads=16)
    best = top_k(problem.logits().float(), problem.lengths, 32)
    assert torch.equal(cutegen.index_topk(**problem.arguments, k=32), best)
    cache = torch.zeros(4, 64, 132, dtype=torch.uint8, device="cuda")
    write_cache(cache, problem.slots, problem.codes, problem.scales)
    table = ints(range(4)).expand(70_000, -1)
    arguments = problem.arguments | {"keys": cache, "key_scales": None, "page_table": table}
    assert torch.equal(cutegen.index_topk(**arguments, k=32), best)


@pytest.mark.parametrize("workspace_bytes", [200_000, 1 << 20])
def test_the_workspace_is_bounded_and_chunks_change_nothing(workspace_bytes):
    for problem in (paged([40_000, 900, 35_000], [9, 2, 30]), contiguous([40_000] * 41, 40_000)):
        best = top_k(problem.logits().float(), problem.lengths, 512)
        out = torch.empty_like(best)
        reset_peak_memory()
        before = torch.cuda.memory_allocated()
        cutegen.index_topk(**problem.arguments, k=512, workspace_bytes=workspace_bytes, out=out)
        assert torch.cuda.max_memory_allocated() - before <= workspace_bytes
        assert torch.equal(out, best)


def test_max_keys_cuts_each_range():
    problem = paged(LENGTHS, TOKENS, window=1000)
    expected, seen = problem.logits().float()[:, :300], problem.seen[:, :300]
    logits = cutegen.index_logits(**problem.arguments, max_keys=300)
    assert torch.equal(logits[seen], expected[seen])
    best = top_k(expected, problem.lengths, 64)
    assert torch.equal(cutegen.index_topk(**problem.arguments, k=64, max_keys=300), best)


@pytest.mark.parametrize("tokens", [None, [2, 1, 4, 3]], ids=["decode", "varlen"])
def test_one_graph_serves_any_lengths_between_eager_calls(tokens):
    problem, other = paged([40_000] * 4, tokens, heads=16), contiguous([9000] * 7, 9000, heads=16)
    logits, ends = problem.logits().float(), problem.arguments["ends"].zero_()
    other_best = top_k(other.logits().float(), other.lengths, 512)
    cutegen.index_topk(**problem.arguments, k=512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cutegen.index_topk(**problem.arguments, k=512)
    for lengths in ([0], [39_000, 1, 0, 300], [1, 8193, 39_000], [0], [256, 257, 1024, 1025]):
        ends.copy_(ints((lengths * 10)[: len(ends)]))
        graph.replay()
        assert torch.equal(cutegen.index_topk(**other.arguments, k=512), other_best)
        assert torch.equal(out, top_k(logits, ends, 512))


def test_tokens_outside_cu_seqlens_see_no_keys():
    problem = paged([500, 700], [4, 9])
    best = top_k(problem.logits().float(), problem.lengths, 64)
    best[:1] = best[10:] = -1
    arguments = problem.arguments | {"cu_seqlens_q": ints([1, 4, 10])}
    assert torch.equal(cutegen.index_topk(**arguments, k=64), best)


def test_bad_indices_and_an_unwritten_cache_give_positions_in_range():
    problem = paged([9000, 700, 40_000], [4, 9, 2])
    arguments, table = problem.arguments, problem.arguments["page_table"]
    arguments["keys"].fill_(0xFF)
    table[0, :2], table[1] = ints([-1, 2**31 - 1]), -(2**31)
    first = torch.arange(256, device="cuda").expand(15, -1)
    assert torch.equal(cutegen.index_topk(**arguments, k=256), first)  # every logit is NaN
    slots = cutegen.index_topk(**arguments, k=256, as_slots=True)
    assert bool((slots[:4, :128] == -1).all() & (slots[:4, 128:] >= 0).all())
    arguments["ends"].fill_(2**31 - 1)
    for bounds in ([-9, 2**31 - 1, -(2**31), 99], [0, 12, 3, 15], [15, 9, 3, 0]):
        out, frame = framed(torch.zeros_like(slots))
        cutegen.index_topk(**arguments | {"cu_seqlens_q": ints(bounds)}, k=256, out=out)
        assert frame_is_intact(frame)
        assert int(out.min()) >= -1
        assert int(out.max()) < table.shape[1] * 64


def test_empty_inputs():
    arguments = contiguous([5, 9], 9).arguments
    no_keys = {name: arguments[name][:0] for name in ("keys", "key_scales")}
    assert cutegen.index_topk(**arguments | no_keys, k=2).tolist() == [[-1, -1]] * 2
    no_tokens = {name: arguments[name][:0] for name in ("q", "weights", "ends")}
    assert cutegen.index_topk(**arguments | no_tokens, k=2).shape == (0, 2)
    assert cutegen.index_logits(**arguments, max_keys=0).shape == (2, 0)


@pytest.mark.parametrize("margin", [16, 3])
def test_strided_inputs(margin):
    problem = contiguous(range(290, 301), 300, heads=20, starts=[*range(11)])
    arguments = problem.arguments
    arguments["q"] = framed(arguments["q"].flatten(0, 1), margin)[0].unflatten(0, (11, 20))
    arguments["keys"] = framed(arguments["keys"])[0]
    weights = arguments["weights"]
    arguments["weights"] = framed(weights)[0] if margin == 16 else weights.T.contiguous().T
    for name in ("key_scales", "starts", "ends"):
        arguments[name] = framed(arguments[name][:, None], margin)[0][:, 0]
    assert_exact(problem)


@pytest.mark.own_target
def test_the_cache_and_the_logits_lie_past_4_gib():
    problem = paged([600, 300], [2, 1])
    small = problem.arguments["keys"]
    pool = torch.empty(len(small) << 28, dtype=torch.uint8, device="cuda")
    problem.arguments["keys"] = pool.as_strided(small.shape, (1 << 28, 132, 1)).copy_(small)
    assert_exact(problem)
    out = torch.empty(2**31 + 600, device="cuda").as_strided((3, 600), (2**30, 1)).zero_()
    cutegen.index_logits(**problem.arguments, max_keys=600, out=out)
    assert torch.equal(out, problem.logits().float())


@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_give_the_same_bits(graphs):
    arguments = paged([70_000, 9000], [7, 2], exact=False).arguments
    assert_overlapping_runs_agree(lambda: cutegen.index_topk(**arguments, k=2048), graphs)


@pytest.mark.parametrize(
    "late", ["q", "weights", "keys", "ends", "starts", "page_table", "cu_seqlens_q"]
)
def test_it_waits_for_a_predecessor_that_signals_early(late):
    arguments = paged([900, 400], [3, 2], window=300).arguments
    arguments["keys"] = arguments["keys"].contiguous()
    expected, source = cutegen.index_topk(**arguments, k=64), arguments[late].clone()
    arguments[late].view(torch.uint8).zero_()
    write_late(arguments[late], source)
    assert torch.equal(cutegen.index_topk(**arguments, k=64), expected)


def test_debug_kernels_finish():
    with cutegen.override(debug=True):
        assert_exact(paged(LENGTHS, TOKENS))


@pytest.mark.own_target
def test_the_ops_are_traceable():
    arguments = paged([256, 256]).arguments

    def model(q, weights, cache, ends, table, new_keys, slots):
        cutegen.append_index_keys(new_keys, cache, slots)
        logits = cutegen.index_logits(q, weights, cache, ends, max_keys=256, page_table=table)
        return logits[:, :64] + cutegen.index_topk(q, weights, cache, ends, 64, page_table=table)

    inputs = [arguments[x].contiguous() for x in ("q", "weights", "keys", "ends", "page_table")]
    new_keys, slots = torch.randn(1, 128, device="cuda"), arguments["page_table"][0, :1] * 64
    assert_traceable(model, *inputs, new_keys, slots, ops=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("dim", "page_size"), [(128, 64), (64, 48)])
@pytest.mark.parametrize("power_of_two", [True, False])
def test_append_writes_each_keys_bytes_and_no_others(dtype, dim, page_size, power_of_two):
    magnitudes = torch.logspace(-7, 4, 101, device="cuda")[:, None]
    keys = (torch.randn(101, 3 * dim, device="cuda") * magnitudes).to(dtype)[:, dim : 2 * dim]
    keys[50], keys[51], keys[52] = 0, 448, -0.0
    slots = torch.randperm(5 * page_size, device="cuda")[:101]
    slots[:3] = torch.tensor([-1, 5 * page_size, 2**32 + 1 if power_of_two else -(2**31)])
    pool = torch.full((5, page_size + 4, dim + 4), 0xAB, dtype=torch.uint8, device="cuda")
    expected = pool.clone()
    codes, scales = quantized(keys[3:], 1, power_of_two)
    write_cache(expected[:, :page_size], slots[3:], codes, scales[:, 0].contiguous())
    slots = slots if power_of_two else slots.int()
    cutegen.append_index_keys(keys, pool[:, :page_size], slots, power_of_two=power_of_two)
    assert torch.equal(pool, expected)


@pytest.mark.parametrize("late", ["keys", "slots"])
def test_append_waits_for_a_predecessor_that_signals_early(late):
    tensors = {"keys": torch.randn(9, 128, device="cuda"), "slots": ints(range(9))}
    expected, cache = torch.zeros(2, 1, 16, 132, dtype=torch.uint8, device="cuda")
    cutegen.append_index_keys(**tensors, cache=expected)
    source = tensors[late].clone()
    write_late(tensors[late].zero_(), source)
    cutegen.append_index_keys(**tensors, cache=cache.view(E4M3))
    assert torch.equal(cache, expected)


@pytest.mark.own_target
@pytest.mark.parametrize("scale_format", ["ue8m0", "float32"])
def test_append_writes_vllms_bytes(scale_format):
    vllm_ops = pytest.importorskip("vllm._custom_ops", exc_type=ImportError)
    magnitudes = torch.logspace(-7, 4, 4000, device="cuda")[:, None]
    keys = (torch.randn(4000, 128, device="cuda") * magnitudes).bfloat16()
    slots = torch.randperm(4096, device="cuda")[:4000] - 1
    ours, theirs = torch.zeros(2, 64, 64, 132, dtype=torch.uint8, device="cuda")
    cutegen.append_index_keys(keys, ours, slots, power_of_two=scale_format == "ue8m0")
    vllm_ops.indexer_k_quant_and_cache(keys, theirs, slots, 128, scale_format)
    assert torch.equal(ours, theirs)
