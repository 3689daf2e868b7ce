"""Wildcards skip most variants unmade, and still find every kernel that they match."""

import random
from fnmatch import fnmatchcase

import pytest

from cutegen.archs import ARCHS, SM90
from cutegen.core.dtypes import TYPES_16_BIT
from cutegen.emitters import catalog, names
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.marlin.spec import activation_dtypes


def blurred(name, draw):
    """A pattern that matches the name."""
    parts = list(name)
    for _ in range(draw.randrange(1, 5)):
        at = draw.randrange(len(name))
        parts[at] = draw.choice(["?", "*", f"[{name[at]}z]", "[!-]"])
    return "".join(parts)


@pytest.mark.parametrize("arch", ARCHS.values(), ids=ARCHS)
def test_any_marlin_kernel_is_found_by_its_name(arch):
    draw = random.Random(0)
    for _ in range(25):
        packing = draw.choice(marlin.packings())
        variant = draw.choice(marlin._call_variants())._replace(
            activation_dtype=draw.choice([None, *activation_dtypes(packing)])
        )
        spec = draw.choice(
            marlin.specs(arch, draw.choice(TYPES_16_BIT), packing, variant, draw.random() < 0.2)
        )
        assert catalog.named(spec.name) == spec


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_attention_patterns_find_what_a_full_search_finds(arch):
    draw, every = random.Random(0), list(attention.variants(ARCHS[arch]))
    for spec in draw.sample(every, 20):
        pattern = blurred(spec.name, draw)
        wanted = [x for x in every if fnmatchcase(x.name, pattern)]
        assert catalog.search(ARCHS[arch], pattern, everything=True) == wanted


def test_ignoring_sizes_never_rules_a_match_out():
    draw = random.Random(0)
    for spec in catalog.catalog(SM90) * 20:
        pattern = blurred(spec.name, draw)
        assert names.may_match(pattern, spec), pattern


@pytest.mark.parametrize("pattern", ["*nosuch*", "*int4g48*", "*silu*relu2*", "*_99stage*"])
def test_a_pattern_with_no_match_makes_few_specs(pattern):
    marlin.derive.cache_clear()
    assert catalog.search(SM90, pattern) == []
    assert marlin.derive.cache_info().misses < 4000
