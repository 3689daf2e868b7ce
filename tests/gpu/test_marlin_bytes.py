"""The Marlin ops with 8-bit activations."""

from functools import partial

import pytest
import torch
import weights
from late_writer import write_late
from operands import E4M3, same_bits
from promises import assert_traceable
from weights import moe_inputs

import cutegen
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.problem import MarlinVariant
from cutegen.emitters.marlin.variants import INT4, entries

pytestmark = pytest.mark.gpu

INT8, RANGES = torch.int8, {torch.int8: 127, E4M3: 448}
INT4S = ["int4g128", "int4g32zint", "int4g64", "int4channelzint"]
PAIRS = [*((name, kind) for name in INT4S for kind in RANGES), ("mxfp4", E4M3)]
both_types = pytest.mark.parametrize("kind", RANGES, ids=str)


def layouts(arch, routing="dense"):
    return entries(arch, INT4, MarlinVariant(routing, activation_dtype=DataType.e4m3))


def tallest(arch):
    return max(layouts(arch), key=lambda layout: layout.config.widths[-1])


def rounded(x, kind):
    """Each token as the kernels see it."""
    x = x.float()
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-4) / x.new_tensor([RANGES[kind]])
    codes = (x / scale).round() if kind == INT8 else (x / scale).clamp(-448, 448).to(kind)
    return codes.double() * scale


def check_exact(weight, m, kind):
    """A token's largest value makes its scale a power of two, and meets a small weight."""
    x = torch.randint(-2, 3, (m, weight.shape[1]), device="cuda").float()
    x[:, 3] = RANGES[kind] if kind == INT8 else 7
    x = (x * 2.0 ** torch.randint(-3, 3, (m, 1), device="cuda")).bfloat16()
    result = cutegen.marlin_gemm(x, cutegen.pack_weight(weight), activation_dtype=kind)
    assert torch.equal(result, (x.double() @ weight.dequantize().double().T).bfloat16()), m


@pytest.mark.parametrize(("name", "kind"), PAIRS, ids=str)
def test_each_format_is_exact(force_marlin, target, name, kind):
    force_marlin(tallest(target))
    check_exact(weights.exact(name, 328, 1000), 240, kind)


def test_mxfp4_is_exact_over_28_binades_of_scales(force_marlin, target):
    force_marlin(tallest(target))
    weight = weights.exact("mxfp4", 64, 256)
    steps = torch.arange(weight.scales.numel(), device="cuda").view_as(weight.scales) % 29
    weight.scales.copy_(140 - steps)
    x = 7 * torch.eye(256, dtype=torch.bfloat16, device="cuda")
    result = cutegen.marlin_gemm(x, cutegen.pack_weight(weight), activation_dtype=E4M3)
    assert torch.equal(result.float(), 7 * weight.dequantize().T)


@both_types
@pytest.mark.layouts.with_args(layouts)
def test_each_layout_and_width_is_exact(force_marlin, target, layout, kind):
    for splits in (1, 4) if weights.splits_k(target, layout) else (1,):
        force_marlin(layout, splits)
        for m in (1, *layout.config.widths, 300):
            check_exact(weights.exact("int4g128", 264, 1024), m, kind)


@pytest.mark.parametrize("name", ["mxfp4", "int4g32", "int4g64zint"])
@pytest.mark.layouts.with_args(layouts)
def test_groups_within_a_block_are_exact_in_each_layout_and_width(force_marlin, layout, name):
    force_marlin(layout)
    for k in (128, 1152):
        for m in (*layout.config.widths, 300):
            check_exact(weights.exact(name, 264, k), m, E4M3)


@both_types
def test_shards_odd_widths_and_activation_order(kind):
    whole = weights.exact("int4g128", 100, 1024)
    for weight in (
        whole.shard(1, 72, 400),
        whole.shard(1, 0, 77),
        weights.ordered("int4g128", 100, 1024),
    ):
        check_exact(weight, 9, kind)


@both_types
def test_random_tokens_lose_only_their_own_rounding(kind):
    weight, x = weights.normal("int4", 512, 4096), torch.randn(33, 4096, device="cuda").half()
    x[5], bias = 0, torch.randn(512, device="cuda")
    result = cutegen.marlin_gemm(x, cutegen.pack_weight(weight), bias=bias, activation_dtype=kind)
    expected = rounded(x, kind) @ weight.dequantize().double().T + bias
    assert (result - expected).norm() <= 1e-3 * expected.norm()


@both_types
@pytest.mark.parametrize("tokens", [1, 700])
def test_the_layer_quantizes_ahead_of_both_gemms(kind, tokens):
    layer, (x, gates, ids) = weights.experts_of(), moe_inputs(tokens)
    result = cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids, activation_dtype=kind)
    exact, quantized = (
        weights.layer(rounded(x, kind), layer, gates, ids, torch.float64, between=step)
        for step in (None, lambda rows: rounded(rows, kind))
    )
    assert (result - exact).norm() <= 1.2 * (quantized - exact).norm()


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_layer_of_many_experts_with_a_few_rows_each(format):
    layer, (x, gates, ids) = weights.experts_of(format, 256), moe_inputs(128, 256, top_k=6)
    result = cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids, activation_dtype=E4M3)
    exact, quantized = (
        weights.layer(rounded(x, E4M3), layer, gates, ids, torch.float64, between=step)
        for step in (None, lambda rows: rounded(rows, E4M3))
    )
    assert (result - exact).norm() <= 1.2 * (quantized - exact).norm()


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_the_layer_waits_for_each_of_its_inputs(tokens):
    """Both GEMMs read their routing and weights before their PDL waits."""
    packed, (x, gates, ids) = cutegen.pack_experts(*weights.experts_of()), moe_inputs(tokens)
    layer = partial(cutegen.fused_moe, x, packed, gates, ids, activation_dtype=E4M3)
    expected = layer()
    for tensor in (x, gates, ids, *(t for t in packed.state_dict().values() if t.is_cuda)):
        source = tensor.clone()
        weights.poison_free_memory()
        write_late(tensor.zero_(), source)
        assert same_bits(layer(), expected)


@pytest.mark.layouts.with_args(partial(layouts, routing="sorted"))
def test_routed_rows_take_their_own_tokens_scale(force_marlin, layout):
    force_marlin(layout)
    block_size = min(layout.config.widths[-1], 128)
    weight, (x, gates, ids) = weights.experts_of()[0], moe_inputs(5 * block_size)
    x *= torch.rand(len(x), 1, device="cuda")
    result = cutegen.marlin_moe_gemm(
        x, cutegen.pack_weight(weight), *cutegen.moe_align(ids, 8, block_size),
        block_size=block_size, top_k=2, topk_weights=gates, activation_dtype=INT8,
    )  # fmt: skip
    expected = torch.einsum("tk,tsnk->tsn", rounded(x, INT8), weight.dequantize().double()[ids])
    expected = (expected * gates[..., None]).flatten(0, 1)
    assert (result - expected).norm() <= 2.5e-3 * expected.norm()


def test_stream_order_opcheck_and_torch_compile():
    packed, x = cutegen.pack_weight(weights.normal("int4", 512, 512)), moe_inputs(40)[0]

    def model(x):
        return cutegen.marlin_gemm(x, packed, activation_dtype=INT8)

    expected, source = model(x), x.clone()
    weights.poison_free_memory()
    write_late(x.zero_(), source)
    assert same_bits(model(x), expected)
    assert_traceable(model, x, ops=1)


@both_types
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_gives_nan_and_leaves_the_others_alone(kind, value):
    packed = cutegen.pack_weight(weights.exact("int4g128", 264, 1024))
    x = torch.randn(4, 1024, device="cuda").bfloat16()
    expected = cutegen.marlin_gemm(x, packed, activation_dtype=kind)
    x[1, 777] = value
    got = cutegen.marlin_gemm(x, packed, activation_dtype=kind)
    assert got[1].isnan().all()
    assert same_bits(got[[0, 2, 3]], expected[[0, 2, 3]])
