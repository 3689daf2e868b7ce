"""Schedules can share a target, and a kernel's name determines its source."""

import collections
import dataclasses
import itertools

import pytest

from cutegen import ArgumentError, UnsupportedError
from cutegen.archs import ARCHS, SM90
from cutegen.core import registry
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.render import emit
from cutegen.emitters import catalog
from cutegen.emitters.attention import choose as prefill
from cutegen.emitters.attention import configs as attention_configs
from cutegen.emitters.attention.problem import AttentionProblem
from cutegen.emitters.gemm import choose as gemm
from cutegen.emitters.gemm import configs as gemm_configs
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin import configs as marlin_configs
from cutegen.emitters.marlin import variants as marlin_variants
from cutegen.emitters.marlin.problem import MarlinProblem
from cutegen.emitters.marlin.spec import activation_dtypes

BF16 = DataType.bf16
GEMM = GemmProblem(48, 4096, 4096)
MARLIN = MarlinProblem(48, 4096, 4096, BF16, marlin_variants.INT4)
PREFILL = AttentionProblem(1, 512, 32, 8, 128, 128, BF16, BF16)


@pytest.mark.parametrize(
    ("chooser", "problem", "tables"),
    [
        (gemm, GEMM, gemm_configs.MMA),
        (marlin, MARLIN, marlin_configs.MMA),
        (prefill, PREFILL, attention_configs.PREFILL_MMA_TMA),
    ],
    ids=["gemm", "marlin", "prefill"],
)
def test_a_table_puts_a_second_schedule_beside_a_targets_own(monkeypatch, chooser, problem, tables):
    machine = Machine(SM90, SM90.sm_count)
    before = chooser.ranked(problem, machine)
    monkeypatch.setitem(tables, "sm90", tables["sm100"])
    after = chooser.ranked(problem, machine)
    added = [choice for choice in after if choice not in before]
    assert [choice for choice in after if choice in before] == before
    assert added
    assert not {type(x.spec) for x in added} & {type(x.spec) for x in before}


def test_a_family_with_no_table_is_unsupported_and_unlisted(monkeypatch):
    arch = ARCHS["sm86"]
    monkeypatch.delitem(marlin_configs.MMA, arch.name)
    with pytest.raises(UnsupportedError, match="marlin_gemm has no kernels for sm86; it supports"):
        marlin.ranked(MARLIN, Machine(arch, arch.sm_count))
    ops = {spec.op for spec in catalog.catalog(arch)}
    assert "marlin_gemm" not in ops
    assert "blockwise_gemm" in ops


def test_names_and_subjects_cannot_be_registered_twice():
    family = registry.FAMILIES["marlin"]
    with pytest.raises(ArgumentError, match="a family named 'marlin' is already registered"):
        registry.register(family)
    with pytest.raises(ArgumentError, match="the family 'marlin' already explains 'marlin'"):
        registry.register(dataclasses.replace(family, name="other"))


def ambiguous_names(specs):
    by_name = collections.defaultdict(set)
    for spec in specs:
        by_name[spec.name].add(spec)
    shared = {name: group for name, group in by_name.items() if len(group) > 1}
    return [name for name, group in shared.items() if len({emit(x).cuda for x in group}) > 1]


def marlin_specs(arch):
    """Yield Marlin's variants in the options that change its tiles. All of them would take minutes.

    A name spells out each other option, but not the widths, sub-tiles or resident CTAs.
    """
    variants = marlin_variants._call_variants()
    shaping = {(x.routing, bool(x.row_weight), x.gated): x for x in variants}.values()
    for packing, variant in itertools.product(marlin_variants.packings(), shaping):
        for tokens in (None, *activation_dtypes(packing)):
            yield from marlin_variants.specs(
                arch, BF16, packing, variant._replace(activation_dtype=tokens)
            )


@pytest.mark.parametrize("arch", ARCHS.values(), ids=list(ARCHS))
def test_variants_that_share_a_name_have_the_same_source(arch):
    """Bundles and tuning files find a kernel by its name, which omits some of the spec's fields."""
    others = [family for family in catalog.families(arch) if family.name != "marlin"]
    specs = [*marlin_specs(arch), *(spec for x in others for spec in x.variants(arch, "*"))]
    assert len(specs) > 3000
    assert ambiguous_names(specs) == []


def test_a_name_with_two_sources_is_noticed():
    spec = marlin_variants.samples(SM90)[1]
    fewer_widths = dataclasses.replace(spec, widths=spec.widths[1:])
    assert ambiguous_names([spec, fewer_widths]) == [spec.name]
