"""Plans, and the executor that keeps them, without a GPU."""

import gc
import random
import tracemalloc
import weakref
from dataclasses import replace
from functools import partial

import launch_record
import planned_calls
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from planned_calls import fp8, new
from torch.utils._python_dispatch import TorchDispatchMode

import cutegen
from cutegen._errors import CompilerNotFoundError
from cutegen.core import symbolic
from cutegen.core.picker import bucket
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.emitters.gemm import choose as gemm
from cutegen.jit import kernels
from cutegen.ops import _execute
from cutegen.ops._define import Op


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


def _in_another_layout(draw, x):
    """Return a tensor of x's shape that may be padded, shifted, transposed, broadcast or cut."""
    if not isinstance(x, torch.Tensor) or not x.dim() or draw.random() < 0.7:
        return x
    shape, dim = list(x.shape), draw.randrange(x.dim())
    kind, extra = draw.randrange(5), draw.choice([1, 8, 16])
    if kind < 2:
        shape[dim] += extra
        return x.new_empty(shape).narrow(dim, kind * extra, x.shape[dim])
    if kind == 2:
        return x.transpose(0, dim).contiguous().transpose(0, dim)
    first = x.narrow(dim, 0, min(shape[dim], 1))
    return first.expand(shape) if kind == 3 else first


def test_a_kept_plan_treats_other_layouts_as_a_new_one_would(dry):
    def outcome(call):
        try:
            return launch_record.launches(dry, call)
        except cutegen.ArgumentError as error:
            return str(error)

    draw, calls = random.Random(0), []
    for tokens in (20, 20, 1, 20, 19, 1):
        for name, call in planned_calls.calls(tokens):
            arguments = [_in_another_layout(draw, x) for x in call.args]
            options = {k: _in_another_layout(draw, x) for k, x in call.keywords.items()}
            calls.append((name, partial(call.func, *arguments, **options)))
    kept = [outcome(call) for _, call in calls]
    assert {type(x) for x in kept} == {list, str}
    for (name, call), expected in zip(calls, kept, strict=True):
        kernels.choose_afresh()
        assert outcome(call) == expected, name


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


def _gemms(counts):
    (a, a_scale), b = fp8(8192, 512), fp8(2112, 512, block_rows=128)
    for tokens in counts:
        cutegen.blockwise_gemm(a[:tokens], a_scale[:tokens], *b)


def test_a_table_is_filled_once_and_loads_no_kernel_ahead(dry, monkeypatch):
    scored, loaded, choose, load = [], set(), gemm.choose, kernels._load
    monkeypatch.setattr(gemm, "choose", lambda x, *rest: scored.append(x.m) or choose(x, *rest))
    monkeypatch.setattr(kernels, "_load", lambda spec, at: loaded.add(spec) or load(spec, at))
    _gemms([1, 2])
    assert set(scored) == {1, 2}
    _gemms([3, 4, 5, 6])
    assert set(scored) == set(map(bucket, range(1, 8193))) and loaded == set(dry)
    del scored[:], dry[:]
    _gemms(range(7, 1000, 37))
    assert len(scored) <= len(set(dry)) * 2  # only a new plan asks again


def test_without_a_compiler_a_filled_table_keeps_to_the_kernels_at_hand(dry, planned, monkeypatch):
    _gemms([1])
    (only,), load = dry, kernels._load

    def load_only(spec, device):
        if spec != only:
            raise CompilerNotFoundError("there is none")
        return load(spec, device)

    monkeypatch.setattr(kernels, "_load", load_only)
    monkeypatch.setattr(kernels, "at_hand", lambda device: {only})
    _gemms([*range(2, 9), *range(9, 1000, 37)])
    assert set(dry) == {only} and len(planned) <= 3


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


@pytest.fixture
def eager(dry, monkeypatch):
    """Let CPU tensors take the eager path, and give the list of the calls that left it."""
    dispatched, dispatch = [], Op._dispatch
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(Op, "_dispatch", lambda *x: dispatched.append(None) or dispatch(*x))
    return dispatched


class _Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "special",
    [
        torch._neg_view,
        lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
        lambda x: x.clone().requires_grad_(),
        lambda x: x.as_subclass(_Subclass),
    ],
    ids=["negated", "zero", "tracked", "subclass"],
)
def test_a_kept_eager_plan_is_not_taken_by_a_tensor_that_torch_must_see(eager, special):
    x = new(4, 256)
    for _ in range(2):
        cutegen.quantize_fp8(x)
        with torch.no_grad():
            cutegen.quantize_fp8(x.clone().requires_grad_())
    assert not eager
    cutegen.quantize_fp8(special(x))
    assert eager


def test_a_kept_eager_plan_is_not_taken_under_a_mode_or_a_profiler(eager):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            return op(*arguments, **options or {})

    x = new(4, 256)
    cutegen.quantize_fp8(x)
    for watcher in (Passing(), torch.profiler.profile(), torch.autograd.forward_ad.dual_level()):
        with watcher:
            cutegen.quantize_fp8(x)
    torch.func.vmap(lambda y: y + cutegen.quantize_fp8(x)[1].sum())(torch.ones(2))
    torch.jit.trace(lambda y: y + cutegen.quantize_fp8(x)[1].sum(), x, check_trace=False)
    assert len(eager) == 5


def test_a_kept_eager_plan_refuses_what_a_first_call_would(eager, dry):
    (a, a_scale), (b, b_scale) = fp8(64, 256), fp8(128, 256, block_rows=128)
    cutegen.blockwise_gemm(a, a_scale, b, b_scale)
    for arguments, message in [
        ((a.view(torch.int8), a_scale, b, b_scale), "^a is torch.int8"),
        ((a[None], a_scale, b, b_scale), "^a has shape"),
        ((a, a_scale, b, b_scale[:, :1]), "^b_scale has shape"),
        ((a, a_scale.to_sparse(), b, b_scale), "^a_scale has the layout"),
        ((a, a_scale.tolist(), b, b_scale), "^a_scale is of type list"),
        ((None, a_scale, b, b_scale), "^a is of type NoneType"),
        ((a, a_scale, 3, b_scale), "^b is of type int"),
    ]:
        with pytest.raises(cutegen.ArgumentError, match=message):
            cutegen.blockwise_gemm(*arguments)
    assert len(dry) == 1


def test_a_weights_strides_pick_its_plan(eager, dry):
    (a, a_scale), (wide, _), (b, b_scale) = (
        fp8(64, 256),
        fp8(128, 512),
        fp8(128, 256, block_rows=128),
    )
    for weight in (b, wide[:, :256], b):
        cutegen.blockwise_gemm(a, a_scale, weight, b_scale)
    assert [launch["b_strides"] for launch in dry.launches] == [(256, 1), (512, 1), (256, 1)]


def test_an_eager_call_marks_what_it_writes_and_keeps_no_tensor(eager):
    k, caches = new(3, 2, 64), [new(4, 16, 2, 64) for _ in "kv"]
    versions = [cache._version + 2 for cache in caches]
    gc.disable()
    try:
        for _ in range(2):
            cutegen.append_kv(k, k, *caches, new(3, dtype=torch.int32))
        assert [cache._version for cache in caches] == versions and not eager
        references = [weakref.ref(x) for x in (k, *caches)]
        del k, caches
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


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
