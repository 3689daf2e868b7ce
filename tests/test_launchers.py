"""The C++ launchers against the ops, with both on a mock driver."""

import itertools
import os
import re
from random import Random
from typing import Any, NamedTuple

import launcher_cases as cases
import launcher_functions as functions
import launcher_fused as fused
import launcher_layers as layers
import pytest
import stand_ins
import torch
from mock_cuda import At, Mock, Refused

import cutegen
from cutegen import archs
from cutegen.core.choice import Machine
from cutegen.core.launcher import render_launcher
from cutegen.core.picker import bucket
from cutegen.core.plan import BUFFER_ALIGNMENT
from cutegen.emitters import catalog
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.jit import kernels
from cutegen.ops import _library
from cutegen.runtime import counters

# The calls of each case on each target. Those with a cost model get the most.
CALLS = {
    **dict.fromkeys((cases.gemm, cases.marlin_gemm, cases.routed_marlin_gemm), 40),
    **dict.fromkeys((cases.attention, cases.paged_attention, cases.latent_attention), 24),
    **dict.fromkeys((layers.marlin_layer, layers.row_major_layer, cases.grouped_gemm), 12),
    **dict.fromkeys((cases.gemm_variants, cases.scaled_gemm, cases.marlin_variants), 6),
    **dict.fromkeys((layers.blockwise_layer, cases.quantize, cases.scaled_quantize), 6),
    cases.marlin_fp4: 4,
    **dict.fromkeys((cases.align, cases.block_table, cases.append_kv, cases.merge), 6),
    **dict.fromkeys((cases.latent_copies, cases.index_logits, cases.index_inputs, cases.topk), 6),
    **dict.fromkeys((functions.epilogue, functions.score_and_mask, cases.index_blocks), 10),
    **dict.fromkeys((fused.route, fused.rope, fused.heads, fused.activation), 5),
    fused.norm: 12,
}
# The calls that are also made with native=True, on a target that has opt-in schedules.
NATIVE_CALLS = {
    ("sm100", cases.gemm): 20,
    ("sm100", cases.grouped_gemm): 10,
    ("sm100", layers.blockwise_layer): 2,
    ("sm120", cases.gemm): 4,
    ("sm120", cases.marlin_fp4): 12,
    ("sm100", cases.attention): 8,
    ("sm100", cases.paged_attention): 8,
}
ROUNDS = int(os.environ.get("LAUNCHER_TEST_ROUNDS", "1"))  # more make a wider sweep
TARGETS = ("sm90", "sm80") if ROUNDS == 1 else tuple(archs.ARCHS)


class Call(NamedTuple):
    case: Any
    settings: dict[str, Any]
    launches: list[Any]  # the op's: pairs of a spec and its binding's arguments
    steps: list[Any]  # pairs of a spec and its launcher's fields
    workspace_bytes: int  # all that the op has allocated for its temporaries


def _call(case, random, arch, taken, allocated, native=False):
    settings = {"arch": arch, "sm_count": random.choice([None, None, None, 7, 100])}
    settings["batch_invariant"] = random.random() < 0.15 and case is not cases.block_table
    with cutegen.override(**settings, native=native):
        del taken[:], taken.launches[:], allocated[:]
        generator = case(random)
        results = next(generator)()
        launches = list(zip(taken, taken.launches, strict=True))
        with pytest.raises(StopIteration) as returned:
            generator.send((results, launches))
    steps = [
        (spec, {k: At.of(x) if isinstance(x, torch.Tensor | At) else x for k, x in fields.items()})
        for spec, fields in returned.value.value
    ]
    return Call(case, settings, launches, steps, sum(allocated))


@pytest.fixture(scope="module")
def calls():
    """Nothing reads a tensor, so only addresses are kept."""
    allocated = []

    def allocate(shape, strides, dtype, device):
        allocated.append(shape[0] if dtype == torch.uint8 else 0)
        return torch.empty_strided(shape, strides, dtype=dtype)

    with pytest.MonkeyPatch.context() as patch:
        taken = stand_ins.dry(patch)
        patch.setattr(_library, "allocate", allocate)
        patch.setattr(counters, "_fresh_slot", lambda device, nbytes: 1 << 50)
        patch.setattr(archs.Arch, "lacks", lambda self, other: [])
        found = [
            _call(case, Random(f"{case.__name__} {arch} {index}"), arch, taken, allocated)
            for case, count in CALLS.items()
            for arch in TARGETS
            for index in range(count * ROUNDS)
        ]
        found += [
            _call(case, Random(f"{case.__name__} native {index}"), arch, taken, allocated, True)
            for (arch, case), count in NATIVE_CALLS.items()
            for index in range(count * ROUNDS)
        ]
    kernels.choose_afresh()
    return found


@pytest.fixture(scope="module")
def mock(calls, tmp_path_factory):
    specs = [spec for call in calls for spec, _ in call.steps]
    return Mock(specs, tmp_path_factory.mktemp("launchers"))


def _address(argument):
    return int.from_bytes(argument[:8], "little")


@pytest.mark.parametrize("case", CALLS, ids=lambda case: case.__name__)
def test_a_launcher_launches_what_the_op_does(case, calls, mock, monkeypatch):
    python_launch = mock.python_launcher(monkeypatch)
    for call in (call for call in calls if call.case is case):
        ours = []
        for spec, fields in call.steps:
            with mock.context(**call.settings) as context:
                ours += mock.launch(context, spec, fields)
        assert len(ours) == len(call.launches) > 0
        for found, (spec, values) in zip(ours, call.launches, strict=True):
            expected = python_launch(spec, values)
            # Each side allocates its own scratch memory, so only the sizes of that can agree.
            for name, argument in found.items():
                if isinstance(argument, bytes) and (
                    size := mock.allocations.get(_address(argument))
                ):
                    assert _address(expected[name])
                    expected[name] = argument[:8] + expected[name][8:]
                    if name == "counters":
                        assert size == 4 * spec.counter_words
                    elif len(ours) == 1 and case is not cases.marlin_variants:
                        assert 0 <= call.workspace_bytes - size < BUFFER_ALIGNMENT
            assert {k: (x, expected[k]) for k, x in found.items() if x != expected[k]} == {}, call


def test_the_calls_reach_every_schedule(calls):
    reached = {type(spec) for call in calls for spec, _ in call.steps}
    listed = {type(spec) for name in TARGETS for spec in catalog.catalog(archs.get(name))}
    assert listed - reached == set()
    for arch, case in NATIVE_CALLS:
        made = (x for x in calls if x.case is case and x.settings["arch"] == arch)
        assert any(spec.opt_in for call in made for spec, _ in call.steps), (arch, case)
    values = [values for call in calls for _, values in call.launches]
    assert {x["cluster_ctas"] for x in values} == {1, 2, 4, 8}
    for name in ("least_blocks", "split_tiles", "follows_prefill", "own_ranks"):
        assert {bool(x[name]) for x in values if name in x} == {False, True}


@pytest.mark.parametrize("arch", archs.ARCHS)
def test_every_kernel_in_the_catalog_has_a_launcher(arch):
    for spec in catalog.catalog(archs.get(arch)):
        assert f"namespace cutegen::host::{spec.name} {{" in render_launcher(spec).text


# The dimensions that no other tensor's size fixes, as field:dim or op:field:dim.
_FREE = re.compile(
    r"(page_table|(extra_)?indices|block_indices):1|(extra_)?cache:[01]|(expert_map|cos_sin):0"
    r"|(topk_indices:(logits|out)|index_logits:out|marlin_reorder:x):1|mask:\d|table:2"
    r"|\w+_arg_\w+:\d|index_blocks:keys:0"
    r"|(marlin_\w+|expert_gemm):(sorted_ids:0|block_experts:0)|marlin_gemm:blocks:2"
    r"|marlin_reorder:order:0|marlin_\w+:x:0|expert_gemm:weights:[01]"
    r"|(rms_norm|router_topk):logits:[12]"
)


def _steps_by_kernel(calls):
    """Return each kernel's step with the fewest dimensions that could broadcast or shrink to 0."""

    def small_sizes(step):
        return sum(n < 3 for x in step[2].values() if isinstance(x, At) for n in x.shape)

    steps = [(call.settings, *step) for call in calls for step in call.steps]
    return {step[1]: step for step in sorted(steps, key=small_sizes, reverse=True)}.values()


def _spoiled(spec, field, x):
    """Yield tensors that a launcher must refuse in the place of `x`."""
    if not field.is_optional:
        yield None
    yield x._replace(address=0) if x.shape else x._replace(shape=(2, 2, 2), strides=(4, 2, 1))
    yield x._replace(shape=(2,) * 6, strides=(32, 16, 8, 4, 2, 1))
    for dim, size in enumerate(x.shape):
        yield x._replace(shape=(*x.shape[:dim], -size, *x.shape[dim + 1 :]))
        yield x._replace(strides=(*x.strides[:dim], -1, *x.strides[dim + 1 :]))
        names = f"{field.name}:{dim}", f"{spec.op}:{field.name}:{dim}"
        if size > 2 and not any(map(_FREE.fullmatch, names)):
            yield x._replace(shape=(*x.shape[:dim], size - 1, *x.shape[dim + 1 :]))
        if size > 1 and field.is_written:
            yield x._replace(strides=(*x.strides[:dim], 0, *x.strides[dim + 1 :]))


def test_a_launcher_refuses_tensors_that_are_missing_or_do_not_fit(calls, mock):
    accepted = []
    for settings, spec, fields in _steps_by_kernel(calls):
        with mock.context(**settings) as context:
            for field in mock.headers[spec.name].fields:
                x = fields.get(field.name)
                for spoiled in _spoiled(spec, field, x) if isinstance(x, At) else ():
                    try:
                        mock.launch(context, spec, fields | {field.name: spoiled})
                        accepted.append((spec.name, field.name, x.shape, spoiled))
                    except Refused as error:
                        assert str(error).startswith("ArgumentError: "), (spec.name, spoiled)
    assert not accepted, "\n".join(map(str, accepted))


def _span(x):
    return x.element_bytes * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.strides, strict=True)))


def test_a_launcher_refuses_an_output_that_starts_inside_any_other_tensor(calls, mock):
    accepted, refused = set(), set()
    for settings, spec, fields in _steps_by_kernel(calls):
        given = {name: x for name, x in fields.items() if isinstance(x, At) and all(x.shape)}
        written = [x.name for x in mock.headers[spec.name].fields if x.is_written]
        with mock.context(**settings) as context:
            for name, other in itertools.permutations(given, 2):
                inside = given[other].address // 16 * 16 + 16
                if name not in written or inside >= given[other].address + _span(given[other]):
                    continue
                try:
                    mock.launch(
                        context, spec, fields | {name: given[name]._replace(address=inside)}
                    )
                    accepted.add((name, other))
                except Refused as error:
                    assert re.match(r"ArgumentError: \w+ overlaps \w+;", str(error)), spec.name
                    refused.add((name, other))
    # vLLM keeps a head's keys and values side by side.
    assert accepted == {("k_cache", "v_cache"), ("v_cache", "k_cache")}
    assert {("lse", "out"), ("scale", "x"), ("k_cache", "k"), ("lse", "o_a")} <= refused


def _step(calls, pattern, having=()):
    """Return the first step of a kernel whose name matches, and whose launch has such values."""
    for call in calls:
        for (spec, fields), (_, values) in zip(call.steps, call.launches, strict=False):
            is_plain = call.settings["sm_count"] is None and not call.settings["batch_invariant"]
            if re.match(pattern, spec.name) and is_plain and all(values[x] for x in having):
                return spec, fields
    raise AssertionError(f"no call takes {pattern}")


def _matrices(m, n, k):
    shapes = {"a": (m, k), "b": (n, k), "a_scale": (m, -(-k // 128)), "out": (m, n)}
    shapes["b_scale"] = -(-n // 128), -(-k // 128)
    sizes = {"a": 1, "b": 1, "out": 2}
    return {x: At(i + 1 << 40, shapes[x], sizes.get(x, 4)) for i, x in enumerate(shapes)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (_matrices(4, 64, 24), "K is 24; it must be a multiple of 16"),
        (_matrices(4, 60, 32), "N is 60; it must be a multiple of 8"),
        (_matrices(4, 64, 0), "K is 0; it must be from 16 to"),
        (_matrices(2**31, 64, 32), r"a has shape \[2147483648, 32\]; each size must be from 0 to"),
        ({"a_scale": At(64, (4, 2), 4)}, r"it must be \[M, ceil\(K / 128\)\] = \[4, 1\]"),
        ({"b": At(72, (64, 32), 1)}, "b has strides .* and starts at 0x48; its rows must be"),
        ({"a": At(64, (4, 32), 1, (40, 1))}, r"a has strides \[40, 1\]"),
        ({"a": At(64, (4, 32), 1, (16, 1))}, "its rows must not overlap"),
        (
            {"out": At((1 << 40) + 112, (4, 64), 2)},
            "out overlaps a; it must have memory of its own",
        ),
        ({"b": None}, r"b is not given; it must be \[N, K\]"),
    ],
)
def test_a_gemm_names_the_argument_and_the_rule(fields, message, calls, mock):
    spec, _ = _step(calls, r"blockwise_gemm_sm90_persistent\w+_bf16$")
    with mock.context() as context:
        assert len(mock.launch(context, spec, _matrices(4, 64, 32))) == 1
        assert mock.launch(context, spec, _matrices(0, 64, 32)) == []
        with pytest.raises(Refused, match=f"ArgumentError: .*{message}"):
            mock.launch(context, spec, _matrices(4, 64, 32) | fields)


def _heads(dim=128, heads=4, keys=9):
    shapes = {"q": (1, 5, heads, dim), "out": (1, 5, heads, 128)}
    shapes |= {"k": (1, keys, 2, dim), "v": (1, keys, 2, 128)}
    return {name: At(i + 1 << 40, shape, 2) for i, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (_heads(dim=136), "the head dim is 136; it must be from 8 to 128"),
        (_heads(heads=3), "there are 3 query heads and 2 KV heads"),
        (_heads(keys=0), "k has shape .*; it must not be empty"),
        ({"window_right": -2}, "window_right is -2"),
        ({"scale": float("nan")}, "score_scale is nan; it must be finite"),
        ({"v_factor": 1e39}, "value_scale is 1e[+]39; it must be finite in float32"),
        ({"cu_seqlens_k": At(64, (2,), 4)}, "only one of cu_seqlens_q and cu_seqlens_k"),
    ],
)
def test_attention_names_the_argument_and_the_rule(fields, message, calls, mock):
    spec, _ = _step(calls, "attention_sm90_bf16_d128_128x128x3_registers$")
    with mock.context() as context:
        assert len(mock.launch(context, spec, _heads())) == 1
        with pytest.raises(Refused, match=f"ArgumentError: .*{message}"):
            mock.launch(context, spec, _heads() | fields)


def test_paired_kernels_share_a_batch_and_others_take_all_of_it(calls, mock):
    prefill, decode = (_step(calls, rf"{x}_sm90\w+paged_e4m3$")[0] for x in ("attention", "decode"))

    def short_tokens(q_len, paired):
        shapes = {"q": (200, q_len, 8, 128), "out": (200, q_len, 8, 128), "kv_lens": (200,)}
        shapes |= {"k_cache": (9, 16, 2, 128), "v_cache": (9, 16, 2, 128), "page_table": (200, 9)}
        sizes = zip(shapes.items(), (2, 2, 4, 1, 1, 4), strict=True)
        fields = {k: At(i + 1 << 40, shape, size) for i, ((k, shape), size) in enumerate(sizes)}
        for spec in (prefill, decode):
            with mock.context() as context:
                launches = mock.launch(context, spec, fields | {"paired": paired})
            yield [_address(launch["short_tokens"]) for launch in launches]

    none, (many,) = short_tokens(1, paired=True)
    assert none == [] and many > 100
    assert list(short_tokens(100, paired=True)) == [[16], []]
    assert list(short_tokens(100, paired=False)) == [[0], [many]]


def test_a_context_keeps_its_scratch_memory_and_gives_each_graph_its_own(calls, mock):
    spec, fields = _step(calls, "blockwise_gemm_sm80", having=["least_blocks"])

    def scratch(context, capture):
        mock.library.set_capture(capture)
        (launch,) = mock.launch(context, spec, fields)
        return {_address(launch[name]) for name in ("workspace", "counters")}

    freed = mock.library.count_frees()
    with mock.context() as context:
        eager, first, second, again = (scratch(context, capture) for capture in (0, 1, 2, 0))
        assert eager == again and len(eager | first | second) == 6
        assert mock.library.count_frees() == freed
    assert mock.library.count_frees() == freed + 6


def test_a_failed_allocation_is_a_cuda_error(calls, mock, monkeypatch):
    monkeypatch.setattr(mock, "is_full", True)
    with mock.context() as context, pytest.raises(Refused, match=r"^could not allocate \d+ bytes"):
        mock.launch(context, *_step(calls, "blockwise_gemm_sm80"))


def test_an_epilogue_needs_its_numbers_and_reads_only_its_own_part_of_out(calls, mock):
    spec, fields = _step(calls, r"blockwise_gemm_sm90_persistent\w+_epi")
    shifted = fields["out"]._replace(address=fields["out"].address + 16)
    refusals = {
        "epilogue_arg_alpha is not given": {"epilogue_arg_alpha": None},
        "out overlaps epilogue_arg_residual": {"epilogue_arg_residual": shifted},
        "last dimension must be contiguous": {"epilogue_arg_residual": At(64, (9, 9), 2, (1, 9))},
    }
    with mock.context() as context:
        for message, changes in refusals.items():
            with pytest.raises(Refused, match=message):
                mock.launch(context, spec, fields | changes)


def test_estimates_are_the_cost_model_s(calls, mock):
    specs = {spec for call in calls if call.case is cases.gemm for spec, _ in call.steps}
    random = Random(0)
    with mock.context() as context:
        for spec in sorted(specs, key=lambda spec: spec.name) * 20:
            m, n, k = (cases.size(random, 20000, unit) for unit in (1, 8, 16))
            launches = spec.launches(GemmProblem(bucket(m), n, k), Machine(spec.target, 132))
            least = min(choice.score for choice in launches)
            assert mock.estimated_us(context, spec, m, n, k) == pytest.approx(least, rel=1e-12)
