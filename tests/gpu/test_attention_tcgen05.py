"""The barrier protocol of sm100's opt-in prefill schedule.

Its results are checked by attention's other tests that are marked `native`.
"""

from functools import partial

import heads
import pytest
import torch
from blackwell import mutation
from operands import E4M3, same_bits
from pages import batch

import cutegen

pytestmark = pytest.mark.gpu

each_source = pytest.mark.parametrize("source", ["contiguous", "masked", "paged", "upcast"])


@pytest.fixture(autouse=True)
def one_cta():
    """One CTA takes all tiles. Batch invariance keeps short requests from the decode kernel."""
    with cutegen.override(sm_count=1, batch_invariant=True):
        yield


def checked_call(source, dim=64):
    """Return a call that wraps every pipeline, and its result, which has been compared with fp64.

    The first keys are the largest, so O is rescaled. NaN follows the last key.
    """
    inputs = batch([130, 70, 9], [600, 200, 70], group=2, kv_heads=1, dim=dim)
    inputs.k[:100] *= 6
    if source in ("paged", "upcast"):
        cache = E4M3 if source == "upcast" else heads.BF16
        inputs = inputs._replace(k=inputs.k.to(cache), v=inputs.v.to(cache))
        return partial(cutegen.paged_attention, **inputs.arguments()), inputs.check()
    k, v = (torch.cat([x, torch.full_like(x[:128], torch.nan)]) for x in (inputs.k, inputs.v))
    options = {
        "cu_seqlens_q": heads.bounds_of(inputs.q_lengths),
        "cu_seqlens_k": heads.bounds_of(inputs.k_lengths),
        "mask": torch.rand(130, 600, device="cuda") < 0.7 if source == "masked" else None,
        "causal": True,
    }
    expected = heads.check(inputs.q, k, v, **options)
    return partial(cutegen.attention, inputs.q, k, v, **options), expected


@pytest.mark.native("sm100", only=True, when=lambda x: x.native == "late")  # it tries both modes
@pytest.mark.usefixtures("each_tile_height")
@each_source
def test_every_wait_and_commit_is_needed(source, native):
    call, expected = checked_call(source)

    def check():
        assert same_bits(call(out=torch.full_like(expected, torch.nan)), expected)

    mutation.require_every_wait(native, check)
    sites = {site for kernel in native.launched for site in kernel.sites}
    assert sum(site.form.startswith("tcgen05.commit") for site in sites) == 5


@pytest.mark.native("sm100", only=True)
@pytest.mark.usefixtures("each_tile_height")
@each_source
def test_the_debug_build_gives_the_same_bits(source):
    call, expected = checked_call(source, dim=128)
    with cutegen.override(debug=True):
        assert same_bits(call(), expected)
