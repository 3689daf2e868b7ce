"""Lists of key blocks, in attention and paged_attention."""

import heads
import pytest
import torch
from heads import BF16, bounds_of
from late_writer import write_late
from operands import E4M3, frame_is_intact, framed, same_bits
from pages import Batch, batch
from promises import assert_traceable

import cutegen

pytestmark = pytest.mark.gpu

LENGTHS = [1, 3, 0, 70, 1, 4], [3000, 130, 50, 300, 0, 2]


def lists_for(inputs, block_size, entries=6, list_heads=None):
    """Draw unordered lists with repeats, with -1 anywhere, and with blocks that no token sees."""
    generator, parts = torch.Generator().manual_seed(0), []
    for new, keys in zip(inputs.q_lengths, inputs.k_lengths, strict=True):
        shape = new, list_heads or inputs.k.shape[1], entries
        part = torch.randint(-1, keys // block_size + 3, shape, generator=generator)
        part[::2, 0, 1] = torch.arange(keys - new, keys)[::2] // block_size  # a partly seen block
        part[2::5] = -1
        parts.append(part)
    return torch.cat(parts).int().cuda()


def mask_of(inputs, lists, block_size):
    """Return the lists as [batch, heads, max_q, max_kv]."""
    blocks = torch.arange(max(inputs.k_lengths), device="cuda") // block_size
    rows = (lists[..., None] == blocks).any(2).split(inputs.q_lengths)
    mask = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).transpose(1, 2)
    return mask.repeat_interleave(inputs.q.shape[1] // lists.shape[1], 1)


def compare(inputs, lists, block_size, out, lse, **options):
    options |= {"cu_seqlens_q": bounds_of(inputs.q_lengths)}
    options |= {"cu_seqlens_k": bounds_of(inputs.k_lengths)}
    heads.compare(out, lse, *inputs[:3], mask=mask_of(inputs, lists, block_size), **options)


def with_nan_where_unlisted(inputs, lists, block_size):
    mask = mask_of(inputs, lists, block_size).any(2).unflatten(1, (inputs.k.shape[1], -1)).any(2)
    listed = torch.cat([x.T[:keys] for x, keys in zip(mask, inputs.k_lengths, strict=True)])
    k, v = (x.view(torch.uint8).masked_fill(~listed[..., None], 0xFF) for x in inputs[1:3])
    return inputs._replace(k=k.view(inputs.k.dtype), v=v.view(inputs.v.dtype))


def check(inputs, block_size, page_size, entries=6, list_heads=None, causal=True, **options):
    """With a `page_size` of None, the keys are contiguous."""
    lists = lists_for(inputs, block_size, entries, list_heads)
    given = with_nan_where_unlisted(inputs, lists, block_size)
    out = torch.full_like(inputs.q, torch.nan)
    keywords = {"block_indices": lists, "block_size": block_size, "causal": causal, **options}
    keywords |= {"return_lse": True, "out": out}
    if page_size:
        _, lse = cutegen.paged_attention(**given.arguments(page_size), **keywords)
    else:
        keywords |= {"cu_seqlens_q": bounds_of(given.q_lengths)}
        _, lse = cutegen.attention(*given[:3], cu_seqlens_k=bounds_of(given.k_lengths), **keywords)
    compare(inputs, lists, block_size, out, lse, causal=causal, **options)


def listed_arguments(inputs, block_size=32):
    lists = lists_for(inputs, block_size)
    return inputs.arguments() | {"block_indices": lists, "block_size": block_size}


@pytest.mark.parametrize(
    ("block_size", "page_size"),
    [(128, 128), (128, 16), (64, 256), (24, 16), (4, None), (128, None)],
)
def test_blocks_and_pages_of_any_size(block_size, page_size):
    check(batch(*LENGTHS, group=16), block_size, page_size)


def test_an_fp8_cache_with_scales_and_sinks():
    inputs = batch(*LENGTHS, cache=E4M3)
    scales = {
        f"{x}_scale": 0.5 + torch.rand(shape, device="cuda")
        for x, shape in zip("qkv", [(6, 1), (2,), (6, 2)], strict=True)
    }
    check(inputs, 32, 16, sinks=torch.randn(8, device="cuda"), scale=0.05, **scales)


def test_long_lists_that_all_heads_share_without_a_causal_mask():
    check(batch([2, 5], [3000, 900]), 2, 16, entries=1024, list_heads=1, causal=False)


def test_more_tokens_than_one_launch_takes():
    check(batch([211] * 40, [260] * 40, group=1), 32, 16, entries=3)


def test_a_padded_batch_in_the_layouts_of_transformers():
    inputs = batch([9] * 3, [100] * 3)
    lists = lists_for(inputs, 8)
    wide = lists.long().where(lists >= 0, (1 << 32) + 1)  # its low word names a block
    q, k, v, wide = (x.unflatten(0, (3, -1)) for x in (*inputs[:3], wide))

    def head_major(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2)

    options = {"block_indices": head_major(wide), "block_size": 8, "causal": True}
    out, lse = cutegen.attention(q, k, v, return_lse=True, **options)
    compare(inputs, lists, 8, out.flatten(0, 1), lse.flatten(0, 1), causal=True)
    for values in (v, head_major(v)):
        target = head_major(torch.zeros_like(out))
        cutegen.attention(head_major(q), head_major(k), values, out=target, **options)
        assert same_bits(target, out)


def test_rows_outside_every_request_stay_unwritten_and_empty_lists_give_zeros():
    inputs = batch([2, 3], [100, 40])
    arguments = listed_arguments(inputs)
    expected, lists = cutegen.paged_attention(**arguments), arguments["block_indices"]
    assert not cutegen.paged_attention(**arguments | {"block_indices": lists[..., :0]}).any()
    for name in ("q", "block_indices"):
        arguments[name] = torch.cat([arguments[name][:1], arguments[name], arguments[name][:2]])
    arguments["cu_seqlens_q"] += 1
    out = cutegen.paged_attention(**arguments, out=torch.full_like(arguments["q"], 7))
    torch.testing.assert_close(out[1:6], expected, atol=0.02, rtol=0.02)
    assert (out[[0, 6, 7]] == 7).all()


@pytest.mark.parametrize("block_size", [32, 8])
def test_nonsense_on_the_device_stays_inside_the_tensors(block_size):
    arguments = listed_arguments(batch([10] * 7, [256] * 7), block_size)
    expected = cutegen.paged_attention(**arguments)
    wild = torch.tensor([-5, 2**31 - 1, 9, -(2**31), 30, 7, 8, 15]).int().cuda()
    out, buffer = framed(torch.zeros(70, 1024, dtype=BF16, device="cuda"))
    table, lists = arguments["page_table"].clone(), arguments["block_indices"].clone()
    table[:, ::3], lists[:, 0, :4] = wild[:6] * 999, wild[:4]
    nonsense = {"cu_seqlens_q": wild, "kv_lens": wild.flip(0)[:7]}
    nonsense |= {"page_table": table, "block_indices": lists}
    for changes in (nonsense, *({name: x} for name, x in nonsense.items())):
        cutegen.paged_attention(**arguments | changes, out=out.view(expected.shape))
    assert frame_is_intact(buffer)
    assert same_bits(cutegen.paged_attention(**arguments), expected)


def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_lists_order():
    inputs = batch([40, 6], [900, 3000])
    arguments = listed_arguments(inputs, 128)
    last = Batch(inputs.q[-1:], inputs.k[900:], inputs.v[900:], [1], [3000]).arguments()
    last |= {"block_indices": arguments["block_indices"][-1:].flip(-1), "block_size": 128}
    with cutegen.override(batch_invariant=True):
        out, lse = cutegen.paged_attention(**arguments, return_lse=True)
        assert same_bits(cutegen.paged_attention(**last), out[-1:])
    assert out[-1].any()
    compare(inputs, arguments["block_indices"], 128, out, lse, causal=True)


def test_one_graph_serves_any_lengths_and_lists():
    full = batch([30, 1, 1], [1024] * 3)
    arguments, graph = listed_arguments(full), torch.cuda.CUDAGraph()
    cutegen.paged_attention(**arguments, return_lse=True)
    with torch.cuda.graph(graph):
        out, lse = cutegen.paged_attention(**arguments, return_lse=True)
    for new, keys in (([1, 1, 30], [1024, 0, 300]), ([0, 29, 3], [7, 1000, 17])):
        used = torch.cat([torch.arange(n) + 1024 * i for i, n in enumerate(keys)]).cuda()
        inputs = Batch(full.q, full.k[used], full.v[used], new, keys)
        arguments["cu_seqlens_q"].copy_(bounds_of(new))
        arguments["kv_lens"].copy_(torch.tensor(keys))
        arguments["block_indices"].copy_(lists_for(inputs, 32))
        graph.replay()
        compare(inputs, arguments["block_indices"], 32, out, lse, causal=True)


@pytest.mark.own_target
def test_waits_for_a_predecessor_that_signals_early():
    arguments = listed_arguments(batch([1, 3], [3000, 70]))
    arguments["k_scale"] = 0.5 + torch.rand(2, device="cuda")
    expected = cutegen.paged_attention(**arguments)
    for tensor in (x for x in arguments.values() if isinstance(x, torch.Tensor)):
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.paged_attention(**arguments), expected)


@pytest.mark.own_target
def test_opcheck_and_torch_compile():
    inputs = batch([1, 3], [100, 40])
    q, *tensors, bounds, lists, size = listed_arguments(inputs).values()
    for cache in tensors[:2]:
        cache.nan_to_num_(0)
    options = {"cu_seqlens_q": bounds, "block_indices": lists, "block_size": size}
    keys = bounds_of(inputs.k_lengths)

    def model(q):
        first = cutegen.paged_attention(q, *tensors, **options)
        out = torch.empty_like(q)
        return cutegen.attention(first, inputs.k, inputs.v, cu_seqlens_k=keys, out=out, **options)

    assert_traceable(model, q, ops=2)
