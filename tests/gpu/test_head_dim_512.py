"""Attention at head dim 512, against fp64.

Each class has kernels of its own. `precompile.wide_kernels` lists them.
"""

import heads
import pytest
import torch
from heads import BF16, FP16, check, padded, ragged
from operands import E4M3, same_bits
from pages import batch

import cutegen

pytestmark = pytest.mark.gpu

DIM = 512
LENGTHS = [300, 1, 0, 129, 217, 64, 40], [300, 700, 9, 128, 100, 0, 1100]
MIXED = [1, 4, 0, 2, 300, 17, 130], [2000, 131, 9, 0, 1000, 17, 130]  # decoding and prefill
DRAFTS = [1, 2, 0, 3, 4, 1, 8, 5], [3000, 131, 9, 700, 64, 0, 257, 3]
both_widths = pytest.mark.parametrize("cache", [BF16, E4M3], ids=["bf16", "fp8"])


def bounds_and_biases(sequences, head_count):
    """Return every option but the boolean mask."""
    return {
        "causal": False, "window": (200, 3), "chunk": 384, "softcap": 3.0,
        "alibi_slopes": torch.rand(sequences, head_count, device="cuda") / 16,
        "sinks": torch.randn(head_count, device="cuda"),
        "k_scale": torch.rand(sequences, 2, device="cuda") + 0.5,
    }  # fmt: skip


class TestColumnRanges:
    """The prefill kernels that hold 256 columns of V, or 128 of an 8-bit V."""

    @pytest.mark.parametrize(("dtype", "dim_v"), [(BF16, 256), (E4M3, DIM)], ids=["bf16", "fp8"])
    def test_contiguous_keys(self, dtype, dim_v):
        tensors, bounds = ragged(*LENGTHS, heads=16, dim=DIM, dim_v=dim_v, dtype=dtype)
        check(*tensors, **bounds, causal=True)
        with cutegen.configure(sm_count=3):
            check(*padded(2, 70, 250, heads=6, dim=336, dim_v=dim_v - 16, dtype=dtype))

    def test_every_feature_at_once(self):
        tensors, bounds = ragged(*LENGTHS, heads=6, dim=DIM, dtype=FP16)
        mask = torch.rand(7, 6, 300, 1100, device="cuda") < 0.5
        mask[..., 100:220] = False
        check(*tensors, **bounds, **bounds_and_biases(7, 6), mask=mask)

    @pytest.mark.parametrize(("cache", "dim_v"), [(BF16, 256), (E4M3, DIM)], ids=["bf16", "fp8"])
    def test_pages(self, cache, dim_v):
        inputs = batch(*MIXED, group=8, dim=DIM, dim_v=dim_v, cache=cache)
        for page_size in (1, 16, 48):
            inputs.check(page_size, v_scale=0.5)


class TestDecoding:
    @both_widths
    @pytest.mark.parametrize(("group", "page_size"), [(8, 16), (5, 1), (2, 64)])
    def test_one_to_eight_tokens(self, cache, group, page_size):
        inputs = batch(*DRAFTS, group=group, dim=DIM, cache=cache)
        sinks = torch.randn(2 * group, device="cuda")
        inputs.check(page_size, max_seqlen_q=8, sinks=sinks, k_scale=0.5)
        with cutegen.configure(sm_count=3):
            inputs.check(page_size, max_seqlen_q=8)

    @both_widths
    def test_a_long_request_on_narrower_heads(self, cache):
        batch([1], [9000], group=8, kv_heads=1, dim=328, dim_v=400, cache=cache).check()

    def test_every_feature_at_once(self):
        mask = torch.rand(8, 8, 8, device="cuda") < 0.7
        inputs = batch(*DRAFTS, dim=DIM, dtype=FP16)
        inputs.check(max_seqlen_q=8, mask=mask, **bounds_and_biases(8, 8))

    def test_appending(self):
        k, v = torch.randn(2, 37, 3, DIM, device="cuda").bfloat16()
        caches = torch.zeros(2, 5, 16, 3, DIM, dtype=BF16, device="cuda")
        slots, expected = torch.randperm(80, device="cuda")[:37], caches.flatten(1, 2).clone()
        expected[0, slots], expected[1, slots] = k, v
        cutegen.append_kv(k, v, *caches, slots)
        assert same_bits(caches.flatten(1, 2), expected)


class TestWholeHeads:
    """Prefill with a 16-bit V of more than 256 columns, which sm90 runs in clusters of two."""

    def test_no_barrier_wait_times_out(self, target):
        tensors, bounds = ragged(*LENGTHS, heads=16, dim=DIM)
        with cutegen.configure(debug=target.name == "sm90", sm_count=6):
            check(*tensors, **bounds, causal=True)

    @pytest.mark.parametrize("causal", [False, True])
    def test_the_bits_do_not_depend_on_the_grid(self, causal):
        tensors, bounds = ragged(*LENGTHS, heads=16, dim=DIM)
        whole = check(*tensors, **bounds, causal=causal)
        for sm_count in (2, 7):
            with cutegen.configure(sm_count=sm_count):
                assert same_bits(cutegen.attention(*tensors, **bounds, causal=causal), whole)

    @pytest.mark.parametrize("group", [1, 5, 71, 128])
    def test_any_group_on_narrower_heads(self, group):
        tensors = padded(2, 75, 200, heads=2 * group, dim=328, dim_v=392)
        check(*tensors, causal=True, sinks=torch.randn(2 * group, device="cuda"), scale=-0.05)

    def test_scores_that_keep_growing_or_shrinking(self):
        q, k, v = padded(1, 100, 1500, dim=DIM)
        ramp = torch.linspace(0.1, 12, 1500, device="cuda").bfloat16()[:, None, None]
        for sizes in (ramp, ramp.flip(0)):
            check(q, k * sizes, v)

    def test_each_row_sees_exactly_its_keys(self):
        """With Q = K = 0 and V one-hot by position, a row of the result is its visible set."""
        q, k, _ = (torch.zeros_like(x) for x in padded(1, 300, 500, kv_heads=1, dim=DIM))
        v = torch.eye(500, DIM, dtype=BF16, device="cuda")[None, :, None]
        out = cutegen.attention(q, k, v, causal=True)[0, :, 3, :500]
        assert torch.equal(out != 0, heads.visible(300, 500, causal=True))

    @pytest.mark.parametrize("page_size", [1, 16, 48, 256])
    def test_pages(self, page_size):
        batch(*MIXED, group=8, dim=DIM).check(page_size)

    def test_bounds_and_biases_on_pages(self):
        inputs = batch([300, 90, 130], [1000, 90, 500], dim=DIM, dtype=FP16)
        with cutegen.configure(batch_invariant=True):  # no request decodes
            inputs.check(**bounds_and_biases(3, 8))
