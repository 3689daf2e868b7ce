"""latent_attention and sparse_attention against fp64. Every unused byte of a cache is 0xFF."""

from dataclasses import replace

import pytest
import torch
from latents import FORMS, I32, USUAL, Pool, paged, random_lists, sparse
from operands import E4M3, same_bits

import cutegen
from cutegen import latent_attention, sparse_attention
from cutegen.emitters.latent import choose

pytestmark = pytest.mark.gpu
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
each_usual_form = pytest.mark.parametrize("form", USUAL.values(), ids=list(USUAL))
BF16_CACHE, FP8_CACHE, V4 = FORMS["bf16"], FORMS["fp8"], FORMS["v4"]


def integers(*values):
    return torch.tensor(values, dtype=I32, device="cuda")


@pytest.fixture(params=["16rows", "16rows-prefill", "32rows", "64rows"])
def each_row_block(request, forced):
    """Make the ops take the kernel whose row block is nearest to a height."""
    rows, for_prefill = int(request.param[:2]), request.param.endswith("prefill")

    def distance(choice):
        return abs(choice.spec.rows - rows), choice.spec.for_prefill != for_prefill

    forced(choose.LatentProblem, lambda *given: min(choose.ranked(*given), key=distance))


@each_form
@pytest.mark.usefixtures("each_row_block")
def test_decoding(form):
    lengths = [1, 31, 32, 33, 0, 700, 5000, 64]
    paged(form, [1] * len(lengths), lengths).check(latent_attention)


@each_usual_form
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.usefixtures("each_row_block")
def test_unequal_tokens_for_each_request(form, causal):
    new, lengths = [1, 2, 3, 0, 4, 5, 6, 7, 8, 8], [900, 2, 65, 40, 0, 3, 1500, 33, 8, 260]
    paged(form, new, lengths, heads=12, page_size=16, causal=causal).check(latent_attention)


@pytest.mark.parametrize("heads", [1, 3, 12, 20, 22, 96, 128])
@pytest.mark.usefixtures("each_row_block")
def test_any_head_count(heads):
    sinks = torch.randn(heads, device="cuda") * 3
    paged(BF16_CACHE, [1, 3, 2], [2000, 77, 600], heads).check(latent_attention, sinks=sinks)
    lists = random_lists(3, 500, 1920), None, 64
    sparse(FORMS["v32"], heads, lists).check(sparse_attention, sinks=sinks.bfloat16())


@pytest.mark.parametrize("page_size", [1, 2, 7, 48, 256])
def test_any_page_size(page_size):
    paged(V4, [1, 2], [1000, 50], 8, page_size).check(latent_attention)


@pytest.mark.usefixtures("each_row_block")
def test_a_short_prefill_beside_decoding():
    paged(BF16_CACHE, [1, 300, 1, 130], [3000, 300, 17, 900], 20).check(latent_attention)


def test_max_seqlen_q_is_only_a_hint():
    case = paged(BF16_CACHE, [1, 9, 1], [300, 300, 17])
    case.check(latent_attention, max_seqlen_q=1)
    case.check(latent_attention, max_seqlen_q=None)


@pytest.mark.parametrize("length", [130, 200, 500, 1000, 2000, 4000, 8000, 17000])
@pytest.mark.usefixtures("each_row_block")
def test_one_request_in_any_number_of_parts(length):
    paged(FORMS["fp16-320"], [1], [length], 5).check(latent_attention)
    paged(FP8_CACHE, [1], [length], 32).check(latent_attention)


@pytest.mark.parametrize("new", [[1, 1, 1, 1], [3, 0, 1, 2], [1, 1, 40, 1]])
@pytest.mark.usefixtures("each_row_block")
def test_a_few_requests_of_unequal_lengths(new):
    paged(BF16_CACHE, new, [4050, 100, 8000, 0], 5).check(latent_attention)


@pytest.mark.parametrize(("requests", "heads"), [(19, 16), (100, 5), (128, 16), (40, 128)])
@pytest.mark.parametrize("longest", [330, 6000])
def test_many_requests_of_similar_lengths(requests, heads, longest):
    lengths = [longest, 0, *(260 + i % 70 for i in range(2, requests))]
    paged(BF16_CACHE, [1] * requests, lengths, heads, 16).check(latent_attention)


def test_more_requests_than_ctas():
    lengths = [37 * i % 300 for i in range(333)]
    paged(FP8_CACHE, [1] * len(lengths), lengths, 4, 8).check(latent_attention)


@pytest.mark.parametrize("polls", [0, 1])
def test_ctas_that_give_up_waiting_leave_the_merge_to_the_last(forced, polls):
    case = paged(BF16_CACHE, [1, 2, 1], [9000, 700, 3000], 20)
    expected = case.check(latent_attention)

    def impatient(problem, machine):
        choice = choose.choose(problem, machine)
        return replace(choice, launch=choice.launch | {"polls": polls})

    forced(choose.LatentProblem, impatient)
    for _ in range(20):
        out = torch.full_like(expected, torch.nan)
        assert same_bits(latent_attention(**case.arguments, out=out), expected)


def test_a_padded_batch_with_a_pair_of_queries():
    case = paged(BF16_CACHE, [3, 3], [500, 40])
    q = case.arguments["q"].unflatten(0, (2, 3))
    expected = case.check(latent_attention, q=q, cu_seqlens_q=None)
    pair = q[..., :512].transpose(1, 2).contiguous().transpose(1, 2), q[..., 512:].clone()
    wide = {name: case.arguments[name].long() for name in ("page_table", "kv_lens")}
    changes = wide | {"q": pair, "cu_seqlens_q": None}
    assert same_bits(latent_attention(**case.arguments | changes), expected)


def test_a_float32_output():
    out = paged(BF16_CACHE, [1, 1], [3000, 40]).check(latent_attention, out_dtype=torch.float32)
    assert out.dtype == torch.float32


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("fp8_queries", [False, True])
def test_layer_scales_far_from_one(as_tensors, fp8_queries):
    case, scales = paged(FP8_CACHE, [1, 2], [2500, 40]), {"q_scale": 310.0, "kv_scale": 0.00390625}
    if as_tensors:
        scales = {name: torch.tensor([x], device="cuda") for name, x in scales.items()}
    q = case.arguments["q"]
    case.check(latent_attention, q=q.to(E4M3) if fp8_queries else q, **scales)


@pytest.mark.parametrize("dim", [576, 512, 320])
@pytest.mark.usefixtures("each_row_block")
def test_fp8_queries(dim):
    form, indices = FP8_CACHE._replace(dim=dim), random_lists(150, 333, 1920)
    indices[0, :128] = indices[2] = -1
    for op, case in (
        (latent_attention, paged(form, [1, 2, 1, 7, 1, 1], [1, 65, 0, 700, 9000, 64], 20, 16)),
        (latent_attention, paged(form, [2] * 70, [300] * 70, 128)),
        (sparse_attention, sparse(form, 70, (indices, None, 64), (indices[:, 5:70], None, 2))),
    ):
        q = case.arguments["q"].to(E4M3)
        sinks = torch.randn(q.shape[1], device="cuda")
        case.check(op, q=q, q_scale=2.5, sinks=sinks)


@pytest.mark.parametrize("magnitude", [2.0**-60, 2.0**60])
@pytest.mark.usefixtures("each_row_block")
def test_partial_results_keep_values_beyond_the_range_of_fp16(magnitude):
    lists = random_lists(2, 700, 1920), None, 64
    sparse(BF16_CACHE, 40, lists, magnitude=magnitude).check(sparse_attention)


@pytest.mark.parametrize("scale", [0.0, -0.04])
@pytest.mark.usefixtures("each_row_block")
def test_a_query_scale_need_not_be_positive(scale):
    case = paged(FP8_CACHE, [2, 1], [700, 64], 20)
    q, factor = case.arguments["q"].to(E4M3), torch.tensor(scale, device="cuda")
    case.check(latent_attention, q=q, q_scale=factor)


def test_each_request_has_its_own_scales():
    case, scales = paged(FP8_CACHE, [1, 1], [2500, 40]), torch.tensor([[0.5], [3.0]], device="cuda")
    both = latent_attention(**case.arguments, q_scale=scales, kv_scale=scales)
    for request, scale in enumerate(scales):
        alike = latent_attention(**case.arguments, q_scale=scale, kv_scale=scale)
        assert same_bits(both[request], alike[request])


def test_each_draft_token_sees_exactly_its_keys():
    """With equal scores and one-hot values, a row of the output is its visible set."""
    keys = torch.eye(128, 576, dtype=torch.bfloat16, device="cuda")
    q, cache = keys.new_zeros(1, 8, 3, 576), Pool.of(BF16_CACHE, keys, 64).cache
    out = latent_attention(q, cache, integers([0, 1]), integers(68), scale=1.0)
    visible = torch.ones(8, 512, device="cuda").tril(60)
    assert torch.equal(out[0] > 0, visible[:, None].expand(8, 3, 512) > 0)


@each_form
@pytest.mark.usefixtures("each_row_block")
def test_lists_with_gaps_anywhere(form):
    indices = random_lists(7, 333, 1920)
    indices[0, :128] = indices[1, 100:300] = indices[2] = indices[3, 1:] = -1
    indices[4, ::3] = integers(1920, -2, 2**31 - 1).repeat(37)
    case = sparse(form, 8, (indices, None, 64))
    assert not case.check(sparse_attention)[2].any()
    case.check(sparse_attention, sinks=torch.randn(8, device="cuda") * 4)


@each_usual_form
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.usefixtures("each_row_block")
def test_counts_and_a_second_cache(form, heads):
    window = random_lists(6, 128, 1920), integers(128, 1, 0, 0, 97, 500), 64
    compressed = random_lists(6, 520, 1920), integers(520, 0, 33, -4, 512, 64), 2
    sinks = torch.randn(heads, device="cuda") * 4
    sparse(form, heads, window, compressed).check(sparse_attention, sinks=sinks)


@each_usual_form
@pytest.mark.usefixtures("each_row_block")
def test_prefill(form):
    sparse(form, 24, (random_lists(300, 200, 1920), None, 32)).check(sparse_attention)


def test_a_long_prefill_gives_a_token_the_bits_of_decoding():
    indices = random_lists(700, 200, 1920)
    indices[::3, 90:] = -1
    case = sparse(BF16_CACHE, 16, (indices, None, 64))
    with cutegen.override(batch_invariant=True):
        whole = case.check(sparse_attention)
        few = {name: case.arguments[name][:9] for name in ("q", "indices")}
        assert same_bits(sparse_attention(**case.arguments | few), whole[:9])


@pytest.mark.parametrize("name", ["v32", "v4", "v41"])
@pytest.mark.parametrize("magnitude", [2.0**-18, 2.0**30])
def test_group_scales_far_from_one(name, magnitude):
    lists = random_lists(2, 300, 1920), None, 64
    sparse(FORMS[name], 16, lists, magnitude=magnitude).check(sparse_attention)


def test_infinite_sinks():
    case = sparse(V4, 2, (random_lists(2, 600, 1920), None, 64))
    sinks = torch.tensor([-torch.inf, torch.inf], device="cuda")
    out, lse = sparse_attention(**case.arguments, sinks=sinks, return_lse=True)
    assert same_bits(out[:, 0], case.check(sparse_attention)[:, 0])
    assert not out[:, 1].any()
    assert lse[:, 1].isposinf().all()


@each_usual_form
def test_a_listed_nan_reaches_only_its_token(form):
    case = sparse(form, 4, (integers([5, 6], [7, 8]), None, 64))
    out = sparse_attention(**case.arguments | {"indices": integers([5, 6], [7, 0])})
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@pytest.mark.parametrize(("form", "heads"), [(V4, 8), (BF16_CACHE, 128)], ids=["v4", "bf16"])
def test_a_debug_kernel_gives_the_same_bits(form, heads):
    case = sparse(form, heads, (random_lists(200, 300, 1920), None, 64))
    expected = sparse_attention(**case.arguments)
    with cutegen.override(debug=True):
        assert same_bits(sparse_attention(**case.arguments), expected)
