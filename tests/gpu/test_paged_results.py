"""paged_attention against fp64, and on inputs with exact answers."""

import heads
import pytest
import torch
from heads import BF16, FP16
from operands import E4M3, same_bits
from pages import batch

import cutegen

pytestmark = pytest.mark.gpu

INT8 = torch.int8
# Decoding, speculative decoding at each height, an empty request, one without keys, and prefill.
MIXED = [1, 1, 4, 0, 7, 16, 2, 300, 1, 17, 130], [5000, 1, 131, 9, 700, 64, 0, 1000, 257, 17, 130]
# Only decoding, which has kernels of its own: with a CTA to spare for each KV head, and without.
PLAIN = [([1, 0, 1, 1], [5000, 9, 0, 131]), ([1] * 90, [i * i * 37 % 900 for i in range(90)])]
both_widths = pytest.mark.parametrize("cache", [BF16, E4M3], ids=["bf16", "fp8"])


@pytest.mark.usefixtures("each_tile_height")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("cache", [None, E4M3, INT8], ids=str)
@pytest.mark.native("sm100")
def test_each_type_with_scales(dtype, cache):
    per_head = torch.tensor([0.5, 1.5], device="cuda")
    per_request = torch.rand(len(MIXED[0]), 2, device="cuda") + 0.5
    inputs = batch(*MIXED, dtype=dtype, cache=cache)
    inputs.check(k_scale=per_head, v_scale=0.25)
    inputs.check(q_scale=0.5, k_scale=2.0, v_scale=per_request)


@both_widths
@pytest.mark.parametrize(
    "dims", [(8, 8), (64, 64), (72, 40), (96, 96), (192, 128), (136, 192), (256, 256)], ids=str
)
@pytest.mark.native("sm100", when=lambda x: x.dims[0] <= 128)
def test_head_dims(dims, cache):
    batch(*MIXED, dim=dims[0], dim_v=dims[1], cache=cache).check()


@both_widths
@pytest.mark.parametrize("dims", [(8, 8), (72, 40), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("lengths", PLAIN, ids=["few", "many"])
def test_decoding_alone(lengths, dims, cache):
    for group, page_size in ((1, 1), (5, 16), (8, 256)):
        inputs = batch(*lengths, group=group, dim=dims[0], dim_v=dims[1], cache=cache)
        inputs.check(page_size, max_seqlen_q=1, sinks=torch.randn(2 * group, device="cuda"))


@pytest.mark.parametrize(("dtype", "cache", "dim"), [(FP16, None, 64), (BF16, E4M3, 128)], ids=str)
def test_two_drafts_alone_with_every_feature(dtype, cache, dim):
    batch([2, 1, 2], [900, 333, 1], dtype=dtype, cache=cache, dim=dim).check(
        window=(400, 3), causal=False, softcap=5.0, max_seqlen_q=2,
        alibi_slopes=torch.rand(3, 8, device="cuda") / 20,
        mask=torch.rand(3, 2, 2, device="cuda") < 0.7,
    )  # fmt: skip


@both_widths
@pytest.mark.parametrize("tokens", [1, 4])
def test_scores_that_keep_rising_and_rows_of_unlike_size(tokens, cache):
    inputs = batch([tokens], [3000], kv_heads=1)
    inputs.k[..., 0] = torch.linspace(-200, 200, 3000, device="cuda")[:, None]
    inputs.q.mul_(torch.exp2(torch.arange(4, device="cuda") * 2.0 - 4)[:, None])
    with cutegen.configure(sm_count=2):
        inputs._replace(k=inputs.k.to(cache), v=inputs.v.to(cache)).check()


@both_widths
@pytest.mark.parametrize("page_size", [1 << shift for shift in range(9)])
@pytest.mark.native("sm100", when=lambda x: x.page_size in (1, 8, 16, 256))
def test_page_sizes(page_size, cache):
    inputs = batch(*MIXED, cache=cache)
    inputs.check(page_size)
    inputs.check(page_size, window=(77, 0))
    batch([200], [531], kv_heads=48, group=1, dim=256, cache=cache).check(page_size)


@pytest.mark.parametrize("group", [1, 5, 6, 7, 16, 71, 128])
@pytest.mark.native("sm100", when=lambda x: x.group <= 16)
def test_any_group_with_sinks(group):
    sinks = torch.full((2 * group + 64,), torch.nan, device="cuda")[: 2 * group].normal_()
    batch(*MIXED, group=group).check(sinks=sinks)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": (0, 0)},
        {"window": (300, 5), "causal": False},
        {"chunk": 96},
        {"chunk": 500, "window": (100, 0)},
        {"scale": -0.1},
        {"scale": 0.0},
    ],
    ids=str,
)
@pytest.mark.usefixtures("each_tile_height")
@pytest.mark.native("sm100")
def test_bands_and_scales(options):
    batch(*MIXED).check(**options)


@pytest.mark.parametrize(("dtype", "cache", "dim"), [(FP16, None, 64), (BF16, E4M3, 128)], ids=str)
@pytest.mark.native("sm100")
def test_every_feature_at_once(dtype, cache, dim):
    batch(*MIXED, dtype=dtype, cache=cache, dim=dim).check(
        window=(400, 3), causal=False, softcap=5.0, sinks=torch.randn(8, device="cuda"),
        alibi_slopes=torch.rand(len(MIXED[0]), 8, device="cuda") / 20,
        mask=torch.rand(len(MIXED[0]), 300, 300, device="cuda") < 0.7,
    )  # fmt: skip


@pytest.mark.native("sm100")
def test_trees_of_any_size_and_strides():
    inputs = batch([5, 64, 200, 9], [900, 70, 333, 4], kv_heads=8)
    tree = torch.rand(4, 200, 200, device="cuda") < 0.5
    for mask in (tree, tree.mT, tree[0]):
        inputs.check(mask=mask, max_seqlen_q=200)


@pytest.mark.parametrize("sm_count", [1, 5, 17, 33, 132])
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_any_cut_of_the_keys_merges(sm_count, kv_heads):
    with cutegen.configure(sm_count=sm_count):
        batch([2, 1, 9], [30000, 50, 9000], kv_heads=kv_heads).check()
        batch([1] * 300, [i * 37 % 400 for i in range(300)], kv_heads=kv_heads).check()


def test_a_small_batch_decodes_long_queries_and_a_wrong_bound_is_harmless():
    batch([150], [9000], kv_heads=1).check()
    batch(*MIXED).check(max_seqlen_q=1)


@pytest.mark.parametrize("tokens", [1, 4, 500])
def test_a_padded_batch_is_a_ragged_one(tokens):
    inputs = batch([tokens] * 3, [800, 501, 0])
    arguments = inputs.arguments() | {"q": inputs.q.unflatten(0, (3, -1)), "cu_seqlens_q": None}
    assert same_bits(cutegen.paged_attention(**arguments).flatten(0, 1), inputs.check())


def test_rows_with_no_key_are_zero():
    for lengths in (([2, 3, 0, 1], [5, 0, 4, 7]), ([8], [3])):
        inputs = batch(*lengths)
        out, lse = cutegen.paged_attention(**inputs.arguments(), return_lse=True)
        blind = slice(2, 5) if len(lengths[0]) > 1 else slice(0, 5)
        assert not out[blind].any()
        assert lse[blind].isneginf().all()
        inputs.compare(out, lse)


def test_scores_far_below_zero_give_the_mean():
    inputs = batch([1, 200], [4096, 4096], dim=64, kv_heads=24)
    inputs.q.fill_(32), inputs.k.fill_(-32)
    inputs.v.copy_(torch.randint_like(inputs.v, 2))
    out = cutegen.paged_attention(**inputs.arguments(), scale=1.0, causal=False)
    means = inputs.v.float().unflatten(0, (2, -1)).mean(1).repeat_interleave(4, 1)
    assert torch.equal(out[[0, -1]], means.bfloat16())


@both_widths
def test_each_draft_sees_exactly_its_keys(cache):
    keys, tree = 100, torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]).bool()
    inputs = batch([4], [keys], kv_heads=1, cache=cache)
    inputs.q.zero_(), inputs.k.zero_()
    inputs.v.copy_(torch.eye(keys, 128)[:, None])
    for options, seen in (
        ({"window": (20, 0)}, heads.visible(4, keys, window=(20, 0))),
        ({"mask": tree.cuda()}, inputs.whole_mask(tree.cuda())[0, 0]),
    ):
        out = cutegen.paged_attention(**inputs.arguments(), **options)[..., :keys]
        expected = (seen / seen.sum(1, keepdim=True)).bfloat16()
        assert torch.equal(out, expected[:, None].expand_as(out))


@pytest.mark.parametrize("keys", [1024, 32768, 131072])
@pytest.mark.parametrize("in_one_part", [False, True])
def test_fp8_ones_average_to_one(keys, in_one_part):
    inputs = batch([1], [keys], kv_heads=1, cache=E4M3)
    inputs.q.zero_(), inputs.k.zero_(), inputs.v.fill_(1)
    with cutegen.override(sm_count=1 if in_one_part else None):
        assert (cutegen.paged_attention(**inputs.arguments()) == 1).all()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("cache", [E4M3, INT8], ids=str)
def test_every_byte_widens_exactly(dtype, cache):
    """Each query sees one key, so the result is that key's value."""
    codes = torch.arange(256, dtype=torch.uint8, device="cuda")
    if cache == E4M3:
        codes[127::128] = 0  # NaN
    inputs = batch([1, 1, 400], [1, 1, 1], kv_heads=24, dtype=dtype, cache=cache)
    inputs.v.view(torch.uint8).copy_(codes.repeat(36).view(3, 24, 128))
    out = cutegen.paged_attention(**inputs.arguments())
    assert torch.equal(out[[0, 1, -1], ::4], inputs.v.to(dtype))


@pytest.mark.parametrize("size", [2.0**-60, 2.0**40])
def test_bf16_queries_beyond_fp16s_range_meet_an_8_bit_cache(size):
    inputs = batch([1, 3, 900], [500, 90, 1000], cache=E4M3)
    arguments = inputs.arguments()
    result = cutegen.paged_attention(**arguments | {"q": inputs.q * size}, q_scale=1 / size)
    assert same_bits(result, cutegen.paged_attention(**arguments))


@pytest.mark.parametrize("dim", [64, 72, 128, 256])
def test_one_query_does_not_spoil_the_range_of_its_neighbors(dim):
    inputs = batch([900], [1000], dim=dim, dim_v=dim, cache=E4M3)
    arguments, q = inputs.arguments(), inputs.q.clone()
    q[1::4], q[2::4], q[3::8], q[7::8] = q[1::4] * 2.0**100, 0, torch.nan, torch.inf
    result, expected = (cutegen.paged_attention(**arguments | {"q": x}) for x in (q, inputs.q))
    assert same_bits(result[::4], expected[::4]) and result[2::4].isfinite().all()


def test_out_dtype():
    inputs = batch(*MIXED)
    out, lse = cutegen.paged_attention(
        **inputs.arguments(), out_dtype=torch.float32, return_lse=True
    )
    assert out.dtype == torch.float32
    inputs.compare(out, lse)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("new", [1, 4, 400], ids=["decode", "drafts", "prefill"])
def test_a_nan_in_an_fp8_cache_stays_a_nan(dtype, new):
    inputs = batch([new], [500], cache=E4M3, dtype=dtype)
    inputs.k.view(torch.uint8)[7, 0, 9] = 0x7F
    inputs.v.view(torch.uint8)[11, 1, 5] = 0xFF
    with cutegen.override(sm_count=8):  # so few SMs leave the long request to the prefill kernel
        out = cutegen.paged_attention(**inputs.arguments(), max_seqlen_q=new)
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[:, :4], expected[:, 4:, 5] = True, True
    assert torch.equal(out.isnan(), expected)


@pytest.mark.parametrize("cache", [E4M3, INT8], ids=str)
@pytest.mark.parametrize(("sink", "lead"), [(0, 18), (0, 30), (40000, 22), (65535, 18), (0, 100)])
@pytest.mark.parametrize("new", [1, 4, 200])
def test_an_8_bit_cache_is_as_exact_as_bf16_behind_a_strong_sink(cache, sink, lead, new):
    """One key scores `lead` above the others. Its value is nearly zero, so they make the result."""
    inputs = batch([new], [65536], kv_heads=1, cache=cache)
    q, k, v = inputs.q / 2, inputs.k.float(), inputs.v.float().abs()
    q[..., 0], k[..., 0], k[sink], v[sink] = 128**0.5, 0, 0, lead > 50
    k[sink, 0, 0] = lead
    inputs = inputs._replace(q=q, k=k.to(cache), v=v.to(cache))
    with cutegen.override(sm_count=2):
        out = cutegen.paged_attention(**inputs.arguments(), causal=False, max_seqlen_q=new)
    expected = heads.reference(q[None], inputs.k[None], inputs.v[None])[0][0]
    assert (out - expected).norm() <= 2**-8 * expected.norm()


@pytest.mark.timeout(120)
@both_widths
@pytest.mark.parametrize("page_size", [48, 80, 192, 528, 1056, 2048])
@pytest.mark.native("sm100", when=lambda x: x.page_size in (48, 528))
def test_pages_of_any_multiple_of_16(page_size, cache):
    inputs = batch(*MIXED, cache=cache)
    assert same_bits(inputs.check(page_size), inputs.check(16))
    inputs.check(page_size, window=(77, 0))
    for lengths in PLAIN:
        batch(*lengths, cache=cache).check(page_size, max_seqlen_q=1)
    # At this head dim, sm90's blocks have 80 or 96 keys.
    batch([200], [1231], kv_heads=48, group=1, dim=256, cache=cache).check(page_size)


def check_fp8_queries(inputs, page_size=16, **options):
    """FP8 queries must do as well as bf16 ones that hold the same values."""
    q = inputs.q.to(E4M3)
    arguments = inputs.arguments(page_size) | {"q": q}
    out, lse = cutegen.paged_attention(**arguments, return_lse=True, **options)
    assert out.dtype == BF16
    inputs._replace(q=q.to(BF16)).compare(out, lse, **options)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("group", [1, 4, 5])
def test_fp8_queries_with_scales(group):
    per_head = torch.tensor([0.5, 1.5], device="cuda")
    inputs = batch(*MIXED, group=group, cache=E4M3)
    check_fp8_queries(inputs, q_scale=per_head, k_scale=0.5, v_scale=2.0)
    with cutegen.override(sm_count=2):  # each CTA refills its Q buffer many times
        check_fp8_queries(inputs, 528, q_scale=0.5)
    for lengths in PLAIN:
        check_fp8_queries(batch(*lengths, group=group, cache=E4M3), max_seqlen_q=1, q_scale=0.5)


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("dims", "window"), [((64, 64), (127, 0)), ((72, 40), None), ((192, 128), None)], ids=str
)
def test_fp8_queries_of_other_head_dims(dims, window):
    inputs = batch(*MIXED, dim=dims[0], dim_v=dims[1], cache=E4M3)
    with cutegen.override(sm_count=2):
        check_fp8_queries(inputs, 48, window=window, sinks=torch.randn(8, device="cuda"))


@pytest.mark.timeout(120)
@pytest.mark.parametrize("new", [1, 400], ids=["decode", "prefill"])
def test_every_byte_of_an_fp8_query_is_upcast_exactly(new):
    """A head's only key is one-hot, so its log-sum-exp is one column of its query."""
    inputs = batch([new] * 2, [1, 1], group=1, kv_heads=128, cache=E4M3)
    codes = torch.arange(256, dtype=torch.uint8, device="cuda")
    codes[127::128] = 0  # NaN
    q = codes.view(2, 1, 1, 128).expand(2, new, 128, 128).flatten(0, 1).contiguous().view(E4M3)
    inputs.k.copy_(torch.eye(128))
    _, lse = cutegen.paged_attention(
        **inputs.arguments() | {"q": q}, scale=1.0, causal=False, max_seqlen_q=new, return_lse=True
    )
    torch.testing.assert_close(lse, q[:, 0].float(), atol=1e-5, rtol=1e-5)
