"""What every op promises, for latent_attention and sparse_attention."""

import pytest
import torch
from late_writer import write_late
from latents import BF16, FORMS, I32, paged, random_keys, random_lists, sparse
from operands import frame_is_intact, framed, same_bits
from promises import (
    assert_overlapping_runs_agree,
    assert_threads_may_share_a_stream,
    assert_traceable,
    kernels_launched,
    reset_peak_memory,
)

import cutegen
from cutegen import latent_attention, sparse_attention

pytestmark = pytest.mark.gpu
PLAIN, V32, V4 = FORMS["bf16"], FORMS["v32"], FORMS["v4"]


def two_lists(tokens=5, heads=8):
    counts = torch.randint(0, 500, (2, tokens), dtype=I32, device="cuda")
    lists = [
        (random_lists(tokens, k, 1920), n, 64) for k, n in zip((128, 512), counts, strict=True)
    ]
    return sparse(V4, heads, *lists)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@pytest.mark.own_target
def test_a_call_is_one_launch():
    arguments = paged(PLAIN, [1, 2], [9000, 70]).arguments
    (name,) = kernels_launched(lambda: latent_attention(**arguments))
    assert name.startswith("latent_attention")


def test_one_graph_serves_any_lengths_between_eager_calls():
    arguments, other = paged(PLAIN, [1] * 4, [8192] * 4).arguments, two_lists(40).arguments
    lengths = arguments["kv_lens"].zero_()
    graph, out = captured(lambda: latent_attention(**arguments))
    for values in ([0, 0, 0, 0], [8192, 1, 0, 300], [1, 8192, 17, 0], [8191, 8192, 33, 4097]):
        lengths.copy_(torch.tensor(values))
        sparse_attention(**other)
        graph.replay()
        assert same_bits(out, latent_attention(**arguments))
        assert out.any((1, 2)).tolist() == [length > 0 for length in values]


@pytest.mark.parametrize("graphs", [False, True])
def test_two_streams_at_once(graphs):
    arguments = paged(PLAIN, [1, 2, 1], [9000, 70, 2000]).arguments
    assert_overlapping_runs_agree(lambda: latent_attention(**arguments), graphs)


def test_threads_share_a_stream():
    arguments = two_lists().arguments
    assert_threads_may_share_a_stream(lambda: sparse_attention(**arguments))


def test_waits_for_a_predecessor_that_signals_early():
    factors = {"sinks": torch.rand(16, device="cuda"), "q_scale": torch.rand(1, device="cuda")}
    for op, case in (
        (latent_attention, paged(PLAIN, [1, 2], [3000, 70])),
        (sparse_attention, two_lists(heads=16)),
    ):
        arguments = case.arguments | factors
        arguments = {k: x.contiguous() if torch.is_tensor(x) else x for k, x in arguments.items()}
        expected = op(**arguments)
        for tensor in filter(torch.is_tensor, arguments.values()):
            source = tensor.clone()
            write_late(tensor.zero_(), source)
            assert same_bits(op(**arguments), expected)


@pytest.mark.parametrize("heads", [16, 40])
def test_batch_invariance(heads):
    arguments = paged(V32, [5, 1, 2], [3000, 70, 900], heads).arguments
    lists = two_lists(9, heads).arguments
    first_token = {"q": arguments["q"][None, :1], "cu_seqlens_q": None}
    first_token |= {
        "page_table": arguments["page_table"][:1],
        "kv_lens": arguments["kv_lens"][:1] - 4,
    }
    names = "q", "indices", "counts", "extra_indices", "extra_counts"
    with cutegen.override(batch_invariant=True):
        alone = latent_attention(**arguments | first_token)
        assert same_bits(alone[0, 0], latent_attention(**arguments)[0])
        alone = sparse_attention(**lists | {name: lists[name][4:5] for name in names})
        assert same_bits(alone[0], sparse_attention(**lists)[4])


@pytest.mark.parametrize("sm_count", [1, 3, 200])
def test_any_number_of_sms(sm_count):
    with cutegen.override(sm_count=sm_count):
        paged(PLAIN, [1], [20000], 16).check(latent_attention)
        paged(PLAIN, [1, 4], [2000, 300], 40).check(latent_attention)


@pytest.mark.parametrize("tokens", [19, 21, 41, 59, 125])
def test_no_row_past_the_last_token_is_written(tokens):
    cache, q = (torch.randn(n, 16, 576, device="cuda").bfloat16() for n in (8, tokens))
    indices = torch.randint(128, (tokens, 20), device="cuda", dtype=I32)
    out = torch.full((tokens + 16, 16, 512), 7.0, device="cuda", dtype=BF16)
    sparse_attention(q, cache, indices, scale=0.05, out=out[:tokens])
    assert (out[tokens:] == 7).all() and (out[:tokens] != 7).all()


def test_strided_and_overlapping_tensors():
    arguments = two_lists(heads=3).arguments
    expected, q = sparse_attention(**arguments), arguments["q"]
    out, buffer = framed(expected.flatten(1) * torch.nan)
    unaligned = torch.nn.functional.pad(q, (1, 0))[..., 1:]
    changes = {"q": unaligned, "indices": arguments["indices"].T.contiguous().T}
    sparse_attention(**arguments | changes, out=out.unflatten(1, (3, 512)))
    assert same_bits(out, expected.flatten(1))
    assert frame_is_intact(buffer)
    assert same_bits(sparse_attention(**arguments, out=q), expected)


def test_indices_on_the_device_may_be_out_of_range():
    arguments = paged(PLAIN, [1, 1, 1], [128, 128, 128]).arguments
    lengths = torch.tensor([64, 0, 128], dtype=I32, device="cuda")
    expected = latent_attention(**arguments | {"kv_lens": lengths})
    arguments["page_table"][0, 1] = 7
    arguments["kv_lens"][1:] = torch.tensor([-5, 2**31 - 1])
    arguments["cu_seqlens_q"][::3] = torch.tensor([-9, 1000], device="cuda")
    assert same_bits(latent_attention(**arguments), expected)


def test_empty_inputs():
    q, cache = (torch.ones(n, 4, 576, dtype=BF16, device="cuda") for n in (2, 0))
    indices = torch.zeros(2, 8, dtype=I32, device="cuda")
    assert sparse_attention(q[:0], cache, indices[:0], scale=1.0).shape == (0, 4, 512)
    for pool, lists in ((cache, indices), (q, indices[:, :0])):
        out, lse = sparse_attention(q, pool, lists, scale=1.0, return_lse=True)
        assert not out.any()
        assert lse.isneginf().all()


@pytest.mark.own_target
def test_70000_tokens_take_a_bounded_workspace():
    case = sparse(V32, 1, (random_lists(70, 64, 1920), torch.arange(70, device="cuda"), 64))
    expected, names = case.check(sparse_attention), ("q", "indices", "counts")
    many = {name: torch.cat([case.arguments[name]] * 1000) for name in names}
    out = expected.new_empty(70000, 1, 512)
    reset_peak_memory()
    sparse_attention(**case.arguments | many, out=out)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 20 << 20
    assert same_bits(out, expected.repeat(1000, 1, 1))


@pytest.mark.own_target
def test_a_cache_and_an_output_past_4_gib():
    pages = (1 << 32) // (64 * 656) + 2
    cache = torch.empty(pages, 64, 656, dtype=torch.uint8, device="cuda")
    keys, slots = random_keys(V32, 2), torch.tensor([5, pages * 64 - 1], dtype=I32, device="cuda")
    cutegen.append_latent(keys, None, cache, slots, cache_format=V32.cache_format)
    stored = cutegen.gather_latent(cache, slots, cache_format=V32.cache_format)
    assert (stored - keys).abs().max() <= keys.abs().max() / 16
    out = keys.new_empty(2, (1 << 31) + 512)[:, None, :512]
    sparse_attention(torch.zeros_like(keys)[:, None], cache, slots[:, None], **V32.options, out=out)
    assert torch.equal(out[:, 0], stored[:, :512])


@pytest.mark.own_target
def test_the_ops_are_traceable():
    arguments = paged(V32, [1, 1], [100, 64]).arguments
    cache, q = arguments.pop("cache").contiguous(), arguments.pop("q")
    slots = arguments["page_table"][:, :1] * 64
    keys, options = random_keys(V32, 2), {"cache_format": V32.cache_format}

    def model(q, cache):
        cutegen.append_latent(keys[:, :512], keys[:, 512:], cache, slots[:, 0], **options)
        dense = latent_attention((q[..., :512], q[..., 512:]), cache, **arguments)
        listed = sparse_attention(q, cache, slots, **V32.options)
        return torch.cat(
            [dense, listed, cutegen.gather_latent(cache, slots, **options)[..., :512]], 1
        )

    assert_traceable(model, q, cache, ops=4)
