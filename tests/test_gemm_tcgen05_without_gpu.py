"""The tensor-memory plan, and the specs and the choice of sm100's opt-in GEMMs."""

import itertools
from dataclasses import replace

import pytest
from test_configs_are_chosen import GEMMS
from typer.testing import CliRunner

from cutegen import ArgumentError, UnsupportedError, archs, cli
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.render import emit
from cutegen.core.tmem import TmemBuffer, TmemPlan
from cutegen.emitters import stream_k
from cutegen.emitters.gemm import choose, choose_grouped, grouped_variants, variants
from cutegen.emitters.gemm.problem import (
    Epilogue,
    GemmProblem,
    GroupedProblem,
    GroupedVariant,
    ScaledVariant,
)

SM100 = archs.get("sm100")
NATIVE = Machine(SM100, SM100.sm_count, native=True)
UNPAIRED = replace(NATIVE, largest_cluster=1)
OFFSETS = GroupedVariant("offsets")
DENSE = [x for x in variants.specs(SM100, Epilogue(), native=True) if x.opt_in]
GROUPED = [x for x in grouped_variants.specs(SM100, OFFSETS, native=True) if x.opt_in]


def test_a_plan_places_buffers_in_order_and_allocates_a_power_of_two():
    plan = TmemPlan.of(
        [
            TmemBuffer("s", 128, 2, ""),
            TmemBuffer("p", 64, 2, "", over="s", offset=32),
            TmemBuffer("o", 8, 1, ""),
        ]
    )
    assert [(x.first, x.stride) for x in plan.placed] == [(0, 128), (32, 128), (256, 8)]
    assert (plan.columns, plan.allocated_columns) == (264, 512)
    assert TmemPlan.of([TmemBuffer("o", 8, 1, "")]).allocated_columns == 32


def test_a_plan_that_does_not_fit_shows_its_arithmetic():
    buffers = TmemBuffer("s", 128, 2, ""), TmemBuffer("o", 136, 2, "")
    with pytest.raises(ArgumentError, match=r"2 x 128 \(s\) \+ 2 x 136 \(o\) = 528 columns"):
        TmemPlan.of(buffers).require_fits()
    with pytest.raises(ArgumentError, match="lies over s, which has 2 x 128"):
        TmemPlan.of([buffers[0], TmemBuffer("p", 64, 2, "", over="s", offset=96)])


@pytest.mark.parametrize("spec", DENSE + GROUPED, ids=lambda spec: spec.name)
def test_stages_fill_shared_memory_and_the_source_shows_tensor_memory(spec):
    with pytest.raises(ArgumentError, match="shared memory is"):
        replace(spec, stages=spec.stages + 1)
    assert 2 <= spec.partial_copies < spec.stages
    assert f"// Tensor memory: {spec.partial_copies * spec.mma_n} of 512" in emit(spec).cuda


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster_ctas": 4}, "cluster_ctas is 4"),
        ({"cluster_ctas": 2}, r"tile_m is 128; it must be one of \(256,\)"),
        ({"swap_ab": True}, r"tile_n is 256; it must be one of \(128,\)"),
        ({"tile_n": 192}, "tile_n is 192"),
    ],
)
def test_illegal_tiles_are_refused(changes, message):
    with pytest.raises(ArgumentError, match=message):
        replace(DENSE[0], **changes)


def test_other_targets_lack_the_schedule():
    with pytest.raises(UnsupportedError, match="tcgen05"):
        replace(DENSE[0], arch="sm90")


def grouped_problems():
    return [GroupedProblem(8, m, m, n, k, OFFSETS) for m, n, k in GEMMS]


@pytest.mark.parametrize(
    ("chooser", "problems", "specs"),
    [
        (choose, list(itertools.starmap(GemmProblem, GEMMS)), DENSE),
        (choose_grouped, grouped_problems(), GROUPED),
    ],
    ids=["dense", "grouped"],
)
def test_every_config_is_chosen_and_only_when_asked_for(chooser, problems, specs):
    def chosen(machine):
        return {chooser.choose(problem, machine).spec for problem in problems}

    unpaired = chosen(UNPAIRED)
    assert chosen(NATIVE) | unpaired == set(specs)
    assert {spec.cluster_ctas for spec in unpaired} == {1}
    assert not any(spec.opt_in for spec in chosen(replace(NATIVE, native=False)))


def test_few_tokens_swap_and_many_take_pairs():
    few, many = (choose.choose(GemmProblem(m, 7168, 2048), NATIVE).spec for m in (4, 4096))
    assert (few.swap_ab, few.tile_m, few.cluster_ctas) == (True, 16, 1)
    assert (many.swap_ab, many.cluster_ctas) == (False, 2)


@pytest.mark.parametrize("sm_count", [1, 2, 7, 148, 2000])
def test_launches_fit_their_machine(sm_count):
    machine = replace(NATIVE, sm_count=sm_count)
    for m, n, k in GEMMS[::7]:
        for choice in choose.ranked(GemmProblem(m, n, k), machine, DENSE):
            spec, ctas = choice.spec, choice.launch["ctas"]
            assert 0 < ctas <= min(sm_count, stream_k.MOST_CTAS)
            assert ctas % spec.cluster_ctas == 0
            slots = 2 * ctas // spec.cluster_ctas if choice.launch["least_blocks"] else 0
            assert choice.workspace_floats == slots * spec.tile_m * spec.tile_n


def test_batch_invariance_never_splits_k():
    machine = replace(NATIVE, batch_invariant=True)
    choices = [choose.choose(GemmProblem(*sizes), machine) for sizes in GEMMS]
    assert all(x.spec.opt_in and not x.launch["least_blocks"] for x in choices)


def test_other_calls_and_schedules_that_have_not_passed_fall_back():
    scaled = GemmProblem(512, 4096, 4096, ScaledVariant(DataType.e4m3))
    assert not choose.choose(scaled, NATIVE).spec.opt_in
    machine = replace(NATIVE, native=frozenset({"blockwise_gemm/tcgen05_pair"}))
    few, many = (choose.choose(GemmProblem(m, 7168, 2048), machine).spec for m in (4, 4096))
    assert not few.opt_in and many.schedule_name in machine.native


@pytest.mark.parametrize("subject", ["gemm", "grouped_gemm"])
def test_explain_shows_both_memories(subject):
    words = ["explain", subject, "--arch", "sm100", "--native", "-m", "8192"]
    text = CliRunner().invoke(cli.app, words, catch_exceptions=False).output
    assert "tcgen05_pair" in text.partition("Chosen: ")[2]
    assert "128 B swizzle" in text
    assert "Tensor memory: 512 of 512 columns in each CTA of a pair" in text
