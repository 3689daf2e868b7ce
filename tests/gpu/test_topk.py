"""topk_indices against a stable sort."""

import pytest
import torch
from indexer import ints, top_k
from late_writer import write_late
from operands import frame_is_intact, framed
from promises import assert_overlapping_runs_agree, assert_traceable

import cutegen

pytestmark = pytest.mark.gpu


def normal(*shape):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0))


def hard_rows(length):
    """Rows that overflow a fixed buffer of candidates, mislead a sample, or lie beyond fp16."""
    noise, ramp = normal(length), torch.arange(length, device="cuda") / length
    rows = {
        "normal": noise,
        "rising": 1 + ramp / 64,
        "falling": -ramp,
        "nearly equal": 1 + (noise * 3).round() * 2**-23,
        "equal": torch.full_like(noise, 0.3),
        "few values": noise.round(),
        "bf16": noise.bfloat16().float(),
        "both zeros": noise * 0,
        "mostly zero": (noise - 3).relu(),
        "very negative": -1e30 * (1 + noise.abs()),
        "subnormal": noise * 1e-42,
        "-inf": torch.full_like(noise, -torch.inf),
        "mostly -inf": noise.where(noise > 3, -torch.inf),
        "infinities": noise.where(noise.abs() < 2.5, noise * torch.inf),
        "NaN": torch.full_like(noise, torch.nan),
        "mostly NaN": noise.where(noise > 3, torch.nan).where(noise > -1, -torch.inf),
        "any bits": (noise * 1e9).long().mul(2654435761).int().view(torch.float32),
        "one peak": noise + 9 * ((ramp - 0.4).abs() < 1000 / length),
        "periodic": noise + 9 * (torch.arange(length, device="cuda") % 128 > 119),
    }
    return list(rows), torch.stack(list(rows.values()))


def assert_exact(logits, lengths, k, names=None):
    wrong = (cutegen.topk_indices(logits, lengths, k) != top_k(logits, lengths, k)).any(1)
    assert [(names or lengths.tolist())[row] for row in wrong.nonzero()[:10, 0].tolist()] == []


@pytest.mark.parametrize("length", [3000, 8192, 8193, 40_000, 1 << 18, 1 << 20])
def test_hard_rows_are_exact(length):
    names, logits = hard_rows(length)
    for k in (512, 2048):
        assert_exact(logits, ints([length] * len(names)), k, names)


@pytest.mark.parametrize("k", [1, 7, 1024, 4096, 8191, 8192, 20_000])
def test_any_k_and_any_length_with_garbage_behind_it(k):
    edges = k, 512, 1024, 8192, 16384, 32768, 131072
    lengths = ints([0, 1, 140_001, *(edge + step for edge in edges for step in (-1, 0, 1))])
    logits = normal(len(lengths), 140_001)
    garbage = torch.where(logits > 0, torch.inf, torch.nan)
    inside = torch.arange(140_001, device="cuda") < lengths[:, None]
    assert_exact(logits.where(inside, garbage), lengths, k)


@pytest.mark.parametrize(("rows", "columns"), [(70_000, 300), (2000, 20_000), (260, 140_000)])
def test_many_rows(rows, columns):
    lengths = torch.linspace(0, columns, rows, device="cuda").int()
    assert_exact(normal(rows, columns), lengths, min(columns // 3, 2048))


@pytest.mark.parametrize("sm_count", [1, 7, 100])
def test_few_sms_give_the_same_result(sm_count):
    with cutegen.override(sm_count=sm_count):
        assert_exact(normal(9, 70_000), ints(range(70_000, 0, -8000)), 2048)


def test_lengths_are_clamped_and_empty_inputs_give_no_positions():
    logits = normal(3, 9000)
    given = cutegen.topk_indices(logits, ints([-5, 2**31 - 1, -(2**31)]), 64)
    assert torch.equal(given, top_k(logits, ints([0, 9000, 0]), 64))
    assert cutegen.topk_indices(logits[:, :0], ints([1, 2, 3]), 2).tolist() == [[-1, -1]] * 3
    assert cutegen.topk_indices(logits[:0], ints([]), 2).shape == (0, 2)


def test_views_and_the_bytes_around_out():
    logits, lengths = normal(6, 20_003), ints([9, 9, 19_000, 9, 500, 9])[::2]
    for view in (logits[::2, 1:], logits[:3, ::2], logits[:1].expand(3, -1)):
        expected = top_k(view, lengths, 100)
        out, frame = framed(torch.zeros_like(expected))
        assert torch.equal(cutegen.topk_indices(view, lengths, 100, out=out), expected)
        assert frame_is_intact(frame)
        transposed = torch.zeros_like(expected.T.contiguous()).T
        assert torch.equal(cutegen.topk_indices(view, lengths, 100, out=transposed), expected)


@pytest.mark.own_target
def test_rows_lie_past_16_gib():
    logits = torch.empty(2**32 + 50_000, device="cuda").as_strided((3, 50_000), (2**31, 1))
    assert_exact(logits.copy_(normal(3, 50_000)), ints([50_000] * 3), 2048)


@pytest.mark.parametrize("graphs", [False, True])
def test_rows_split_among_ctas_repeat_on_two_streams(graphs):
    logits, lengths = normal(3, 200_000), ints([200_000, 40_000, 100_000])
    assert_overlapping_runs_agree(lambda: cutegen.topk_indices(logits, lengths, 2048), graphs)


@pytest.mark.parametrize("late", ["logits", "lengths"])
def test_it_waits_for_a_predecessor_that_signals_early(late):
    tensors = {"logits": normal(2, 9000), "lengths": ints([9000, 700])}
    expected, source = cutegen.topk_indices(**tensors, k=64), tensors[late].clone()
    write_late(tensors[late].zero_(), source)
    assert torch.equal(cutegen.topk_indices(**tensors, k=64), expected)


@pytest.mark.own_target
def test_it_is_traceable():
    def model(logits, lengths):
        return cutegen.topk_indices(logits, lengths, 64)

    assert_traceable(model, normal(2, 9000), ints([9000, 7]), ops=1)
