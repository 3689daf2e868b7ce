"""The chooser's launches are legal, few and sensible."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cutegen
from cutegen import ArgumentError
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.choose import choose, ranked
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.emitters.gemm.split_k import SplitKSpec
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.jit import kernels

H100 = Machine(SM90, 132)
problems = st.builds(
    GemmProblem,
    m=st.integers(1, 300) | st.integers(1, 100_000),
    n=st.integers(1, 20_000).map(lambda n: 8 * n),
    k=st.integers(1, 4000).map(lambda k: 16 * k),
)
machines = st.builds(Machine, st.just(SM90), st.integers(1, 144), st.booleans(), st.booleans())


@given(problems, machines)
def test_every_launch_meets_the_kernels_assumptions(problem, machine):
    choices = ranked(problem, machine)
    assert choose(problem, machine) in choices
    for choice in choices:
        spec, ctas, cluster = choice.spec, choice.launch["ctas"], choice.launch["cluster_ctas"]
        columns = -(-problem.n // spec.tile_n)
        assert 0 < choice.score < float("inf")
        assert ctas > 0
        assert ctas % cluster == 0
        assert ctas <= machine.sm_count or not machine.shared
        if isinstance(spec, PersistentSpec):
            rows = -(-problem.m // (spec.tile_m * cluster))
            splits = choice.launch.get("k_splits", 1)
            assert ctas <= min(rows * columns * cluster * splits, machine.sm_count)
            assert splits <= -(-problem.k // 128)
            assert splits == 1 or not machine.batch_invariant
            slots = choice.launch.get("split_tiles", 0) * cluster * splits
            assert choice.workspace_floats == slots * spec.tile_m * spec.tile_n
            assert slots <= 2 * machine.sm_count
            assert 1 <= choice.launch["group_m"] <= rows
        else:
            tiles = -(-problem.m // spec.tile_m) * columns
            assert ctas == tiles * cluster if cluster > 1 else ctas <= tiles
            assert cluster <= -(-problem.k // 128)
            assert cluster == 1 or not machine.batch_invariant


@pytest.mark.parametrize(
    ("n", "k"), [(2112, 7168), (24576, 1536), (7168, 2048), (3584, 18944), (576, 7168)]
)
def test_a_few_kernels_serve_all_token_counts_with_little_loss(n, k):
    every = [GemmProblem(m, n, k) for m in (*range(1, 300), *range(300, 16385, 50))]
    chosen = [choose(problem, H100) for problem in every]
    assert len({choice.spec for choice in chosen}) <= 12
    losses = (x.score / ranked(p, H100)[0].score for x, p in zip(chosen, every, strict=True))
    assert max(losses) < 1.05


def test_decoding_splits_k_and_prefill_does_not():
    decode, prefill = (choose(GemmProblem(m, 2112, 7168), H100) for m in (1, 4096))
    assert isinstance(decode.spec, SplitKSpec)
    assert decode.launch["cluster_ctas"] > 1
    assert isinstance(prefill.spec, PersistentSpec)
    assert prefill.launch["ctas"] == 132


@given(problems, machines, st.sampled_from(variants.specs(SM90, Epilogue())))
def test_any_one_loaded_kernel_serves_any_problem(problem, machine, spec):
    assert choose(problem, machine, among={spec}).spec == spec


def test_a_kernel_with_another_epilogue_is_no_substitute():
    loaded = set(variants.specs(SM90, Epilogue(DataType.f16)))
    assert choose(GemmProblem(8, 64, 128), H100, among=loaded) is None


@pytest.mark.parametrize(("first_column", "usable"), [(0, {True, False}), (1, {False})])
def test_the_unaligned_quantizer_stands_in_for_the_aligned_one_only(dry, first_column, usable):
    aligned = QuantizeSpec(arch="sm90", source=DataType.bf16, block_rows=1)
    offered = set()

    def steer(choose):
        offered.update(x for x in (True, False) if choose({replace(aligned, aligned=x)}))
        return choose(None)

    with kernels.steering(steer):
        cutegen.quantize_fp8(torch.ones(4, 136).bfloat16().narrow(1, first_column, 128))
    assert offered == usable


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((0, 8, 16), "m is 0"), ((1, 12, 16), "n is 12"), ((1, 8, 24), "k is 24")],
)
def test_impossible_problems(sizes, message):
    with pytest.raises(ArgumentError, match=message):
        GemmProblem(*sizes)
