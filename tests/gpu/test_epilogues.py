"""A user's epilogue in the dense GEMMs, and a user's activation for experts."""

import re
from functools import partial

import pytest
import torch
import weights
from checkout import ROOT
from gpu import test_expert_gemm as row_major
from late_writer import write_late
from operands import (
    E4M3,
    exact,
    frame_is_intact,
    framed,
    product,
    random,
    same_bits,
    scaled_exact,
    scaled_product,
)
from promises import assert_traceable
from torch.nn import functional

import cutegen
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.problem import ScaledVariant
from cutegen.emitters.marlin import variants as marlin_variants
from examples import epilogue as example

pytestmark = pytest.mark.gpu

BF16, FP16, FP32, INT8 = torch.bfloat16, torch.float16, torch.float32, torch.int8


def one_of_each(entries):
    """Return a config of each schedule for each number of sub-tiles, which the epilogues follow."""

    def kind(entry):
        config = vars(entry.config)
        sub_tile_n = config.get("sub_tile_n", 128)
        return entry.schedule, config.get("sub_tiles") or config["tile_n"] // sub_tile_n > 1

    return list({kind(entry): entry for entry in reversed(entries)}.values())


def everything(value, row, column, *, residual, row_scale, column_scale, shift):
    """Exact on small integers. It is not linear, so it must see the whole sum."""
    scaled = value.clamp(min=-3) * row_scale[row] * column_scale[column]
    return scaled + residual[row, column] + (row - 2 * column + shift) % 5


def gelu_and_residual(value, row, column, *, residual):
    return functional.gelu(value) + residual[row, column]


def applied(epilogue, values, **args):
    rows, columns = (torch.arange(size, device="cuda") for size in values.shape)
    return epilogue(values, rows[:, None], columns, **args)


def integers(most, *shape, dtype=BF16):
    return torch.randint(-most, most + 1, shape, device="cuda").to(dtype)


def check_exact(gemm, expected, dtype=BF16):
    """Each tensor has NaN all around it. The residual is another tensor, and then out itself."""
    m, n = expected.shape
    bias, residual = integers(9, n), integers(64, m, n, dtype=dtype)
    args = {
        "residual": framed(residual)[0],
        "row_scale": framed(2 ** integers(1, m, 1, dtype=FP32))[0][:, 0],
        "column_scale": framed(integers(1, 1, n, dtype=FP16))[0][0],
        "shift": -m,
    }
    expected = applied(everything, expected + bias.double(), **args).to(dtype)
    for in_place in (False, True):
        out, buffer = framed(residual if in_place else residual * torch.nan)
        given = args | {"residual": out} if in_place else args
        gemm(bias=bias, out=out, epilogue=everything, epilogue_args=given)
        assert torch.equal(out, expected) and frame_is_intact(buffer), (m, n, in_place)


def splits_of(layout):
    return (None,) if "Persistent" in layout.schedule.__name__ else (1, 4)


@pytest.mark.layouts.with_args(lambda arch: one_of_each(variants.entries(arch)))
@pytest.mark.also_in_dsl(when=lambda x: x.layout.schedule is PersistentSpec)
def test_blockwise_gemm_is_exact_in_every_schedule(force, layout):
    for splits in splits_of(layout):
        force(layout, splits)
        for m, n, k in [(1, 8, 1024), (147, 328, 1168)]:
            operands = exact(m, n, k)
            check_exact(partial(cutegen.blockwise_gemm, *operands), product(*operands))


@pytest.mark.parametrize("operand", [E4M3, INT8], ids=str)
@pytest.mark.layouts.with_args(
    lambda arch: one_of_each(variants.entries(arch, ScaledVariant(DataType.e4m3)))
)
def test_scaled_gemm_is_exact_in_every_schedule(force, layout, operand):
    for splits in splits_of(layout):
        force(layout, splits)
        operands = scaled_exact(147, 328, 1168, operand)
        check_exact(partial(cutegen.scaled_gemm, *operands), scaled_product(*operands), FP32)


@pytest.mark.layouts.with_args(lambda arch: one_of_each(marlin_variants.entries(arch)))
def test_marlin_gemm_is_exact_in_every_schedule(force_marlin, target, layout):
    for splits in (1, 4) if weights.splits_k(target, layout) else (1,):
        force_marlin(layout, splits)
        for m, n, k in [(1, 8, 1024), (299, 328, 1024), (37, 203, 1024)]:
            weight, x = weights.exact("int4g128", n, k), integers(2, m, k)
            gemm = partial(cutegen.marlin_gemm, x, cutegen.pack_weight(weight))
            check_exact(gemm, x.double() @ weight.dequantize().double().T)


@pytest.mark.parametrize("activation_dtype", [None, INT8], ids=str)
def test_marlin_gemm_with_act_order_matches_its_own_plain_result(activation_dtype):
    groups = weights.shuffled_groups(512, group=128)
    packed = cutegen.pack_weight(weights.exact("int4g128", 200, 512, g_idx=groups))
    x, residual = (torch.randn(70, size, device="cuda").half() / 16 for size in (512, 200))
    gemm = partial(cutegen.marlin_gemm, x, packed, activation_dtype=activation_dtype)
    expected = applied(gelu_and_residual, gemm().double(), residual=residual)
    result = gemm(epilogue=gelu_and_residual, epilogue_args={"residual": residual})
    torch.testing.assert_close(result.double(), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.also_in_dsl
def test_gelu_and_a_residual_match_fp64(m):
    operands, residual = random(m, 264, 512), torch.randn(m, 264, device="cuda").to(BF16)
    gemm = partial(cutegen.blockwise_gemm, *operands)
    result = gemm(epilogue=gelu_and_residual, epilogue_args={"residual": residual})
    expected = applied(gelu_and_residual, product(*operands), residual=residual)
    weights.assert_as_good_as_torch(result, functional.gelu(gemm()) + residual, expected)


@pytest.mark.also_in_dsl
def test_the_math_functions_match_fp64():
    def function(x, row, column, *, scale):
        x = x / scale
        waves = torch.sin(x) + torch.cos(row * 7.0) + torch.tanh(x) + torch.erf(x) + x.sigmoid()
        powers = torch.exp(-x.abs()) + torch.log(1 + x * x) + x.abs() ** 0.3 + (row + 1).rsqrt()
        return waves + powers + (column - 20) // (row - 4 | 1) + (column * 49 / 49).floor()

    operands = exact(16, 64, 128)
    args = {"scale": torch.tensor(16.0, device="cuda")}
    result = cutegen.blockwise_gemm(
        *operands, out_dtype=FP32, epilogue=function, epilogue_args=args
    )
    expected = applied(function, product(*operands), **args)
    torch.testing.assert_close(result.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.also_in_dsl
def test_loads_stay_inside_their_tensors():
    def function(value, row, column, *, table, ids, flags):
        return torch.where(flags[row], table[ids[row], column * 3 - 70], value)

    operands, (table, _) = exact(6, 64, 128), framed(integers(9, 3, 20))
    ids = torch.tensor([-(2**31), -4, -1, 2, 3, 2**31 - 1], device="cuda")
    args = {"table": table, "ids": ids, "flags": torch.ones(2, dtype=torch.bool, device="cuda")}
    result = cutegen.blockwise_gemm(*operands, epilogue=function, epilogue_args=args)
    columns = (torch.arange(64, device="cuda") * 3 - 70).clamp(-20, 19)
    assert torch.equal(result, table[ids.clamp(-3, 2)][:, columns])


def test_an_epilogue_may_read_other_elements_of_out():
    def add_transposed(value, row, column, *, residual):
        return value + residual[column, row]

    operands, out = exact(264, 264, 128), integers(64, 264, 264)
    expected = (product(*operands) + out.T).to(BF16)
    cutegen.blockwise_gemm(
        *operands, out=out, epilogue=add_transposed, epilogue_args={"residual": out}
    )
    assert torch.equal(out, expected)


@pytest.mark.parametrize("shape", [(0, 8, 16), (3, 0, 16), (3, 8, 0)], ids=str)
def test_empty_problems(shape):
    (m, n, _), operands = shape, exact(*shape)
    bias, args = integers(3, n), {"residual": integers(9, m, n)}
    options = {"bias": bias, "epilogue": gelu_and_residual, "epilogue_args": args}
    expected = applied(gelu_and_residual, bias.double().expand(m, n), **args).to(BF16)
    torch.testing.assert_close(cutegen.blockwise_gemm(*operands, **options), expected)
    torch.testing.assert_close(
        cutegen.scaled_gemm(operands[0], 2, operands[2], 2, **options), expected
    )


def clamped_glu(gate, up, *, limit, slope):
    return torch.tanh(gate.clamp(max=limit) * slope[0]) * (up + 1)


def experts_of(kind, gated=True):
    """Return a layer's weights and its packed experts, whose intermediate size needs padding."""
    if kind in ("int4", "fp8-block"):
        layer = weights.experts_of(kind, hidden=256, inner=203 if kind == "int4" else 200)
        pack = partial(cutegen.pack_experts, activation_dtype=None if kind == "int4" else E4M3)
    else:
        layer = row_major.layer_of(kind, hidden=256, inner=200)
        pack = lambda *layer: row_major.pack(kind, layer)  # noqa: E731
    layer = layer if gated else [None, *layer[1:]]
    return layer, pack(*layer)


each_kind = pytest.mark.parametrize("kind", ["int4", "fp8-block", BF16, E4M3, INT8], ids=str)


@each_kind
@pytest.mark.parametrize("tokens", [3, 400])  # FP8 block scales take the grouped GEMM for many
@pytest.mark.also_in_dsl(when=lambda x: x.kind == "int4")
def test_an_activation_matches_fp64(kind, tokens):
    (layer, experts), (x, gates, ids) = experts_of(kind), weights.moe_inputs(tokens, hidden=256)
    args = {"limit": 0.75, "slope": torch.tensor([1.5], device="cuda")}
    result = cutegen.fused_moe(x, experts, gates, ids, activation=clamped_glu, activation_args=args)
    run = partial(weights.layer, x, layer, gates, ids, activation=partial(clamped_glu, **args))
    expected = run(torch.float64)
    if kind in ("int4", BF16):
        weights.assert_as_good_as_torch(result, run(BF16), expected)
    else:  # both GEMMs' inputs are rounded to 8 bits
        assert (result - expected).norm() <= (0.03 if kind == INT8 else 0.06) * expected.norm()


@each_kind
@pytest.mark.parametrize("gated", [False, True])
def test_silu_as_a_function_gives_the_bits_of_the_built_in_one(kind, gated):
    (_, experts), (x, gates, ids) = experts_of(kind, gated), weights.moe_inputs(9, hidden=256)
    layer = partial(cutegen.fused_moe, x, experts, gates, ids)
    assert same_bits(layer(activation=functional.silu), layer(activation="silu"))


def test_padding_adds_nothing_under_an_activation_that_is_not_0_at_0():
    (layer, experts), (x, gates, ids) = experts_of(BF16, False), weights.moe_inputs(9, hidden=256)
    result = cutegen.fused_moe(x, experts, gates, ids, activation=torch.sigmoid)
    run = partial(weights.layer, x, layer, gates, ids, activation=torch.sigmoid)
    weights.assert_as_good_as_torch(result, run(BF16), run(torch.float64))


def calls(tokens=5):
    """Return each op as a function of the [tokens, 256] tensor that its own function loads from."""
    blockwise, scaled = exact(tokens, 256, 256), scaled_exact(tokens, 256, 256, INT8)
    packed = cutegen.pack_weight(weights.exact("int4g128", 256, 256))
    (_, experts), (x, gates, ids) = experts_of("int4"), weights.moe_inputs(tokens, hidden=256)

    def options(residual):
        return {"epilogue": gelu_and_residual, "epilogue_args": {"residual": residual}}

    def layer(values):
        args = {"limit": 0.75, "slope": values[0]}
        return cutegen.fused_moe(
            x, experts, gates, ids, activation=clamped_glu, activation_args=args
        )

    return {
        "blockwise_gemm": lambda r: cutegen.blockwise_gemm(*blockwise, **options(r)),
        "scaled_gemm": lambda r: cutegen.scaled_gemm(*scaled, **options(r)),
        "marlin_gemm": lambda r: cutegen.marlin_gemm(x, packed, **options(r)),
        "fused_moe": layer,
    }


each_op = pytest.mark.parametrize(
    "op", ["blockwise_gemm", "scaled_gemm", "marlin_gemm", "fused_moe"]
)


def residuals(count, tokens=5):
    return torch.randn(count, tokens, 256, device="cuda").to(BF16)


@each_op
@pytest.mark.own_target
def test_it_compiles_as_one_graph(op):
    assert_traceable(calls()[op], *residuals(1), ops=1)


@each_op
def test_a_graph_sees_new_values_in_the_functions_tensors(op):
    call, (residual, other), graph = calls()[op], residuals(2), torch.cuda.CUDAGraph()
    expected = call(other)
    with torch.cuda.graph(graph):
        result = call(residual)
    residual.copy_(other)
    graph.replay()
    assert same_bits(result, expected)


@each_op
@pytest.mark.parametrize("tokens", [5, 700])
def test_the_functions_tensors_may_come_from_a_predecessor_that_signals_early(op, tokens):
    call, (residual, other) = calls(tokens)[op], residuals(2, tokens)
    expected = call(other)
    write_late(residual, other)
    assert same_bits(call(residual), expected)


SERVE = """
import sys, torch, cutegen
from examples.epilogue import gelu_and_residual
weight = cutegen.pack_weight(cutegen.quantize_weight(torch.eye(128), "int4")).to(sys.argv[2])
x = torch.ones(40, 128, dtype=torch.bfloat16, device=sys.argv[2])
def call(m):
    args = {"residual": x[:m]}
    return cutegen.marlin_gemm(x[:m], weight, epilogue=gelu_and_residual, epilogue_args=args)
if sys.argv[2] == "cpu":
    needs = cutegen.generator.plan_range(call, range(1, 41), arch=sys.argv[3])
    cutegen.generator.build(needs.kernels, sys.argv[1])
else:
    cutegen.load(sys.argv[1])
    print(max(float((call(m) - 1.8413).abs().max()) for m in (1, 40)))
"""


@pytest.mark.own_target
def test_a_bundle_serves_an_epilogue_with_no_compiler(python, target, tmp_path):
    script, bundle = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + SERVE, tmp_path / "bundle"
    built = python("-c", script, bundle, "cpu", target.name, CUDA_VISIBLE_DEVICES="")
    assert built.returncode == 0, built.stderr
    done = python(
        "-c", script, bundle, "cuda", CUTEGEN_NO_JIT=1, CUTEGEN_CACHE_DIR=tmp_path / "empty"
    )
    assert done.returncode == 0 and float(done.stdout) < 0.02, done.stderr


def test_the_example(capsys):
    example.main()
    errors = re.findall(r": (\S+) from fp64", capsys.readouterr().out)
    assert len(errors) == 3 and all(float(error) < 4e-3 for error in errors)


def test_a_tensor_on_the_cpu_is_named():
    with pytest.raises(cutegen.ArgumentError, match=r"epilogue_args\['residual'\] is on cpu"):
        calls()["marlin_gemm"](torch.ones(5, 256))


@pytest.mark.own_target
def test_a_compiled_call_may_add_to_its_residual_in_place():
    operands, stream = exact(5, 256, 256), residuals(2)
    expected = stream.clone()

    def add(stream):
        residual = stream[1]
        options = {"epilogue": gelu_and_residual, "epilogue_args": {"residual": residual}}
        cutegen.blockwise_gemm(*operands, out=residual, **options)

    torch.compiler.reset()
    add(expected), torch.compile(add, fullgraph=True)(stream)
    assert same_bits(stream, expected)
