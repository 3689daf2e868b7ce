"""What attention computes: every layout and feature against fp64, and inputs with exact answers."""

import heads
import pytest
import torch
from heads import BF16, FP16, check, padded, ragged
from operands import E4M3, same_bits
from promises import reset_peak_memory

import cutegen

pytestmark = pytest.mark.gpu

Q_LENGTHS, K_LENGTHS = [300, 1, 0, 129, 517, 64, 40], [300, 700, 9, 128, 200, 0, 1100]
EVERYTHING = {"causal": True, "window": (200, 0), "chunk": 384, "softcap": 3.0}
both_widths = pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
sixteen_bits_in_dsl = pytest.mark.also_in_dsl(when=lambda x: x.dtype != E4M3)
sixteen_bits_on_tcgen05 = pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3)


def random_mask(*shape):
    """Half of the keys, with whole blocks and whole rows hidden."""
    mask = torch.rand(shape, device="cuda") < 0.5
    mask[..., 100:420] = False
    mask[..., 3::50, :] = False
    return mask


@both_widths
@pytest.mark.parametrize("first", [8, 72, 136, 200])
@sixteen_bits_in_dsl
@pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3 and x.first < 128)
def test_every_head_dim(dtype, first):
    for dim in range(first, first + 64, 8):
        tensors, bounds = ragged([300, 70], [333, 200], dim=dim, dtype=dtype)
        check(*tensors, **bounds, causal=True)


@both_widths
@pytest.mark.parametrize(
    "dims", [(64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
)
@pytest.mark.usefixtures("each_tile_height")
@sixteen_bits_in_dsl
@pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3 and x.dims[0] <= 128)
def test_every_layout_over_many_tiles_in_few_ctas(dtype, dims):
    sizes = {"dim": dims[0], "dim_v": dims[1], "dtype": dtype}
    tensors, bounds = ragged(Q_LENGTHS, K_LENGTHS, **sizes)
    for causal in (False, True):
        whole = check(*tensors, **bounds, causal=causal)
        with cutegen.configure(sm_count=3):
            assert same_bits(cutegen.attention(*tensors, **bounds, causal=causal), whole)
        check(*padded(3, 210, 650, **sizes), causal=causal)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.usefixtures("each_tile_height")
@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_scores_that_keep_growing_or_shrinking(dtype):
    q, k, v = padded(1, 200, 1500, dtype=dtype)
    ramp = torch.linspace(0.1, 12, 1500, device="cuda").to(dtype)[:, None, None]
    for sizes in (ramp, ramp.flip(0)):
        check(q, k * sizes, v)


@pytest.mark.parametrize("group", [1, 3, 5, 6, 7, 16, 48, 71, 256])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.usefixtures("each_tile_height")
@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_any_heads_per_kv_head_with_sinks(group, dim):
    tensors, bounds = ragged([150, 3], [150, 260], heads=2 * group, dim=dim)
    check(*tensors, **bounds, causal=True, sinks=3 * torch.randn(2 * group, device="cuda"))


@pytest.mark.parametrize(
    "mask_bounds",
    [
        {"window": (0, 0)},
        {"window": (127, -1), "causal": True},
        {"window": (300, 17)},
        {"window": (-1, 140)},
        {"window": (5, -1)},
        {"chunk": 100},
        {"chunk": 256, "causal": True},
        {"chunk": 300, "window": (150, 20)},
    ],
    ids=str,
)
@pytest.mark.usefixtures("each_tile_height")
@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_each_row_sees_exactly_its_mask_bounds(mask_bounds):
    """With Q = K = 0 and V one-hot by position, a row of the result is its visible set."""
    for queries, keys in ((4, 700), (700, 700), (500, 130)):
        q, k, _ = (torch.zeros_like(x) for x in padded(1, queries, keys, heads=12, kv_heads=6))
        v = torch.eye(keys, 768, dtype=BF16, device="cuda").view(1, keys, 6, 128)
        out, lse = cutegen.attention(q, k, v, **mask_bounds, return_lse=True)
        seen = heads.visible(queries, keys, **mask_bounds)
        assert torch.equal(out[0, :, ::2].flatten(1)[:, :keys] != 0, seen)
        assert torch.equal(lse[0, :, 0].exp().round(), seen.sum(1).float())
    tensors, bounds = ragged(Q_LENGTHS, K_LENGTHS, dim=64)
    check(*tensors, **bounds, **mask_bounds)


@pytest.mark.native("sm100")
def test_draft_tokens_see_exactly_their_tree():
    q, k, _ = (torch.zeros_like(x) for x in padded(1, 4, 100, kv_heads=1))
    v = torch.eye(100, 128, dtype=BF16, device="cuda")[None, :, None]
    mask = torch.ones(4, 100, dtype=torch.bool, device="cuda")
    mask[:, 96:] = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    assert torch.equal(cutegen.attention(q, k, v, mask=mask)[0, :, 0, :100] != 0, mask)


@both_widths
@pytest.mark.parametrize("shape", [(701,), (333, 701), (2, 1, 1, 701), (2, 4, 333, 701), (333, 1)])
@sixteen_bits_on_tcgen05
def test_boolean_masks_of_any_shape_and_strides(dtype, shape):
    tensors, mask = padded(2, 333, 701, dtype=dtype), random_mask(2, *shape)[1]
    expected = check(*tensors, mask=mask)
    spread = torch.ones(*shape[:-1], 2 * shape[-1], dtype=torch.bool, device="cuda")
    assert same_bits(cutegen.attention(*tensors, mask=spread[..., 1::2].copy_(mask)), expected)
    check(*tensors, mask=mask, causal=True)


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (FP16, 64), (BF16, 256), (E4M3, 128)])
@pytest.mark.native("sm100", when=lambda x: x.dtype != E4M3 and x.dim <= 128)
def test_every_feature_at_once(dtype, dim):
    tensors, bounds = ragged(Q_LENGTHS, K_LENGTHS, heads=6, dim=dim, dtype=dtype)
    options = {
        "mask": random_mask(7, 6, 517, 1100),
        "alibi_slopes": torch.rand(7, 6, device="cuda") / 16,
        "sinks": torch.randn(6, device="cuda").bfloat16(),
        "k_scale": torch.rand(7, 2, device="cuda") + 0.5,
    }
    with cutegen.configure(sm_count=5):
        check(*tensors, **bounds, **options, **EVERYTHING)


@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_soft_cap_and_alibi_alone():
    check(*padded(2, 300, 400, dim=256), causal=True, window=(250, 0), softcap=5.0, scale=0.5)
    check(*padded(2, 300, 400), alibi_slopes=2.0 ** -torch.arange(2, 10, 2, device="cuda"))


@both_widths
@pytest.mark.usefixtures("each_tile_height")
@sixteen_bits_in_dsl
@sixteen_bits_on_tcgen05
def test_scales_as_numbers_and_tensors(dtype):
    tensors = padded(3, 150, 300, dtype=dtype)
    scales = torch.tensor([[0.5, 2], [0, -1], [1.25, 0.25]], device="cuda")
    check(*tensors, causal=True, q_scale=scales, k_scale=0.5, v_scale=scales[2])
    check(*tensors, q_scale=scales[0, 0], k_scale=scales[:, :1], v_scale=4.0, scale=-0.0625)


@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_output_types():
    tensors = padded(1, 130, 200, dim=104)
    wide = cutegen.attention(*tensors, out_dtype=torch.float32)
    assert wide.dtype == torch.float32
    assert same_bits(wide.bfloat16(), check(*tensors))


@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_rows_with_no_key():
    tensors, bounds = ragged([2, 3, 0, 1, 8], [5, 0, 4, 7, 3])
    out, lse = cutegen.attention(*tensors, **bounds, causal=True, return_lse=True)
    empty = [2, 3, 4, 6, 7, 8, 9, 10]
    for values, sums in ((out, lse), cutegen.merge_attention(out, lse, out, lse)):
        assert sums.isneginf().all(1).nonzero().flatten().tolist() == empty
        assert not values[empty].any()
    heads.compare(out, lse, *tensors, **bounds, causal=True)


@both_widths
@sixteen_bits_in_dsl
@sixteen_bits_on_tcgen05
def test_rows_whose_scores_are_all_negative_beside_rows_whose_are_not(dtype):
    q, k, v = (x.float() for x in padded(1, 200, 700))
    q[:, ::3] -= 1
    check(*(x.to(dtype) for x in (q, k + 2, v)), scale=0.2)


@pytest.mark.also_in_dsl
@pytest.mark.native("sm100")
def test_very_negative_scores_give_the_mean():
    q, k, v = padded(1, 5, 256, kv_heads=4, dim=64)
    v = v.mul(4).round()
    out = cutegen.attention(q.fill_(32), k.fill_(-32), v, scale=1)
    assert torch.equal(out, v.double().mean(1, keepdim=True).bfloat16().expand_as(out))


@pytest.mark.parametrize("keys", [1024, 32768, 131072])
def test_fp8_error_does_not_grow_with_length(keys):
    q, k, v = padded(1, 16, keys, heads=1, kv_heads=1, dtype=E4M3)
    zeros, ones = torch.zeros_like(k), torch.ones(v.shape, device="cuda").to(E4M3)
    assert (cutegen.attention(zeros[:, :16], zeros, ones) == 1).all()
    check(q, k, v)
    biased = (v.float() + 3).to(E4M3)
    expected = heads.reference(q, k, biased)[0]
    assert (cutegen.attention(q, k, biased) - expected).norm() <= 4e-3 * expected.norm()


@pytest.mark.also_in_dsl
def test_128k_tokens_with_no_temporary_memory():
    q, k, v = padded(1, 131072, 131072, heads=2, kv_heads=1)
    reset_peak_memory()
    out, lse = cutegen.attention(q, k, v, causal=True, return_lse=True)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    for end in (200, 70001, 131072):
        rows = slice(end - 130, end)
        heads.compare(out[:, rows], lse[:, rows], q[:, rows], k[:, :end], v[:, :end], causal=True)


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 128), (FP16, 104), (torch.float32, 128)])
@pytest.mark.also_in_dsl
def test_merging_two_parts_gives_the_whole(dtype, dim):
    q, k, v = padded(2, 77, 500, dim=dim, dtype=FP16 if dtype == FP16 else BF16)
    sinks, options = torch.randn(4, device="cuda"), {"return_lse": True, "out_dtype": dtype}
    first = cutegen.attention(q, k[:, :170], v[:, :170], sinks=sinks, **options)
    second = cutegen.attention(q, k[:, 170:], v[:, 170:], causal=True, **options)
    out, lse = cutegen.merge_attention(*first, *second)
    heads.compare(out.to(q.dtype), lse, q, k, v, causal=True, sinks=sinks)
    flat = [x.flatten(0, 1).mT.contiguous().mT for x in (*first, *second)]
    assert same_bits(cutegen.merge_attention(*flat, out=flat[2])[0], out.flatten(0, 1))
    nothing = torch.full_like(out, torch.nan), torch.full_like(lse, -torch.inf)
    assert same_bits(cutegen.merge_attention(*nothing, out, lse)[0], out)
    assert same_bits(cutegen.merge_attention(*first, *second, out=first[0])[0], out)
