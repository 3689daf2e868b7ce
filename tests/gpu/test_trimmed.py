"""Used lengths, left padding and caches without pages. All padding holds NaN."""

from functools import partial

import heads
import pytest
import torch
from heads import BF16, bounds_of
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from pages import batch
from promises import assert_traceable, kernels_launched
from trimming import CACHED, CONTIGUOUS, FORMS, counts, trimmed

import cutegen

pytestmark = pytest.mark.gpu

KEYS, LEFTPAD = [3000, 333, 50, 700, 0, 2], [0, 77, 16, 131, 9, 1]
QUERIES = {"decode": [1, 3, 0, 2, 1, 4], "prefill": [400, 333, 0, 1, 3, 130]}

each_form = pytest.mark.parametrize("form", FORMS)
each_step = pytest.mark.parametrize("step", QUERIES)
prefill_on_tcgen05 = pytest.mark.native("sm100", when=lambda x: x.step == "prefill")


def example(form, step, leftpad=LEFTPAD, page_size=16, **options):
    return trimmed(form, batch(QUERIES[step], KEYS, **options), leftpad, page_size)


@each_form
@each_step
@pytest.mark.parametrize("leftpad", [None, LEFTPAD], ids=["right", "both"])
@prefill_on_tcgen05
def test_padding_is_trimmed(form, step, leftpad):
    call = example(form, step, leftpad)
    for causal in (True, False):
        call.check(causal, max_seqlen_q=max(QUERIES[step]))


@each_form
@each_step
@prefill_on_tcgen05
def test_positions_count_from_the_end_of_the_left_padding(form, step):
    call = example(form, step)
    scales = {f"{x}_scale": torch.rand(6, 2, device="cuda") + 0.5 for x in "qkv"}
    call.check(window=(100, 0), sinks=torch.randn(8, device="cuda"), **scales)
    call.check(causal=False, window=(20, 7))
    call.check(chunk=48)


@each_form
@each_step
@prefill_on_tcgen05
def test_every_option_at_once(form, step):
    call, queries = example(form, step, dtype=heads.FP16, dim=64), max(QUERIES[step]) + 1
    shape = (6, queries, queries) if form in CACHED else (6, 8, queries, max(KEYS) + 5)
    mask, slopes = torch.rand(shape, device="cuda") < 0.7, torch.rand(8, device="cuda") / 16
    call.check(mask=mask, window=(300, 0), softcap=20.0, alibi_slopes=slopes)


@each_step
@pytest.mark.parametrize(
    ("form", "options"),
    [("padded", {"dtype": E4M3}), ("unpaged", {"cache": E4M3}), ("paged", {"cache": E4M3}),
     ("padded", {"dim": 512}), ("paged", {"dim": 512}), ("paged", {"page_size": 1}),
     ("paged", {"page_size": 528}), ("varlen", {"dim": 72, "dim_v": 104, "group": 7})],
    ids=str,
)  # fmt: skip
def test_other_dtypes_heads_and_pages(form, step, options):
    example(form, step, **options).check()


@pytest.mark.parametrize("form", ["padded", "varlen", "unpaged"])
def test_few_queries_take_only_the_decode_kernel(form):
    call = example(form, "decode")
    names = kernels_launched(lambda: call.op(max_seqlen_q=4))
    assert [name.split("_")[0] for name in names if "_sm" in name] == ["decode"]


@pytest.mark.parametrize("form", CONTIGUOUS)
def test_the_decode_kernel_takes_a_mask_of_keys_which_may_hide_nan(form):
    inputs, mask = batch(QUERIES["decode"], KEYS), torch.rand(6, 1, 1, 3005, device="cuda") < 0.8
    mask[0, ..., 500:2000] = False
    expected = trimmed(form, inputs).check(mask=mask, max_seqlen_q=4)
    hidden = ~torch.cat([row[:keys] for row, keys in zip(mask[:, 0, 0], KEYS, strict=True)])
    inputs.k[hidden] = inputs.v[hidden] = torch.nan
    call = partial(trimmed(form, inputs).op, causal=True, mask=mask, max_seqlen_q=4)
    assert same_bits(call(out=torch.full_like(expected, 7)), expected)
    assert [name.split("_")[0] for name in kernels_launched(call) if "_sm" in name] == ["decode"]


def test_a_wrong_hint_loses_no_query():
    example("varlen", "prefill").check(max_seqlen_q=1)


@each_form
@each_step
def test_unused_rows_of_a_new_output_are_zero(form, step):
    call = example(form, step)
    out, lse = call.op(return_lse=True)
    assert not out.flatten(0, -3).index_fill(0, call.rows, 0).any()
    assert lse.flatten(0, -2).index_fill(0, call.rows, -torch.inf).isneginf().all()


@each_form
def test_lists_of_blocks_count_from_the_end_of_the_left_padding(form):
    call = example(form, "decode")
    tokens = call.arguments["q"].shape[:-2]
    lists = torch.randint(-1, 12, (*tokens, 2, 5), device="cuda")
    out = torch.full(call.arguments["q"].shape, 7, dtype=BF16, device="cuda")
    options = {"causal": True, "block_size": 32, "return_lse": True}
    results = call.op(block_indices=lists, out=out, **options)
    own = lists.flatten(0, -3)[call.rows]
    expected = cutegen.paged_attention(**call.inputs.arguments(), block_indices=own, **options)
    torch.testing.assert_close(call.used(*results), expected, atol=2e-2, rtol=0)
    assert (out.flatten(0, -3).index_fill(0, call.rows, 7) == 7).all()


@each_step
@pytest.mark.parametrize("slots", [3001, 3139])
def test_a_cache_is_appended_to_and_read_with_any_strides_and_rows(step, slots):
    inputs, rows = batch(QUERIES[step], KEYS), torch.tensor([7, 0, 5, 2, 3, 8], device="cuda")
    pool = torch.full((9, 2, 2, slots, 128), torch.nan, dtype=BF16, device="cuda")
    caches = pool.transpose(2, 3).unbind(1)
    places = [
        row * slots + torch.arange(n, device="cuda") for row, n in zip(rows, KEYS, strict=True)
    ]
    cutegen.append_kv(inputs.k, inputs.v, *caches, torch.cat(places), paged=False)
    results = cutegen.kvcache_attention(
        inputs.q, *caches, counts(KEYS).long(), cu_seqlens_q=bounds_of(QUERIES[step]),
        cache_batch_idx=rows, return_lse=True,
    )  # fmt: skip
    inputs.compare(*results)


@pytest.mark.parametrize("queries", [1, 700])
def test_the_requests_of_a_cache_may_lie_over_4_gib_apart(queries):
    q, k, v = heads.padded(2, queries, 900)
    pool = torch.empty((1 << 31) + (1 << 20), dtype=BF16, device="cuda")
    strides = (1 << 31) + 64, 256, 128, 1
    far = [pool.as_strided(x.shape, strides, i << 18).copy_(x) for i, x in enumerate((k, v))]
    lengths = counts([800, 900])
    expected = cutegen.kvcache_attention(q, k, v, lengths)
    assert same_bits(cutegen.kvcache_attention(q, *far, lengths), expected)


@each_form
@each_step
def test_nonsense_in_the_counts_stays_inside_the_tensors(form, step):
    call = example(form, step)
    q = call.arguments["q"]
    for tensor in call.arguments.values():
        if tensor.is_floating_point():
            tensor.nan_to_num_(0)
    out, buffer = framed(torch.zeros(q.shape[:-2].numel(), 1024, dtype=BF16, device="cuda"))
    names = [x for x in (*heads.COUNTS, "kv_lens", "cache_seqlens") if x in call.arguments]
    names += ["cache_batch_idx"] if form == "unpaged" else []
    wild = counts([-5, 2**31 - 1, 90, -(2**31), 2**30, 3])
    for turn in range(6):
        given = {name: wild.roll(turn * (index + 1)) for index, name in enumerate(names)}
        call.op(**given, causal=True, out=out.view(q.shape))
    assert frame_is_intact(buffer)
    assert out.isfinite().all()


@each_form
@each_step
def test_one_graph_serves_any_counts(form, step):
    call, graph = example(form, step), torch.cuda.CUDAGraph()
    names = [x for x in (*heads.COUNTS, "kv_lens", "cache_seqlens") if x in call.arguments]
    held = {name: torch.zeros(6, dtype=torch.int32, device="cuda") for name in names}
    with torch.cuda.graph(graph):
        results = call.op(**held, causal=True, return_lse=True)
    graph.replay()
    assert not results[0].any()
    for name, tensor in held.items():
        tensor.copy_(call.arguments[name])
    graph.replay()
    call.compare(*results, causal=True)


@pytest.mark.parametrize("queries", [1, 700])
def test_waits_for_counts_from_a_predecessor_that_signals_early(queries):
    q, k, v = heads.padded(4, queries, 900)
    given = {"seqused_k": counts([900, 800, 750, 20]), "cache_leftpad": counts([5, 0, 30, 1])}
    expected = cutegen.attention(q, k, v, **given)
    for tensor in given.values():
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.attention(q, k, v, **given), expected)


@pytest.mark.parametrize("form", CONTIGUOUS)
def test_with_batch_invariance_padding_changes_no_bit(form):
    call, options = example(form, "prefill"), {"window": (200, 0), "return_lse": True}
    bounds = {"cu_seqlens_q": bounds_of(QUERIES["prefill"]), "cu_seqlens_k": bounds_of(KEYS)}
    with cutegen.override(batch_invariant=True):
        expected = cutegen.attention(*call.inputs[:3], **bounds, **options)
        assert all(map(same_bits, call.used(*call.op(**options)), expected))


@each_form
def test_the_runner_gives_the_ops_bits(form):
    call = example(form, "decode")
    cache = {"paged": {"page_size": 16}, "unpaged": {"kvcache": True}}.get(form, {})
    runner = cutegen.AttentionRunner(dtype=BF16, heads=8, kv_heads=2, head_dim=128, **cache)
    given = {name.removesuffix("_cache"): x for name, x in call.arguments.items()}
    assert same_bits(runner(**given), call.op())


def test_opcheck_and_torch_compile():
    q, k, v = heads.padded(2, 3, 201)
    used, leftpad = counts([201, 90]), counts([7, 0])

    def model(q):
        first = cutegen.attention(q, k, v, seqused_q=counts([3, 1]), seqused_k=used)
        out = torch.empty_like(q)
        return cutegen.kvcache_attention(first, k, v, used, cache_leftpad=leftpad, out=out)

    assert_traceable(model, q, ops=2)
