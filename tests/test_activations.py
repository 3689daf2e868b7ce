"""The names of the experts' activations, and their reference formulas."""

import pytest
import torch
import weights

from cutegen.archs import SM80, SM90
from cutegen.emitters import activations, catalog
from cutegen.ops._activations import activate


@pytest.mark.parametrize("limit", [0.125, 7, 7.5, 10.0, 9999.999])
def test_a_limit_survives_its_name(limit):
    assert activations.limit_of(activations.with_limit(limit)) == limit


@pytest.mark.parametrize(
    "name", ["swiglu", "swiglu0", "swiglu07", "swiglu7.0", "swiglu-1", "swiglu1e1", None]
)
def test_a_limit_has_one_spelling(name):
    assert not activations.is_known(name)


@pytest.mark.parametrize("arch", [SM80, SM90], ids=lambda arch: arch.name)
@pytest.mark.parametrize("start", ["marlin_gemm_*_int4g128_bf16_direct_*", "grouped_gemm_*"])
@pytest.mark.parametrize(
    ("stem", "functor"), [("swiglu", "ClampedSwiglu"), ("swiglustep", "SwigluStep")]
)
def test_a_kernel_with_any_limit_is_found_by_its_name(arch, start, stem, functor):
    spec = catalog.search(arch, f"{start}gated{stem}2p5")[0]
    assert spec.functor == f"{functor}<2500>"
    assert catalog.named(spec.name) == spec


@pytest.mark.parametrize("name", [*activations.ACTIVATIONS, "swiglu2.5", "swiglustep2.5"])
def test_the_formulas_agree_with_the_tests_own(name):
    gate, up = 20 * torch.randn(2, 1000, dtype=torch.float64)
    torch.testing.assert_close(activate(name, gate, up), weights.activate(name, gate, up))
