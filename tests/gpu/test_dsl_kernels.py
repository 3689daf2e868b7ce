"""What only the CuTe DSL kernels promise. They share their twins' result tests by `also_in_dsl`."""

import pytest
from checkout import ROOT
from heads import padded
from operands import random, same_bits
from promises import kernels_launched
from weights import experts_of, moe_inputs

import cutegen
from cutegen.core import dsl
from cutegen.runtime import dsl_compiler

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_the_dsls_target(target):
    if target.name != dsl.TARGET:
        pytest.skip(f"the DSL has kernels for {dsl.TARGET} only")


def gemm():
    return cutegen.blockwise_gemm, random(300, 584, 656), {}


def attention():
    return cutegen.attention, padded(2, 300, 400), {"causal": True}


def experts():
    x, gates, ids = moe_inputs(150)
    return cutegen.fused_moe, (x, cutegen.pack_experts(*experts_of()), gates, ids), {}


each_family = pytest.mark.parametrize("make", [gemm, attention, experts])


@each_family
def test_the_launches_are_dsl_kernels(make):
    op, arguments, options = make()
    with cutegen.override(language="dsl"):
        names = kernels_launched(lambda: op(*arguments, **options))
    multiplying = [name for name in names if not name.startswith("moe_")]
    assert multiplying and all("_dsl" in name for name in multiplying)


@each_family
def test_a_debug_kernel_gives_the_same_bits(make):
    op, arguments, options = make()
    with cutegen.override(language="dsl"):
        expected = op(*arguments, **options)
        with cutegen.override(debug=True):
            assert same_bits(op(*arguments, **options), expected)


@pytest.mark.skipif(not dsl_compiler._installed(), reason="needs nvidia-cutlass-dsl")
@pytest.mark.parametrize("file", sorted(ROOT.glob("generated/dsl/*.py")), ids=lambda x: x.stem)
def test_a_sample_runs_by_itself(python, file):
    result = python(file)
    assert result.returncode == 0, result.stderr
    assert "the largest error is" in result.stdout
