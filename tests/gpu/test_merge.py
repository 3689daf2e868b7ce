"""merge_attention of any number of parts, and into another dtype."""

import heads
import pytest
import torch
from heads import BF16, FP16
from late_writer import write_late
from operands import same_bits
from promises import assert_traceable

import cutegen

pytestmark = pytest.mark.gpu

F32 = torch.float32


def stack(count, rows=(2, 37, 3), dim=72, dtype=F32):
    """Return parts of which a third saw no key and hold NaN, as all do for the first token."""
    torch.manual_seed(0)
    parts = torch.randn(count, *rows, dim, device="cuda").to(dtype)
    lses = 200 + 3 * torch.randn(count, *rows, device="cuda")
    lses[torch.rand_like(lses) < 0.3] = lses[..., 0, :] = -torch.inf
    parts[lses.isneginf()] = torch.nan
    return parts, lses


def compare(out, lse, parts, lses):
    total = lses.double().logsumexp(0)
    expected = ((lses - total).exp()[..., None] * parts.double()).nan_to_num(0).sum(0)
    rounding = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), expected, atol=1e-5, rtol=rounding)
    torch.testing.assert_close(lse.double(), total, atol=1e-5, rtol=2e-7)


@pytest.mark.parametrize(("dtype", "out_dtype"), [(F32, BF16), (BF16, BF16), (FP16, F32)], ids=str)
def test_a_stack_is_rounded_once(dtype, out_dtype):
    for count, rows in ((1, (5, 4)), (3, (2, 37, 3)), (4, (1, 1)), (133, (9, 2))):
        parts = stack(count, rows, dtype=dtype)
        out, lse = cutegen.merge_attention(*parts, out_dtype=out_dtype)
        assert out.dtype == out_dtype
        compare(out, lse, *parts)


def test_two_fp32_parts_merge_into_16_bits():
    parts, lses = stack(2)
    out = torch.empty(parts.shape[1:], dtype=BF16, device="cuda")
    compare(*cutegen.merge_attention(parts[0], lses[0], parts[1], lses[1], out=out), parts, lses)


def test_separate_parts_views_and_an_output_among_the_parts():
    parts, lses = stack(5, dtype=BF16)
    expected = cutegen.merge_attention(parts, lses)[0]
    pairs = [x for pair in zip(parts, lses, strict=True) for x in pair]
    assert same_bits(cutegen.merge_attention(*pairs)[0], expected)
    turned = [x.transpose(0, 2).contiguous().transpose(0, 2) for x in (parts, lses)]
    assert same_bits(cutegen.merge_attention(*turned)[0], expected)
    assert same_bits(cutegen.merge_attention(parts, lses, out=parts[2])[0], expected)


def test_no_parts_are_a_row_that_saw_no_key():
    out, lse = cutegen.merge_attention(*stack(0))
    assert out.shape == (2, 37, 3, 72) and not out.any() and lse.isneginf().all()


def test_merged_parts_are_the_attention_over_all_keys():
    q, k, v = heads.padded(2, 50, 700)
    splits = zip(k.split(100, 1), v.split(100, 1), strict=True)
    parts = [cutegen.attention(q, *kv, out_dtype=F32, return_lse=True) for kv in splits]
    heads.compare(*cutegen.merge_attention(*sum(parts, ()), out_dtype=BF16), q, k, v)


def test_waits_for_a_predecessor_that_signals_early():
    parts = stack(6, (4, 8, 4), dtype=BF16)
    expected = cutegen.merge_attention(*parts)[0]
    for tensor in parts:
        source = tensor.clone()
        write_late(tensor.zero_(), source)
        assert same_bits(cutegen.merge_attention(*parts)[0], expected)


def test_opcheck_and_torch_compile():
    parts, lses = (x.nan_to_num(0, 0, 0) for x in stack(3))

    def model(parts):
        pairs = [x for index in range(3) for x in (parts[index], lses[index])]
        first = cutegen.merge_attention(*pairs, out_dtype=BF16)[0]
        return first + cutegen.merge_attention(parts, lses, out=torch.empty_like(first))[0]

    assert_traceable(model, parts, ops=2)
