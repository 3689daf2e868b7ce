"""cutegen.generator"""

import planned_calls
import pytest
import torch
from tracing import meta, on_meta

import cutegen
from cutegen import generator
from cutegen.jit import kernels
from cutegen.ops import _observe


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


@pytest.mark.parametrize("arch", ["sm90", "sm89"])
def test_a_range_gives_each_call_the_needs_and_outputs_that_it_has_alone(arch):
    def described(results):
        results = results if isinstance(results, tuple) else (results,)
        return [x if x is None else (x.shape, x.dtype, x.numel() and x.stride()) for x in results]

    counts = [40, 41, 42, 0, 700, 1, 690, 43]
    for named in zip(*map(planned_calls.calls, counts), strict=True):
        outputs = []

        def call(index):
            outputs.append(described(named[index][1]()))  # noqa: B023 (it is called at once)

        each = [generator.plan(call, index, arch=arch) for index in range(len(counts))]
        whole = generator.plan_range(call, range(len(counts)), arch=arch)
        assert whole.kernels == tuple(dict.fromkeys(x for needs in each for x in needs.kernels))
        assert whole.workspace_bytes == max(needs.workspace_bytes for needs in each)
        assert outputs[: len(counts)] == outputs[len(counts) :], named[0][0]


def test_a_range_makes_few_plans(monkeypatch):
    plans, plan_call = [], _observe.plan_call
    monkeypatch.setattr(
        _observe, "plan_call", lambda *x, **y: plans.append(0) or plan_call(*x, **y)
    )
    x, (b, b_scale) = meta(2000, 512), planned_calls.fp8(256, 512, block_rows=128)

    def call(tokens):
        out = meta(tokens, 256)  # its address is that of every other meta tensor
        assert cutegen.blockwise_gemm(*cutegen.quantize_fp8(x[:tokens]), b, b_scale, out=out) is out

    assert generator.plan_range(call, range(1, 2001), arch="sm90").workspace_bytes == 0
    assert len(plans) < 20


def test_a_range_notices_a_late_overlap_setting_or_error():
    x, weight = (
        meta(64, 256),
        cutegen.pack_weight(cutegen.quantize_weight(torch.ones(256, 256), "int4")),
    )
    other = meta(64, 256)

    def overlapping(tokens):
        cutegen.marlin_gemm(x[:tokens], weight, out=(x if tokens == 8 else other)[:tokens])

    def overriding(tokens):
        with cutegen.override(debug=tokens == 8):
            cutegen.marlin_gemm(x[:tokens], weight)

    def misshapen(tokens):
        cutegen.marlin_gemm(x[:tokens], weight, out=other[: min(tokens, 7)])

    assert generator.plan_range(overlapping, range(1, 9), arch="sm90").workspace_bytes == 8 * 512
    assert generator.plan_range(overriding, range(1, 9), arch="sm90").kernels[-1].endswith("debug")
    with pytest.raises(cutegen.ArgumentError, match=r"out has shape \[7, 256\]"):
        generator.plan_range(misshapen, range(1, 9), arch="sm90")


def test_a_layer_can_be_planned_with_its_weights_on_the_cpu():
    layer = cutegen.nn.BlockwiseLinear(cutegen.quantize_weight(torch.ones(256, 512), "fp8-block"))
    names = generator.plan(layer, meta(3, 7, 512), arch="sm120").kernels
    assert [name.partition("_sm120")[0] for name in names] == ["quantize_fp8", "blockwise_gemm"]


def test_planning_raises_the_ops_own_error():
    q = meta(1, 9, 4, 576)
    with pytest.raises(cutegen.ArgumentError, match="head dim is 576"):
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
