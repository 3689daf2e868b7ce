"""Which calls take sm100's opt-in prefill schedule, and the limits of its specs."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import cutegen
from cutegen import generator
from cutegen.archs import SM100
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.expr import MASK_MOD, SCORE_MOD, Kind
from cutegen.core.tracer import functor
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.choose import choose
from cutegen.emitters.attention.problem import AttentionProblem, Features
from examples.attention_variants import causal, prefix_lm, soft_cap

BF16, E4M3 = DataType.bf16, DataType.e4m3
NATIVE = Machine(SM100, SM100.sm_count, native=True)
PROBLEM = AttentionProblem(1, 4096, 32, 8, 128, 128, BF16, BF16)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="meta")


def contiguous(dim=128, dim_v=None, dtype=torch.bfloat16):
    shapes = (8, dim), (2, dim), (2, dim_v or dim)
    return cutegen.attention, *(zeros(2, 2000, *shape, dtype=dtype) for shape in shapes)


def paged(cache, dtype=torch.bfloat16, tokens=2000):
    q, pool = zeros(2, tokens, 8, 128, dtype=dtype), zeros(9, 16, 2, 128, dtype=cache)
    table, lengths = zeros(2, 400, dtype=torch.int32), zeros(2, dtype=torch.int32)
    return cutegen.paged_attention, q, pool, pool, table, lengths


def kernels_of(call, native, arch="sm100"):
    with cutegen.override(native=native):
        return generator.plan(*call, arch=arch).kernels


@pytest.mark.parametrize(
    "call",
    [contiguous(), contiguous(40, dtype=torch.half), contiguous(64, 96), paged(torch.bfloat16),
     paged(torch.float8_e4m3fn), paged(torch.int8, torch.half)],
)  # fmt: skip
def test_a_covered_call_takes_it_only_when_asked(call):
    for native in (True, False, None):
        (name,) = kernels_of(call, native)
        assert ("tcgen05" in name) == bool(native)
        assert generator._spec_named(name).name == name
    assert kernels_of(call, True, "sm120") == kernels_of(call, False, "sm120")


@pytest.mark.parametrize(
    "call",
    [contiguous(136), contiguous(192, 128), contiguous(128, 256), contiguous(512),
     contiguous(dtype=torch.float8_e4m3fn), paged(torch.float8_e4m3fn, torch.float8_e4m3fn),
     paged(torch.bfloat16, tokens=1)],
)  # fmt: skip
def test_any_other_call_falls_back(call):
    assert kernels_of(call, True) == kernels_of(call, False)


def test_each_set_of_producers_is_allowed_apart():
    masked = replace(PROBLEM, features=Features(masked=True))
    problems = PROBLEM, replace(PROBLEM, cache=BF16), replace(PROBLEM, cache=E4M3), masked
    for passed in problems:
        machine = replace(NATIVE, native=frozenset([choose(passed, NATIVE).spec.schedule_name]))
        assert [x for x in problems if choose(x, machine).spec.opt_in] == [passed]


def test_a_bundle_without_it_falls_back():
    default = choose(PROBLEM, replace(NATIVE, native=False))
    assert choose(PROBLEM, NATIVE, among={default.spec}) == default


@pytest.mark.parametrize("cache", [None, E4M3], ids=str)
def test_every_config_is_chosen_but_batch_invariance_keeps_one_for_each_width(cache):
    problems = [
        replace(PROBLEM, tokens=tokens, dim=dim, dim_v=dim, cache=cache)
        for tokens, dim in product((16, 512, 16384), (64, 128))
    ]
    entries = variants.entries(SM100, BF16, cache, native=True)
    specs = {variants.derive(SM100, x, BF16, BF16, cache=cache) for x in entries}
    assert {choose(x, NATIVE).spec for x in problems} == specs
    invariant = {choose(x, replace(NATIVE, batch_invariant=True)).spec for x in problems}
    assert invariant == {spec for spec in specs if spec.tile_rows == 256}


def test_every_variant_fits_both_memories_with_its_resident_ctas():
    prefix = functor(prefix_lm, MASK_MOD, prefix=Kind(DataType.s32, 1))
    masks = {}, {"masked": True}, {"mask_mod": functor(causal, MASK_MOD)}, {"mask_mod": prefix}
    scores = None, functor(soft_cap, SCORE_MOD, cap=Kind(DataType.f32))
    for cache, mask, score in product((None, BF16, E4M3), masks, scores):
        for entry in variants.entries(SM100, BF16, cache, native=True):
            features = Features(score_mod=score, **mask)
            spec = variants.derive(SM100, entry, BF16, BF16, features, cache=cache)
            ctas = spec.roles.resident_ctas
            assert ctas * (spec.shared.nbytes + 1024) <= 228 * 1024
            assert 0 < ctas * spec.tmem.allocated_columns <= 512


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": 3}, "bytes, but sm100 allows 232,448"),
        ({"warpgroups": 1}, "bytes, but half of an SM allows 115,712"),
        ({"warpgroups": 3}, "warpgroups is 3"),
        ({"warpgroups": 1, "cache": E4M3}, "warpgroups is 1"),
        ({"block_keys": 96}, "block_keys is 96"),
        ({"dim_v": 256}, "dim_v is 256"),
        ({"dtype": E4M3}, "it must be bf16 or fp16"),
        ({"arch": "sm120"}, "needs tcgen05, which sm120 lacks"),
    ],
)
def test_a_spec_refuses_what_cannot_run(changes, message):
    with pytest.raises(cutegen.CutegenError, match=message):
        replace(choose(PROBLEM, NATIVE).spec, **changes)
