"""cutegen.generator"""

import planned_calls
import pytest
import torch
from tracing import meta, on_meta

import cutegen
from cutegen import generator
from cutegen.jit import kernels


@pytest.mark.parametrize("arch", ["sm90", "sm89"])
@pytest.mark.parametrize("tokens", [0, 5, 700])
def test_a_plan_names_the_kernels_that_the_call_launches(dry, arch, tokens):
    with cutegen.override(arch=arch, sm_count=100):
        for name, call in planned_calls.calls(tokens):
            del dry[:]
            needs = generator.plan(call.func, *call.args, **call.keywords)
            assert not dry, "planning launched a kernel"
            call()
            assert list(needs.kernels) == list(dict.fromkeys(spec.name for spec in dry)), name


def moe_call(tokens):
    routes = meta(tokens, 2, dtype=torch.float32), meta(tokens, 2, dtype=torch.int32)
    return cutegen.fused_moe(meta(tokens, 512), on_meta(planned_calls.experts("int4")), *routes)


def test_a_range_has_the_kernels_of_every_count_and_the_largest_workspace():
    each = [generator.plan(moe_call, tokens, arch="sm90") for tokens in range(1, 600, 13)]
    whole = generator.plan_range(moe_call, range(1, 600, 13), arch="sm90")
    assert set(whole.kernels) == {name for needs in each for name in needs.kernels}
    assert len(whole.kernels) > len(each[0].kernels)
    activations = 2 * 2 * 599 * (256 + 512)  # bytes, between the GEMMs and after them
    assert activations < whole.workspace_bytes == each[-1].workspace_bytes < 1.02 * activations


def test_a_layer_can_be_planned_with_its_weights_on_the_cpu():
    layer = cutegen.nn.BlockwiseLinear(cutegen.quantize_weight(torch.ones(256, 512), "fp8-block"))
    names = generator.plan(layer, meta(3, 7, 512), arch="sm120").kernels
    assert [name.partition("_sm120")[0] for name in names] == ["quantize_fp8", "blockwise_gemm"]


def test_planning_raises_the_ops_own_error():
    q = meta(1, 9, 4, 512)
    with pytest.raises(cutegen.ArgumentError, match="head dim is 512"):
        generator.plan(cutegen.attention, q, q, q)
    cache, table = meta(4, 16, 4, 129)[..., 1:], meta(1, 4, dtype=torch.int32)
    with pytest.raises(cutegen.ArgumentError, match="k_cache has strides"):
        generator.plan(cutegen.paged_attention, q[..., :128], cache, cache, table, table[:, 0])
    with pytest.raises(cutegen.ArgumentError, match="calls none of cutegen's ops"):
        generator.plan(torch.neg, q)
    with pytest.raises(cutegen.UnsupportedError, match="sm75"):
        generator.plan(cutegen.quantize_fp8, q, arch="sm75")


def test_planned_kernels_are_built_into_a_bundle_that_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_bundled", {})
    needs = generator.plan(cutegen.moe_align, meta(9, 2, dtype=torch.int32), 8, 16, arch="sm90")
    assert generator.build(needs.kernels, tmp_path) == cutegen.load(tmp_path) == ["moe_align_sm90"]
    assert next(tmp_path.glob("*.cu")).read_text() == generator.source("moe_align_sm90")


@pytest.mark.parametrize(
    ("names", "arch", "message"),
    [
        ([], None, "kernels is empty"),
        ("moe_align_sm90", None, "a list of kernel names"),
        (["nosuch_sm90"], None, "no kernel is named"),
        (["moe_align_sm90", "moe_align_sm80"], None, "for sm80, not for sm90"),
        (["moe_align_sm90"], "sm121", "for sm90, not for sm121"),
    ],
)
def test_building_refuses_before_it_writes(tmp_path, names, arch, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        generator.build(names, tmp_path / "bundle", arch=arch)
    assert not (tmp_path / "bundle").exists()
