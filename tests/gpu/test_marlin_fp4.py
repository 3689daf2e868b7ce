"""MXFP4 and NVFP4 weights with FP8 or FP4 activations, on sm120's native kernels or without."""

import itertools
from functools import partial
from typing import NamedTuple

import pytest
import torch
import weights
from blackwell import mutation
from fp4 import FP4, GROUPS, as_fp4, rounded
from late_writer import write_late
from operands import E4M3, same_bits
from promises import assert_traceable
from weights import moe_inputs

import cutegen
from cutegen.emitters.marlin import choose
from cutegen.emitters.marlin.problem import MarlinProblem

pytestmark = pytest.mark.gpu

BF16, F16 = torch.bfloat16, torch.float16
each_format = pytest.mark.parametrize("format", GROUPS)
on_native = pytest.mark.native("sm120")


class Pair(NamedTuple):
    format: str
    kind: torch.dtype

    @property
    def config(self):
        return f"{self.format}-{'fp4' if self.kind == FP4 else 'fp8'}"


def pairs(arch):
    every = [Pair(format, kind) for format in GROUPS for kind in (FP4, E4M3)]
    return [x for x in every if arch.name == "sm120" or x != ("nvfp4", E4M3)]


each_pair = pytest.mark.layouts.with_args(pairs)


def tokens(m, k, dtype=BF16):
    """Return activations whose tokens, and whose groups of 16 columns, differ widely in size."""
    sizes = torch.randint(-4, 4, (m, -(-k // 16)), device="cuda").repeat_interleave(16, 1)[:, :k]
    sizes = sizes + torch.randint(-3, 3, (m, 1), device="cuda")
    return (torch.randn(m, k, device="cuda") * 2.0**sizes).to(dtype)


def assert_product(result, x, matrix, bias=0):
    """Allow each element its final rounding, and the error of a sum in a little less than fp32."""
    expected = x @ matrix.double().T + bias
    bound = expected.abs() * torch.finfo(result.dtype).eps / 2
    bound += x.abs() @ matrix.double().abs().T * 2.0**-20
    assert ((result - expected).abs() <= bound).all()


def check(weight, m, kind, k_offset=0):
    x = tokens(m, weight.shape[1])
    if kind == E4M3:  # Hopper's FP8 tensor cores keep few bits, so these products have few
        x = torch.randint_like(x, -2, 3)
        x[:, 3] = 7
    result = cutegen.marlin_gemm(x, cutegen.pack_weight(weight), activation_dtype=kind)
    assert_product(result, rounded(x, weight.format, kind, k_offset), weight.dequantize())


@pytest.fixture
def narrow(forced):
    """Keep a test to one kernel for each variant, since compiling takes most of its time."""
    forced(MarlinProblem, lambda *call: min(_preferred(*call), key=lambda x: x.spec.tile_m))


def _preferred(problem, machine):
    choices = choose.ranked(problem, machine)
    return [x for x in choices if x.spec.opt_in == choices[0].spec.opt_in]


def identity(format, k):
    codes = 2 * torch.eye(k, dtype=torch.uint8, device="cuda")
    ones = torch.ones(k, -(-k // GROUPS[format]), device="cuda")
    if format == "mxfp4":
        return cutegen.QuantizedWeight(format, codes, (127 * ones).byte(), None, 32)
    one = torch.ones((), device="cuda")
    return cutegen.QuantizedWeight(format, codes, ones.to(E4M3), None, 16, global_scale=one)


@on_native
@each_pair
def test_each_tile_gives_the_products_of_the_rounded_tokens(forced, layout):
    """Each kernel runs with whole tiles, and the first also with stream-K if it has that."""
    format, kind = layout
    weight, launches = weights.exact(format, 264, 520), []

    def next_launch(problem, machine):
        choices = _preferred(problem, machine)
        if not launches:
            split = [x for x in choices if x.launch.get("least_blocks")]
            launches.extend([*{x.spec: x for x in choices if x not in split}.values(), *split[:1]])
        if machine.native:
            assert launches[0].spec.opt_in and launches[0].spec.activation_dtype
        return launches[0]

    for count in itertools.count(1):
        forced(MarlinProblem, next_launch)
        check(weight, 75, kind)
        del launches[0]
        if not launches:
            assert count >= 3
            break


@on_native
@each_format
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_the_quantizer_rounds_to_nearest_even_over_the_whole_range(narrow, format, dtype):
    """An identity weight gives back the quantized tokens, which are exact in 16 bits."""
    info, x = torch.finfo(dtype), tokens(8, 160, dtype)
    x[0] = 0
    x[1] = torch.arange(160, device="cuda") % 8 * 0.25 + 0.25  # every tie of e2m1
    x[1, 4::16], x[1, 6::16], x[1, 7::16], x[1, 15::16] = -2.5, 3.5, -5, 6
    x[1, 12::16], x[1, 14::16] = 1.25, -1.75
    x[2] = (torch.rand(160, device="cuda") * 2 - 1).double() * info.max
    x[2, 9] = info.max
    x[3] = torch.randn(160, device="cuda") * (2.0**-21 if dtype == F16 else 2.0**-100)
    x[4, 50] = 30000  # an outlier, which makes some of NVFP4's other scales subnormal
    result = cutegen.marlin_gemm(
        x, cutegen.pack_weight(identity(format, 160)), activation_dtype=FP4
    )
    assert result.isfinite().all()
    assert torch.equal(result.double(), as_fp4(x, format))


@on_native
@each_pair
def test_every_scale_reaches_its_own_weights(narrow, layout):
    """One-hot tokens read each weight back. NVFP4's scales include the subnormal ones and 0."""
    format, kind = layout
    weight = weights.exact(format, 64, 128)
    steps = torch.arange(weight.scales.numel(), device="cuda").view_as(weight.scales)
    weight.scales.view(torch.uint8).copy_(140 - steps % 29 if format == "mxfp4" else steps % 127)
    value = 6 if kind == FP4 else 7
    x = value * torch.eye(128, dtype=BF16, device="cuda")
    result = cutegen.marlin_gemm(x, cutegen.pack_weight(weight), activation_dtype=kind)
    assert torch.equal(result, (value * weight.dequantize().T).bfloat16())


@on_native
@each_pair
def test_shards_odd_sizes_and_long_rows(narrow, layout):
    """A shard's activations are grouped as its weights are."""
    format, kind = layout
    whole = weights.exact(format, 100, 1200)
    check(whole, 3, kind)
    check(whole.shard(1, 72, 400), 9, kind, k_offset=72 % GROUPS[format])
    check(whole.shard(1, 0, 77), 1, kind)


@on_native
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@each_pair
def test_a_token_that_is_not_finite_spoils_only_its_row(narrow, layout, value):
    format, kind = layout
    packed, x = cutegen.pack_weight(weights.exact(format, 72, 256)), tokens(4, 256)
    expected = cutegen.marlin_gemm(x, packed, activation_dtype=kind)
    x[1, 177] = value
    weights.poison_free_memory()
    result = cutegen.marlin_gemm(x, packed, activation_dtype=kind)
    assert result[1].isnan().all()
    assert same_bits(result[[0, 2, 3]], expected[[0, 2, 3]])


@on_native
@each_format
def test_routed_rows_take_their_own_tokens_scales(narrow, format):
    weight, x = weights.exact(format, 3, 72, 256), tokens(20, 256)
    gates, ids = weights.routes(20, 3, 2)
    gates, bias = torch.exp2(gates.log2().round()), torch.randn(3, 72, device="cuda")
    result = cutegen.marlin_moe_gemm(
        x, cutegen.pack_weight(weight), *cutegen.moe_align(ids, 3, 16), block_size=16, top_k=2,
        topk_weights=gates, bias=bias, activation_dtype=FP4,
    )  # fmt: skip
    result = result.view(20, 2, 72) / gates[..., None].bfloat16()
    for expert, matrix in enumerate(weight.dequantize()):
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        assert_product(result[rows, slots], as_fp4(x[rows], format), matrix, bias[expert])


@on_native
@pytest.mark.parametrize("count", [1, 60])
@each_pair
def test_the_layer_quantizes_ahead_of_both_gemms(layout, count):
    format, kind = layout
    layer = weights.experts_of(format, experts=4, hidden=256, inner=160)
    x, (gates, ids) = torch.randn(count, 256, device="cuda").bfloat16(), weights.routes(count, 4, 2)
    result = cutegen.fused_moe(x, cutegen.pack_experts(*layer), gates, ids, activation_dtype=kind)
    unrounded, expected = (
        weights.layer(rounded(x, format, kind), layer, gates, ids, torch.float64, between=step)
        for step in (None, lambda rows: rounded(rows.bfloat16(), format, kind))
    )
    # A few intermediate values fall on the other side of a rounding boundary.
    assert (result - expected).norm() <= 0.3 * (unrounded - expected).norm()


@on_native
def test_a_tokens_bits_do_not_depend_on_its_batch():
    packed, x = cutegen.pack_weight(weights.normal("nvfp4", 264, 1024)), tokens(70, 1024)
    with cutegen.override(batch_invariant=True):
        many, one = (cutegen.marlin_gemm(rows, packed, activation_dtype=FP4) for rows in (x, x[:1]))
    assert same_bits(many[:1], one)


def test_stream_order_opcheck_and_torch_compile():
    packed, x = cutegen.pack_weight(weights.normal("nvfp4", 128, 512)), moe_inputs(8)[0]

    def model(x):
        return cutegen.marlin_gemm(x, packed, activation_dtype=FP4)

    expected, source = model(x), x.clone()
    weights.poison_free_memory()
    write_late(x.zero_(), source)
    assert same_bits(model(x), expected)
    assert_traceable(model, x, ops=1)


@pytest.mark.native("sm120", only=True, when=lambda x: x.native == "late")
@pytest.mark.parametrize("kind", [FP4, E4M3], ids=["fp4", "fp8"])
def test_every_wait_is_needed(narrow, native, kind):
    """Each CTA takes more tiles than the work queue holds, and more K blocks than it has stages."""
    weight, x = weights.exact("mxfp4", 512, 768), tokens(40, 768)
    gemm = partial(cutegen.marlin_gemm, x, cutegen.pack_weight(weight), activation_dtype=kind)
    values, matrix = rounded(x, "mxfp4", kind), weight.dequantize()

    def check_once():
        assert_product(gemm(out=x.new_full((40, 512), torch.nan)), values, matrix)

    with cutegen.override(sm_count=2, batch_invariant=True):
        mutation.require_every_wait(native, check_once)
