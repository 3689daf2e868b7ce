"""The result tests of scaled_gemm and of W8A8 experts on sm120's block-scaled kernels.

The sizes suit the model. test_native_gemm.py has the blockwise GEMMs.
"""

import pytest
import torch
import weights
from blackwell import mutation
from gpu import test_expert_gemm as experts
from gpu import test_scaled as scaled
from operands import E4M3, scaled_exact, scaled_product

import cutegen
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm.problem import ScaledVariant
from cutegen.emitters.gemm.variants import entries
from cutegen.emitters.moe import choose
from cutegen.emitters.moe.problem import ExpertProblem

pytestmark = [pytest.mark.gpu, pytest.mark.native("sm120", only=True)]


def configs(arch):
    return [
        x for x in entries(arch, ScaledVariant(DataType.e4m3), native=True) if x.schedule.opt_in
    ]


@pytest.mark.layouts.with_args(configs)
def test_scaled_gemm_is_exact(force, layout):
    force(layout, 1)
    for sizes in [(1, 8, 16), (3, 576, 576), (83, 392, 400)]:
        scaled.check_in_frames(*sizes, E4M3)
    force(layout, 2)
    with cutegen.override(sm_count=5):
        scaled.check_in_frames(70, 520, 1168, E4M3)


@pytest.mark.layouts.with_args(lambda arch: configs(arch)[-1:])
def test_scaled_gemm_adds_its_bias_once_and_keeps_a_nan_in_its_token(force, layout):
    for splits in (1, 4):
        force(layout, splits)
        scaled.check_in_frames(37, 200, 1424, E4M3, torch.float16, has_bias=True)
    force(layout, 1)
    scaled.test_a_nan_reaches_the_results_of_its_token_only(E4M3, {})


@pytest.mark.parametrize("pick", [min, max], ids=["small", "large"])
def test_an_expert_layer_matches_fp64(forced, pick):
    def tile(problem, machine):
        choices = (x for x in choose.ranked(problem, machine) if x.spec.opt_in)
        return pick(choices, key=lambda choice: choice.spec.tile_m)

    forced(ExpertProblem, tile)
    layer = experts.layer_of(E4M3, 4, hidden=203, inner=137)
    for tokens in (1, 110):
        x = torch.randn(tokens, 203, device="cuda").bfloat16()
        gates, ids = weights.routes(tokens, 4, 2)
        weights.poison_free_memory()
        result = cutegen.fused_moe(x, experts.pack(E4M3, layer), gates, ids)
        experts.check(result, E4M3, x, layer, gates, ids)


@pytest.mark.native("sm120", only=True, when=lambda x: x.native == "late")
@pytest.mark.layouts.with_args(lambda arch: configs(arch)[-1:])
def test_every_wait_of_scaled_gemm_is_needed(force, native, layout):
    """Each CTA takes more tiles than the work queue holds, and more K blocks than it has stages."""
    inputs = scaled_exact(70, 384, 512, E4M3)
    expected = scaled_product(*inputs).bfloat16()

    def check():
        result = cutegen.scaled_gemm(*inputs, out=torch.full_like(expected, torch.nan))
        assert torch.equal(result, expected)

    force(layout, 1)
    with cutegen.override(sm_count=2):
        mutation.require_every_wait(native, check)
