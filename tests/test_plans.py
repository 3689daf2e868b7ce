"""Plans, and the executor that keeps them, without a GPU."""

import gc
import random
import tracemalloc
from dataclasses import replace

import launch_record
import planned_calls
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planned_calls import fp8, new

import cutegen
from cutegen.core import symbolic
from cutegen.core.picker import bucket
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.jit import kernels
from cutegen.ops import _execute


def test_the_launches_are_those_on_record(dry):
    recorded = launch_record.FILE.read_text().splitlines()
    assert list(launch_record.lines(dry)) == recorded, "if meant, run tests/launch_record.py"


@pytest.mark.parametrize("arch", ["sm90", "sm120"])
def test_a_kept_plan_launches_what_a_new_one_would(dry, arch):
    """A plan that depended on a size without a guard would differ here."""
    draw = random.Random(0)
    counts = [700, 3, 1, 0, 2, 690, 4, 129, *(round(3000 ** draw.random()) for _ in range(8))]
    with cutegen.override(arch=arch):
        kept = [[launch_record.launches(dry, x) for _, x in planned_calls.calls(m)] for m in counts]
        for m, expected in zip(counts, kept, strict=True):
            kernels.choose_afresh()
            for (name, call), launches in zip(planned_calls.calls(m), expected, strict=True):
                assert launch_record.launches(dry, call) == launches, (name, m)


@pytest.fixture
def planned(dry, monkeypatch):
    """Give a list that gains an item whenever a call is planned."""
    calls, plan_call = [], _execute.plan_call
    monkeypatch.setattr(_execute, "plan_call", lambda *x: calls.append(None) or plan_call(*x))
    return calls


def test_token_counts_share_few_plans_and_add_to_no_cache(dry, planned):
    layer, x = planned_calls.experts("fp8-block"), new(3000, 512)
    gates, ids = new(3000, 2, dtype=torch.float32), new(3000, 2, dtype=torch.int32)

    def run(counts):
        for tokens in counts:
            cutegen.fused_moe(x[:tokens], layer, gates[:tokens], ids[:tokens])
            del dry[:], dry.launches[:]

    run(range(1, 3000, 7))
    assert len(planned) < 20
    gc.collect()
    tracemalloc.start()
    run(range(2002, 3000, 7))
    gc.collect()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 10_000


def test_scales_that_are_numbers_share_a_plan(dry, planned):
    q, cache = new(2, 1, 8, 128), new(9, 16, 2, 128, dtype=torch.float8_e4m3fn)
    table, lengths = new(2, 4, dtype=torch.int32), new(2, dtype=torch.int32)
    for layer in range(1, 9):
        cutegen.paged_attention(q, cache, cache, table, lengths, scale=2, v_scale=layer)
    assert [x["value_scale"] for x in dry.launches] == list(range(1, 9))
    assert len(planned) == 1
    with pytest.raises(cutegen.ArgumentError, match=r"value_scale is 1e\+60; it must be finite"):
        cutegen.paged_attention(q, cache, cache, table, lengths, scale=2, v_scale=1e60)


def test_a_kept_plan_does_not_let_a_bad_call_through(dry):
    (a, a_scale), b = fp8(64, 256), fp8(128, 256, block_rows=128)
    cutegen.blockwise_gemm(a, a_scale, *b, out=new(64, 128))
    for arguments, out, message in [
        ((a[:60], a_scale, *b), new(60, 128), "a_scale has shape"),
        ((a, a_scale, *b), new(63, 128), "out has shape"),
        ((a, a_scale, *b), new(1, 128).expand(64, -1), "must not overlap"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.blockwise_gemm(*arguments, out=out)
    assert len(dry) == 1


def test_an_empty_product_leaves_the_addends(dry):
    out, bias = torch.ones(3, 8).bfloat16(), torch.arange(8.0)
    cutegen.blockwise_gemm(
        *fp8(3, 0), *fp8(8, 0, block_rows=128), bias=bias, accumulate=True, out=out
    )
    assert torch.equal(out, (1 + bias).expand(3, -1).bfloat16()) and not dry


def _swapping(monkeypatch, kind, first, second):
    """Swap two arguments' names in a kind of spec."""
    declared, other = kind.arguments.func, {first: second, second: first}

    def arguments(spec):
        return tuple(replace(x, name=other.get(x.name, x.name)) for x in declared(spec))

    monkeypatch.setattr(kind, "arguments", property(arguments))


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [(MergeSpec, "o_a", "lse_a"), (MergeSpec, "out", "rows"), (AppendSpec, "slots", "k_scale")],
)
def test_swapping_the_names_of_unlike_arguments_is_an_error(dry, monkeypatch, kind, first, second):
    _swapping(monkeypatch, kind, first, second)
    with pytest.raises(TypeError, match=f"{kind.op}_sm90"):
        for _, call in planned_calls.attention_calls(5):
            call()


@given(st.integers(0, 1 << 20))
def test_a_bucket_is_near_its_size_and_has_as_many_gemm_tiles(size):
    assert size <= bucket(size) == bucket(bucket(size)) <= size * 9 / 8
    assert size > 8192 or -(-bucket(size) // 128) == -(-size // 128)


@given(st.integers(-50, 50), st.integers(-50, 50), st.integers(-50, 50))
def test_a_traced_expression_holds_wherever_its_guards_do(x, y, other):
    def function(x, y):
        if x == 3 or y % 2:
            return symbolic.minimum(x, 7 - y) * 1 + 0
        return (2 * x + y) // 3 - (x > y) if -x < 10 else int(abs(y) / 20)

    def passes(statement, names):
        names[statement.target] = eval(statement.code, names)
        return statement.target is not None or names[None]

    trace = symbolic.Trace()
    code = symbolic.code_of(function(trace.symbol("x", x), trace.symbol("y", y)))
    for values in ({"x": x, "y": y}, {"x": other, "y": y}, {"x": x, "y": other}):
        names = dict(values)
        if all(passes(statement, names) for statement in trace.statements):
            assert eval(code, names) == function(**values)
        else:
            assert values != {"x": x, "y": y}
