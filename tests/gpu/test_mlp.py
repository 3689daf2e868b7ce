"""fused_mlp, quantized inputs of fused_moe, and GEMMs on constant weights."""

import operands
import pytest
import torch
import weights
from late_writer import write_late
from operands import E4M3, same_bits
from promises import assert_traceable, kernels_launched

import cutegen
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.problem import MarlinProblem

pytestmark = pytest.mark.gpu

HIDDEN = 512
# For each kind of W8A8: how its weights are quantized and packed, and how its input is quantized.
W8A8 = {
    "blocks": ({"format": "fp8-block"}, {"activation_dtype": E4M3}, {"block_scales": True}),
    "fp8": ({"format": "fp8", "group_size": None}, {"activation_dtype": E4M3}, {}),
    "int8": ({"format": "int8", "group_size": None}, {"activation_dtype": torch.int8}, {}),
    "static": (
        {"format": "fp8", "group_size": None},
        {"activation_dtype": E4M3, "activation_scales": (0.02, 0.05)},
        {},
    ),
}


def tokens_of(count):
    return torch.randn(count, HIDDEN, device="cuda").bfloat16()


def layer_of(inner, *experts, gated=True, **quantizing):
    shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
    matrices = [torch.randn(*experts, *x, device="cuda") * x[1] ** -0.5 for x in shapes]
    parts = [cutegen.quantize_weight(x, **quantizing) for x in matrices]
    return parts if gated else [None, *parts[1:]]


def expected_of(x, parts, activation="silu", biases=(0, 0, 0)):
    def project(index, rows):
        return parts[index] and rows @ parts[index].dequantize().double().T + biases[index]

    return project(2, weights.activate(activation, project(0, x.double()), project(1, x.double())))


def row_error(result, expected):
    return ((result - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def test_every_marlin_kernel_applies_the_gate(forced):
    parts, ranks = layer_of(1152, format="int4"), {}
    mlp = cutegen.pack_experts(*parts)

    def by_rank(problem, machine):
        if not problem.variant.gated:
            return None
        firsts = {x.spec: x for x in reversed(choose.ranked(problem, machine))}
        ranks["count"] = len(firsts)
        return list(firsts.values())[ranks["index"] % len(firsts)]

    for index in range(12):
        ranks["index"] = index
        forced(MarlinProblem, by_rank)
        for count in (3, 300):
            x = tokens_of(count)
            assert row_error(cutegen.fused_mlp(x, mlp), expected_of(x, parts)) < 0.012
    assert 1 < ranks["count"] <= 12


@pytest.mark.parametrize(
    ("quantizing", "packing", "bound"),
    [({"format": "int4", "group_size": 32}, {}, 0.012), *((*x[:2], 0.09) for x in W8A8.values())],
    ids=["int4", *W8A8],
)
def test_odd_sizes_and_biases(quantizing, packing, bound):
    parts = layer_of(352, **quantizing)
    biases = [torch.randn(n, device="cuda") for n in (352, 352, HIDDEN)]
    named = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
    mlp = cutegen.pack_experts(*parts, **named, **packing)
    assert cutegen.fused_mlp(tokens_of(0), mlp).shape == (0, HIDDEN)
    x = tokens_of(21)
    expected = expected_of(x, parts, biases=biases)
    assert cutegen.fused_mlp(x, mlp, out=x) is x and row_error(x, expected) < bound


@pytest.mark.parametrize("kind", ["blocks", "int8"])
def test_an_activation_without_a_gate(kind):
    parts, x = layer_of(2304, gated=False, **W8A8[kind][0]), tokens_of(9)
    result = cutegen.fused_mlp(x, cutegen.pack_experts(*parts, **W8A8[kind][1]), activation="relu2")
    assert row_error(result, expected_of(x, parts, "relu2")) < 0.09


def test_many_tokens_are_requantized_in_the_epilogue():
    parts, x = layer_of(4096, format="fp8-block"), tokens_of(2400)
    mlp = cutegen.pack_experts(*parts, activation_dtype=E4M3)
    kernels = cutegen.generator.plan(cutegen.fused_mlp, x, mlp).kernels
    assert [name.split("_sm")[0] for name in kernels] == [
        "quantize_fp8",
        "grouped_gemm",
        "blockwise_gemm",
    ]
    assert row_error(cutegen.fused_mlp(x, mlp), expected_of(x, parts)) < 0.09
    with cutegen.override(batch_invariant=True):
        assert same_bits(cutegen.fused_mlp(x, mlp)[7:8], cutegen.fused_mlp(x[7:8], mlp))


@pytest.mark.parametrize("kind", W8A8)
def test_a_quantized_input_gives_the_same_bits(kind):
    quantizing, packing, options = W8A8[kind]
    options = {"out_dtype": packing["activation_dtype"], **options}
    if kind == "static":
        options["static_scale"] = torch.tensor([0.02], device="cuda")
    mlp, experts = (
        cutegen.pack_experts(*layer_of(256, *e, **quantizing), **packing) for e in ((), (8,))
    )
    for count in (3, 900):  # the FP8 layer gathers few tokens, and scatters many
        x, norm = tokens_of(count), tokens_of(1)[0]
        y, (codes, scale) = cutegen.rms_norm(x, norm), cutegen.rms_norm(x, norm, **options)
        assert same_bits(cutegen.fused_mlp(codes, mlp, x_scale=scale), cutegen.fused_mlp(y, mlp))
        routes = experts, *weights.routes(count, 8, 2)
        for on_input in {False, kind != "static"}:
            both = (
                cutegen.fused_moe(values, *routes, router_weight_on_input=on_input, x_scale=given)
                for values, given in ((codes, scale), (y, None))
            )
            assert same_bits(*both)


@pytest.mark.own_target
def test_an_fp8_layer_with_its_norm_and_router_takes_six_launches():
    experts = cutegen.pack_experts(*layer_of(256, 9, format="fp8-block"), activation_dtype=E4M3)
    router, norm, x = (
        cutegen.Router(tokens_of(8), 2, shared_experts=1),
        tokens_of(1)[0],
        tokens_of(2),
    )

    def layer(x):
        fp8 = {"out_dtype": E4M3, "block_scales": True}
        codes, scale, *routing = cutegen.rms_norm(x, norm, **fp8, router=router)
        return cutegen.fused_moe(codes, experts, *routing, x_scale=scale)

    assert len(kernels_launched(lambda: layer(x))) == 6


@pytest.mark.own_target
def test_it_is_traceable():
    marlin = cutegen.pack_experts(*layer_of(256, format="int4"))
    fp8 = cutegen.pack_experts(*layer_of(256, format="fp8-block"), activation_dtype=E4M3)

    def model(x):
        codes, scale = cutegen.quantize_fp8(cutegen.fused_mlp(x, marlin))
        return cutegen.fused_mlp(codes, fp8, x_scale=scale)

    assert_traceable(model, tokens_of(5), ops=3)


@pytest.mark.parametrize(("n", "k"), [(5120, 2048), (2048, 4096), (520, 144), (40000, 1024)])
def test_constant_weights_change_no_bit_and_activations_still_wait(n, k):
    packed = cutegen.pack_weight(weights.normal("int4", n, k))
    for m in (1, 40, 300):
        a, a_scale, b, b_scale = operands.random(m, n, k)
        calls = [
            (a, lambda a, s=a_scale, b=b, t=b_scale: cutegen.blockwise_gemm(a, s, b, t)),
            (a, lambda a, b=b: cutegen.scaled_gemm(a, 0.5, b, 0.25)),
            (a.bfloat16(), lambda x: cutegen.marlin_gemm(x, packed)),
        ]
        for x, call in calls:
            expected, stale = call(x), torch.zeros_like(x)
            with cutegen.override(constant_weights=True):
                assert same_bits(call(x), expected)
                write_late(stale, x)
                assert same_bits(call(stale), expected)
