"""What every op promises, for paged_attention."""

import pytest
import torch
from heads import BF16, bounds_of
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from pages import Batch, batch
from promises import (
    assert_overlapping_runs_agree,
    assert_threads_may_share_a_stream,
    assert_traceable,
    reset_peak_memory,
)

import cutegen

pytestmark = pytest.mark.gpu

LENGTHS = [1, 3, 400, 1], [3000, 70, 900, 333]
both_widths = pytest.mark.parametrize("cache", [BF16, E4M3], ids=["bf16", "fp8"])


@both_widths
@pytest.mark.parametrize("page_size", [16, 256])
@pytest.mark.native("sm100")
def test_unused_slots_and_those_left_of_the_window_may_hold_nan(cache, page_size):
    inputs = batch(*LENGTHS, cache=cache)
    clean = inputs.arguments(page_size)
    for name in ("k_cache", "v_cache"):
        clean[name] = clean[name].float().nan_to_num(0).to(cache)
    expected = cutegen.paged_attention(**clean, window=(50, 0))
    for tensor in (inputs.k, inputs.v):
        for rows, new in zip(tensor.split(inputs.k_lengths), inputs.q_lengths, strict=True):
            rows[: len(rows) - new - 50].view(torch.uint8).fill_(0xFF)
    torch.full((1 << 24,), torch.nan, device="cuda")  # the workspace will take its place
    result = cutegen.paged_attention(**inputs.arguments(page_size), window=(50, 0))
    assert same_bits(result, expected)


@both_widths
def test_any_layout_of_the_pool_runs_in_place(cache):
    arguments = batch(*LENGTHS, cache=cache).arguments()
    expected = cutegen.paged_attention(**arguments)
    k, v = (arguments[name].view(torch.uint8) for name in ("k_cache", "v_cache"))
    layouts = [
        [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)],
        [x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for x in (k, v)],
        *(torch.stack([k, v], side).unbind(side) for side in range(4)),
    ]
    arguments |= {name: arguments[name].long() for name in ("kv_lens", "cu_seqlens_q")}
    arguments["page_table"] = arguments["page_table"].long().T.contiguous().T
    arguments["q"] = arguments["q"].repeat(1, 2, 1)[:, 8:]
    out, buffer = framed(torch.empty(len(expected), 1024, dtype=BF16, device="cuda"))
    for k, v in layouts:
        caches = {"k_cache": k.view(cache), "v_cache": v.view(cache)}
        result = cutegen.paged_attention(**arguments | caches, out=out.zero_().view(expected.shape))
        assert same_bits(result, expected)
    assert frame_is_intact(buffer)


def test_awkward_queries_are_copied_and_awkward_caches_refused():
    arguments = batch(*LENGTHS).arguments()
    expected, q = cutegen.paged_attention(**arguments), arguments["q"]

    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    for change in (shifted, lambda x: x.mT.contiguous().mT):
        assert same_bits(cutegen.paged_attention(**arguments | {"q": change(q)}), expected)
        with pytest.raises(cutegen.ArgumentError, match=r"v_cache has strides .* 16 bytes"):
            cutegen.paged_attention(**arguments | {"v_cache": change(arguments["v_cache"])})
    assert same_bits(cutegen.paged_attention(**arguments, out=q), expected)


def test_a_pool_far_past_4_gib():
    inputs = batch([1, 400], [70, 430], kv_heads=24)
    arguments = inputs.arguments(256)
    expected, small = cutegen.paged_attention(**arguments), arguments["k_cache"]
    pool = torch.empty(len(small), 1 << 30, dtype=BF16, device="cuda")
    parts = pool[:, -2 * small[0].numel() :].unflatten(1, (2, *small.shape[1:])).unbind(1)
    cutegen.append_kv(inputs.k, inputs.v, *parts, inputs.slots(256)[1])
    caches = {"k_cache": parts[0], "v_cache": parts[1]}
    assert same_bits(cutegen.paged_attention(**arguments | caches), expected)


def test_empty_inputs():
    arguments = batch([2, 1], [5, 9]).arguments()
    assert cutegen.paged_attention(**arguments | {"q": arguments["q"][:0]}).shape == (0, 8, 128)
    for changes in (
        {"page_table": arguments["page_table"][:, :0]},
        {name: arguments[name][:0] for name in ("k_cache", "v_cache")},
        {"kv_lens": arguments["kv_lens"] * 0},
    ):
        out, lse = cutegen.paged_attention(**arguments | changes, return_lse=True)
        assert not out.any()
        assert lse.isneginf().all()


@both_widths
@pytest.mark.native("sm100")
def test_nonsense_on_the_device_stays_inside_the_tensors(cache):
    inputs = batch([100] * 7, [256] * 7, cache=cache)
    arguments, wild = inputs.arguments(), [-5, 2**31 - 1, 90, -(2**31), 300, 7, 8, 150]
    expected, wild = cutegen.paged_attention(**arguments), torch.tensor(wild).int().cuda()
    out, buffer = framed(torch.zeros(700, 1024, dtype=BF16, device="cuda"))
    table = arguments["page_table"].clone()
    table[:, ::3] = wild[:6] * 999
    for longest in (None, 1):
        nonsense = {"cu_seqlens_q": wild, "kv_lens": wild.flip(0)[:7], "page_table": table}
        cutegen.paged_attention(
            **arguments | nonsense, max_seqlen_q=longest, out=out.view(expected.shape)
        )
    assert frame_is_intact(buffer)
    assert same_bits(cutegen.paged_attention(**arguments), expected)


@both_widths
def test_the_same_bits_again_and_in_any_batch(cache):
    new = [(1, 1, 4, 16, 17, 200)[i % 6] for i in range(40)]
    inputs = batch(new, [200 + i * i * 97 % 3000 for i in range(40)], cache=cache)
    arguments, first = inputs.arguments(), inputs.check()
    assert sum((cutegen.paged_attention(**arguments) != first).sum() for _ in range(300)) == 0
    with cutegen.configure(batch_invariant=True):
        whole = inputs.check().split(new)
        parts = inputs.q.split(new), *(x.split(inputs.k_lengths) for x in (inputs.k, inputs.v))
        for index in range(13, 18):
            q, k, v = (each[index] for each in parts)
            alone = Batch(q, k, v, [len(q)], [len(k)]).arguments()
            assert same_bits(cutegen.paged_attention(**alone), whole[index])


def test_one_graph_serves_any_lengths():
    full = batch([300, 1, 1, 1], [8192] * 4)
    arguments, graph = full.arguments(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = cutegen.paged_attention(**arguments, return_lse=True)
    for new, keys in (([1, 1, 1, 300], [8192, 1, 0, 300]), ([1, 299, 2, 1], [1, 8192, 17, 0])):
        arguments["cu_seqlens_q"].copy_(bounds_of(new))
        arguments["kv_lens"].copy_(torch.tensor(keys))
        graph.replay()
        used = torch.cat([torch.arange(n) + 8192 * i for i, n in enumerate(keys)]).cuda()
        Batch(full.q, full.k[used], full.v[used], new, keys).compare(out, lse)


@pytest.mark.parametrize("graphs", [False, True], ids=["streams", "graphs"])
def test_launches_that_overlap_share_no_counter(graphs):
    arguments = batch([1, 400, 2], [20000, 900, 9000]).arguments()
    with cutegen.configure(sm_count=48):
        assert_overlapping_runs_agree(lambda: cutegen.paged_attention(**arguments), graphs)


@pytest.mark.parametrize("lengths", [LENGTHS, ([1, 3], [3000, 70])], ids=["mixed", "decoding"])
def test_waits_for_a_predecessor_that_signals_early(lengths):
    arguments = batch(*lengths, cache=E4M3).arguments() | {
        "mask": torch.rand(400, 400, device="cuda") < 0.5,
        **{name: torch.rand(8, device="cuda") for name in ("sinks", "alibi_slopes")},
        **{f"{x}_scale": torch.rand(2, device="cuda") for x in "qkv"},
    }
    options = {"window": (2000, 0), "softcap": 9.0}
    expected = cutegen.paged_attention(**arguments, **options)
    for tensor in arguments.values():
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.paged_attention(**arguments, **options), expected)


def test_threads_share_a_stream():
    arguments = batch([1, 700, 2], [20000, 900, 9000]).arguments()
    assert_threads_may_share_a_stream(lambda: cutegen.paged_attention(**arguments))


def test_decoding_alone_waits_for_such_a_predecessor_too():
    arguments = batch([1, 1], [3000, 70]).arguments()
    expected = cutegen.paged_attention(**arguments, max_seqlen_q=1)
    for tensor in arguments.values():
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.paged_attention(**arguments, max_seqlen_q=1), expected)


def test_a_successor_waits_for_both_kernels_of_a_mixed_batch():
    arguments = batch([1, 3000], [64, 30000], kv_heads=1, group=2).arguments()
    parts = cutegen.paged_attention(**arguments, return_lse=True)
    torch.cuda.synchronize()
    expected, out = cutegen.merge_attention(*parts, *parts)[0], torch.zeros_like(parts[0])
    torch.cuda._sleep(20_000_000)
    again = cutegen.paged_attention(**arguments, return_lse=True, out=out)
    assert same_bits(cutegen.merge_attention(*again, *again)[0], expected)


@pytest.mark.parametrize("keys", [64, 131072])
def test_the_workspace_is_bounded(keys):
    arguments = batch([16], [keys], kv_heads=1, dim=256).arguments()
    out = torch.empty_like(arguments["q"])
    reset_peak_memory()
    cutegen.paged_attention(**arguments, out=out)
    assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64e6


def test_the_runner_gives_the_ops_bits():
    fixed = {"window": (64, 0), "return_lse": True, "v_scale": 2.0}
    runner = cutegen.AttentionRunner(
        dtype=BF16, heads=8, kv_heads=2, head_dim=128, kv_dtype=E4M3, page_size=16, **fixed
    )
    inputs = batch(*LENGTHS, cache=E4M3)
    *tensors, bounds = inputs.arguments().values()
    expected = cutegen.paged_attention(*tensors, cu_seqlens_q=bounds, **fixed)
    assert all(map(same_bits, runner(*tensors, cu_seqlens_q=bounds), expected))
    with pytest.raises(cutegen.ArgumentError, match="the runner's page_size"):
        runner(*list(inputs.arguments(32).values())[:5], cu_seqlens_q=bounds)


def test_opcheck_and_torch_compile():
    inputs = batch([1, 3], [100, 40])
    q, *tensors, bounds = inputs.arguments().values()
    caches, slots = (
        [x.nan_to_num_(0) for x in tensors[:2]],
        inputs.slots(16)[1][[99, 137, 138, 139]],
    )
    runner = cutegen.AttentionRunner(dtype=BF16, heads=8, kv_heads=2, head_dim=128, page_size=16)

    def model(q):
        cutegen.append_kv(q[:, :2], q[:, 2:4], *caches, slots, k_scale=2.0)
        first = cutegen.paged_attention(q, *tensors, cu_seqlens_q=bounds, max_seqlen_q=3)
        return runner(first, *tensors, cu_seqlens_q=bounds, out=torch.empty_like(q))

    assert_traceable(model, q, ops=3)
    with pytest.raises(NotImplementedError, match="forward only"):
        cutegen.paged_attention(q.requires_grad_(), *tensors, cu_seqlens_q=bounds).sum().backward()
