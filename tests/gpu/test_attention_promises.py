"""What every op promises, for attention."""

import threading

import heads
import pytest
import torch
from heads import BF16, bounds_of, padded, ragged
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from promises import (
    assert_overlapping_runs_agree,
    assert_traceable,
    kernels_launched,
    reset_peak_memory,
)

import cutegen

pytestmark = pytest.mark.gpu

both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
sixteen_bits_in_dsl = pytest.mark.also_in_dsl(when=lambda x: x.dtype != E4M3)
sixteen_bits_on_tcgen05 = pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3)


def poison(*views):
    for view in views:
        view.view(torch.uint8).fill_(0xFF)


@both_widths
@pytest.mark.usefixtures("each_tile_height")
@sixteen_bits_in_dsl
@sixteen_bits_on_tcgen05
def test_other_sequences_and_padding_may_hold_nan(dtype):
    (q, k, v), _ = ragged([600], [900], dtype=dtype)
    bounds = {"cu_seqlens_q": bounds_of([50, 200, 30]), "cu_seqlens_k": bounds_of([70, 333, 5])}
    expected = cutegen.attention(q[None, 50:250], k[None, 70:403], v[None, 70:403])[0]
    poison(q[:50], q[250:], k[:70], k[403:], v[:70], v[403:])
    out = torch.full(q.shape, 7, dtype=BF16, device="cuda")
    assert same_bits(cutegen.attention(q, k, v, **bounds, out=out)[50:250], expected)
    assert (out[280:] == 7).all()


@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_keys_left_of_the_window_may_hold_nan():
    q, k, v = padded(2, 70, 1000)
    expected = cutegen.attention(q, k, v, window=(99, 0))
    poison(k[:, :831], v[:, :831])
    assert same_bits(cutegen.attention(q, k, v, window=(99, 0)), expected)


@both_widths
@sixteen_bits_on_tcgen05
def test_keys_that_a_mask_hides_from_all_may_hold_nan(dtype):
    q, k, v = padded(2, 300, 600, dtype=dtype)
    mask = torch.rand(2, 1, 1, 600, device="cuda") < 0.9
    mask[0, ..., :150] = mask[1, ..., 400:] = False
    expected = cutegen.attention(q, k, v, mask=mask)
    for tensor in (k, v):
        tensor.view(torch.uint8)[~mask[:, 0, 0]] = 0xFF
    assert same_bits(cutegen.attention(q, k, v, mask=mask), expected)


@pytest.mark.also_in_dsl
def test_views_run_without_a_copy():
    fused = torch.randn(2, 300, 8, 128, device="cuda").bfloat16()
    packed_kv = torch.randn(2, 300, 2, 2, 128, device="cuda").bfloat16()
    q, k, v = fused.split([4, 2, 2], 2)
    head_major = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    shared = q, k[:1].expand_as(k), v[:1].expand_as(v)
    out, buffer = framed(torch.empty(600, 512, dtype=BF16, device="cuda"))
    for views in ((q, k, v), (q, *packed_kv.unbind(2)), head_major, shared):
        expected = cutegen.attention(*(x.contiguous() for x in views), causal=True)
        reset_peak_memory()
        result = cutegen.attention(*views, causal=True, out=out.view(q.shape))
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        assert same_bits(result, expected)
    assert frame_is_intact(buffer)
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds_of([300, 300]).long())
    flat = cutegen.attention(*(x.flatten(0, 1) for x in (q, k, v)), **bounds)
    assert same_bits(flat, cutegen.attention(q, k, v).flatten(0, 1))


@pytest.mark.native("sm100")
def test_awkward_views_are_copied_and_out_may_be_an_input():
    q, k, v = padded(2, 140, 140, kv_heads=4)
    expected = cutegen.attention(q, k, v)

    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    def turned(x):
        return x.mT.contiguous().mT

    for change in (shifted, turned):
        assert same_bits(cutegen.attention(*map(change, (q, k, v))), expected)
        assert same_bits(cutegen.attention(q, k, v, out=change(q)), expected)
    assert same_bits(cutegen.attention(q, k, v, out=v), expected)


def test_empty_inputs():
    q, k, v = padded(2, 5, 9)
    assert cutegen.attention(q[:, :0], k, v).shape == (2, 0, 4, 128)
    assert cutegen.attention(q[:0], k[:0], v[:0]).shape == (0, 5, 4, 128)
    sinks = torch.randn(4, device="cuda")
    for options, expected in (({}, torch.full_like(sinks, -torch.inf)), ({"sinks": sinks}, sinks)):
        out, lse = cutegen.attention(q, k[:, :0], v[:, :0], return_lse=True, **options)
        assert not out.any()
        assert torch.equal(lse, expected.expand_as(lse))
    assert cutegen.merge_attention(*[out[:0], lse[:0]] * 2)[0].shape == (0, 5, 4, 128)


@pytest.mark.native("sm100")
def test_nonsense_in_the_bounds_stays_inside_the_tensors():
    (q, k, v), _ = ragged([200], [200])
    out, buffer = framed(torch.zeros(200, 512, dtype=BF16, device="cuda"))
    wild = torch.tensor([-5, 2**31 - 1, 90, -(2**31), 300, 7, 7, 150], dtype=torch.int32).cuda()
    for mask in (None, torch.ones(3, 5, dtype=torch.bool, device="cuda")):
        bounds = {"cu_seqlens_q": wild, "cu_seqlens_k": wild.flip(0)}
        cutegen.attention(q, k, v, **bounds, mask=mask, causal=True, out=out.view(q.shape))
    assert frame_is_intact(buffer)
    assert out.isfinite().all()


@pytest.mark.also_in_dsl
def test_offsets_are_64_bit():
    tensors = padded(1, 5, 5, kv_heads=4)
    pool = torch.empty(9 << 29, dtype=BF16, device="cuda")
    q, k, v, out = (pool.as_strided((5, 4, 128), (1 << 30, 128, 1), 512 * i) for i in range(4))
    for view, tensor in zip((q, k, v), tensors, strict=True):
        view.copy_(tensor[0])
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds_of([5]))
    expected = cutegen.attention(*tensors)[0]
    assert same_bits(cutegen.attention(q, k, v, **bounds), expected)
    assert same_bits(cutegen.attention(*(x[0] for x in tensors), **bounds, out=out), expected)


@both_widths
@sixteen_bits_in_dsl
def test_the_same_bits_again_and_in_any_batch(dtype):
    lengths = [1 + i * i * 97 % 700 for i in range(70)]
    (q, k, v), bounds = ragged(lengths, lengths, dtype=dtype)
    first = heads.check(q, k, v, **bounds, causal=True)
    wrong = sum(
        (cutegen.attention(q, k, v, **bounds, causal=True) != first).sum() for _ in range(200)
    )
    assert wrong == 0
    with cutegen.configure(batch_invariant=True):
        whole = cutegen.attention(q, k, v, **bounds, window=(200, 0))
        rows = slice(sum(lengths[:40]), sum(lengths[:41]))
        alone = cutegen.attention(q[None, rows], k[None, rows], v[None, rows], window=(200, 0))
    assert same_bits(alone[0], whole[rows])


@pytest.mark.also_in_dsl
def test_one_graph_serves_any_lengths():
    tensors, bounds = ragged([8192, 1, 0, 300], [8192, 1, 0, 300], heads=2, kv_heads=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = cutegen.attention(*tensors, **bounds, causal=True, return_lse=True)
    for lengths in ([8192, 1, 0, 300], [1, 8192, 17, 0]):
        for tensor in bounds.values():
            tensor.copy_(bounds_of(lengths))
        graph.replay()
        used = sum(lengths)
        heads.compare(out[:used], lse[:used], *tensors, **bounds, causal=True)


@pytest.mark.parametrize("graphs", [False, True], ids=["streams", "graphs"])
@pytest.mark.also_in_dsl
def test_launches_that_overlap_share_no_counter(graphs):
    tensors = padded(4, 1000, 1000)
    with cutegen.configure(sm_count=20):
        assert_overlapping_runs_agree(lambda: cutegen.attention(*tensors), graphs)


def test_a_fresh_thread_on_its_own_stream():
    tensors, stream = padded(1, 100, 100), torch.cuda.Stream()
    expected = cutegen.attention(*tensors)
    out = torch.zeros_like(expected)
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            cutegen.attention(*tensors, out=out)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    torch.cuda.synchronize()
    assert same_bits(out, expected)


def test_waits_for_a_predecessor_that_signals_early():
    (q, k, v), bounds = ragged([100, 200], [150, 300])
    extras = {
        "mask": torch.rand(200, 300, device="cuda") < 0.5,
        **{name: torch.rand(4, device="cuda") for name in ("sinks", "alibi_slopes")},
        **{f"{x}_scale": torch.rand(2, device="cuda") for x in "qkv"},
    }
    options = {"window": (200, 9), "softcap": 9.0, "return_lse": True, **bounds, **extras}
    parts = cutegen.attention(q, k, v, **options)
    for tensor in (q, k, v, *bounds.values(), *extras.values()):
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.attention(q, k, v, **options)[0], parts[0])
    parts = (*parts, parts[0] * 2, parts[1] + 1)
    expected = cutegen.merge_attention(*parts)[0]
    for tensor in parts:
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.merge_attention(*parts)[0], expected)


@pytest.mark.also_in_dsl
def test_the_runner_gives_attentions_bits():
    fixed = {"causal": True, "window": (64, 0), "return_lse": True, "v_scale": 2.0}
    runner = cutegen.AttentionRunner(dtype=BF16, heads=4, kv_heads=2, head_dim=128, **fixed)
    sinks = torch.randn(4, device="cuda")
    for seed in range(2):
        tensors, bounds = ragged([100, 200], [150, 300], seed=seed)
        expected = cutegen.attention(*tensors, **bounds, sinks=sinks, **fixed)
        assert all(map(same_bits, runner(*tensors, **bounds, sinks=sinks), expected))
    with pytest.raises(cutegen.ArgumentError, match=r"q has shape .* the runner's heads"):
        runner(*padded(1, 4, 4, heads=8))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_runners_target_holds_through_the_dispatcher(target, compiled):
    runner = cutegen.AttentionRunner(
        dtype=BF16, heads=4, kv_heads=2, head_dim=128, arch=target.name
    )
    torch.compiler.reset()
    call, tensors = (
        torch.compile(runner, backend="eager", fullgraph=True) if compiled else runner,
        padded(1, 9, 9),
    )
    with cutegen.configure(arch=None):
        (name,) = kernels_launched(lambda: call(*tensors))
    assert name.startswith(f"attention_{target.name}_")


@pytest.mark.also_in_dsl
def test_opcheck_and_torch_compile():
    q, k, v = padded(2, 100, 200)
    runner = cutegen.AttentionRunner(dtype=BF16, heads=4, kv_heads=2, head_dim=128, causal=True)

    def model(q):
        first = cutegen.attention(q, k[:, :90], v[:, :90], return_lse=True)
        out = torch.empty_like(q)
        second = cutegen.attention(q, k[:, 90:], v[:, 90:], causal=True, return_lse=True, out=out)
        merged, lse = cutegen.merge_attention(*first, *second)
        cutegen.merge_attention(merged, lse, *first, out=out)
        return runner(out, k, v)

    assert_traceable(model, q, ops=5)
    with pytest.raises(NotImplementedError, match="forward only"):
        cutegen.attention(q.requires_grad_(), k, v).sum().backward()
