"""A user's function on its way through the ops: checks, plans, torch.compile and bundles."""

import math
from functools import partial

import functors
import pytest
import torch
import weights
from operands import E4M3, exact
from torch.nn import functional

import cutegen
from cutegen import archs, generator
from cutegen.core import tracer
from cutegen.core.expr import EPILOGUE, has_function
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.problem import Epilogue
from cutegen.jit import build, kernels
from examples.epilogue import gelu_and_residual

BF16 = torch.bfloat16


def scale_and_add(value, row, column, *, residual, alpha=2.0):
    return alpha * value + residual[row, column]


def gemm(m=16, function=scale_and_add, args=None, **options):
    args = {"residual": torch.ones(m, 128)} if args is None else args
    operands = exact(m, 128, 256, device="cpu")
    return cutegen.blockwise_gemm(*operands, epilogue=function, epilogue_args=args, **options)


def layer(format, gated=True, tokens=3, **options):
    plain = torch.ones(2, 128, 128, dtype=BF16)
    weight = plain if format is None else cutegen.quantize_weight(plain, format)
    dtype = E4M3 if format == "fp8-block" else None
    experts = cutegen.pack_experts(
        weight if gated else None, weight, weight, activation_dtype=dtype
    )
    x, ids = torch.ones(tokens, 128, dtype=BF16), torch.zeros(tokens, 1, dtype=torch.int32)
    return cutegen.fused_moe(x, experts, torch.ones(tokens, 1), ids, **options)


def test_each_call_passes_its_own_tensors_and_numbers(dry):
    for rows, alpha in ((16, 0.5), (9, -3.0), (16, None)):
        residual = torch.ones(rows, 256)[:, :128]
        gemm(args={"residual": residual} | ({} if alpha is None else {"alpha": alpha}))
        given = {k.removeprefix("epilogue_arg_"): x for k, x in dry.launches[-1].items()}
        assert (given["residual"], given["residual_stride0"]) == (residual.data_ptr(), 256)
        assert (given["residual_size0"], given["alpha"]) == (rows, alpha or 2.0)
    assert len(set(dry)) == 1 and has_function(dry[0].name)


LIMIT = 1.0


def limited(value):
    return value.clamp(max=LIMIT)


class Limiter:
    limit = 1.0

    def apply(self, value):
        return value.clamp(max=self.limit)


def captures():
    """Return functions whose limit is 1, each with a way to make it 2."""
    limit, settings, limiter, other = 1.0, {"limit": 1.0}, Limiter(), Limiter()

    def assign():
        nonlocal limit
        limit = 2.0

    def by_default(value, limit=1.0):
        return value.clamp(max=limit)

    assign_global = partial(globals().update, LIMIT=2.0)
    return {
        "global": (limited, assign_global),
        "helper": (lambda value: limited(value), assign_global),
        "nested": (lambda value: next(value.clamp(max=LIMIT) for _ in "1"), assign_global),
        "closure": (lambda value: value.clamp(max=limit), assign),
        "item": (lambda x: x.clamp(max=settings["limit"]), partial(settings.update, limit=2.0)),
        "attribute": (lambda x: x.clamp(max=other.limit), partial(setattr, other, "limit", 2.0)),
        "method": (limiter.apply, partial(setattr, limiter, "limit", 2.0)),
        "default": (by_default, partial(setattr, by_default, "__defaults__", (2.0,))),
    }


@pytest.mark.parametrize("kind", captures())
def test_a_change_of_a_captured_value_is_never_ignored(dry, monkeypatch, kind):
    monkeypatch.setitem(globals(), "LIMIT", 1.0)
    (function, change), operands = captures()[kind], exact(16, 128, 256, device="cpu")

    def model():
        return cutegen.blockwise_gemm(*operands, epilogue=function)

    torch.compiler.reset()
    fixed = generator.epilogue(function)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    model(), compiled(), change(), model(), gemm(function=fixed, args={})
    with pytest.raises(cutegen.ArgumentError, match=r"py:\d+: a value that epilogue captures"):
        compiled()
    torch.compiler.reset()
    compiled()
    assert [spec == dry[0] for spec in dry] == [True, True, False, True, False]


def test_a_plain_function_that_captures_only_constants_is_traced_once(dry, monkeypatch):
    def function(value, *, alpha=1.0):
        return alpha * functional.gelu(limited(value)).to(torch.float32) * math.pi

    gemm(function=function, args={})
    function.__kwdefaults__["alpha"] = 3.0
    gemm(function=function, args={})
    monkeypatch.delattr(tracer, "trace")
    gemm(function=function, args={})
    assert [launch["epilogue_arg_alpha"] for launch in dry.launches] == [1.0, 3.0, 3.0]


RESIDUAL = {"residual": torch.ones(16, 128)}
REFUSED = {
    "must be a function": partial(gemm, function="gelu"),
    "must be a dict": partial(gemm, args=[1]),
    "takes residual, which epilogue_args does not give": partial(gemm, args={}),
    "has 'beta', which is not a keyword-only": partial(gemm, args=RESIDUAL | {"beta": 1}),
    "has 'residual', which is not": partial(gemm, function=None),
    r"\['alpha'\] is of type str": partial(gemm, args=RESIDUAL | {"alpha": "2"}),
    r"\['residual'\] is torch.float64": partial(gemm, args={"residual": torch.ones(2, 2).double()}),
    "must be a dense tensor": partial(gemm, args={"residual": torch.ones(2, 2).to_sparse()}),
    "gets 2 indices, but it has 1 dimensions": partial(gemm, args={"residual": torch.ones(2)}),
    "must have an element to load": partial(gemm, args={"residual": torch.ones(0, 128)}),
    "does not fit in 32 bits": partial(gemm, args=RESIDUAL | {"alpha": 2**31}),
    "must be finite": partial(gemm, args=RESIDUAL | {"alpha": math.inf}),
    "excludes an epilogue": partial(gemm, accumulate=True, out=torch.ones(16, 128)),
    r"must take \(value\) or": partial(gemm, function=generator.epilogue(lambda a, b: a), args={}),
    "packed without a gate": partial(layer, None, False, activation=lambda gate, up: up),
    "only a function takes it": partial(layer, None, activation_args={"limit": 1}),
    "must be finite where its inputs are 0": partial(layer, None, activation=torch.log),
    "must be 0": partial(layer, "int4", False, activation=torch.sigmoid),
    "whatever its tensors hold": partial(
        layer,
        "int4",
        False,
        activation=lambda x, *, t: x + t,
        activation_args={"t": torch.zeros(())},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_before_any_launch(dry, message):
    with pytest.raises(cutegen.ArgumentError, match=message):
        REFUSED[message]()
    assert not dry


def test_an_activations_value_at_0_is_checked_for_each_calls_numbers(dry):
    def shifted(gate, up, *, shift):
        return functional.silu(gate + shift) * (up + 1)

    layer("int4", activation=shifted, activation_args={"shift": 0.0})
    with pytest.raises(cutegen.ArgumentError, match="must be 0"):
        layer("int4", activation=shifted, activation_args={"shift": 0.5})


def test_out_is_written_through_a_copy_only_if_the_epilogue_reads_other_elements_of_it():
    out = torch.ones(128, 128, dtype=BF16)

    def workspace(function, residual):
        call = partial(gemm, 128, function, {"residual": residual}, out=out)
        with cutegen.override(batch_invariant=True):
            return generator.plan(call, arch="sm90").workspace_bytes

    assert workspace(scale_and_add, out) == 0
    assert workspace(scale_and_add, out.T) == out.nbytes
    assert workspace(lambda x, m, n, *, residual: x + residual[m, 0], out) == out.nbytes


@pytest.mark.parametrize("arch", archs.ARCHS)
def test_every_op_plans_its_function_into_one_kernel_on_every_target(arch):
    a, _, b, _ = exact(300, 128, 256, device="cpu")
    packed = cutegen.pack_weight(weights.exact("int4g128", 128, 256, device="cpu"))
    calls = [
        partial(gemm, function=functional.gelu, args={}),
        partial(cutegen.scaled_gemm, a, 1.0, b, 1.0, epilogue=functional.gelu),
        partial(cutegen.marlin_gemm, a.to(BF16), packed, epilogue=functional.gelu),
        *(partial(layer, x, activation=functional.gelu) for x in (None, "int4", "fp8-block")),
    ]
    for call in calls:
        (name,) = filter(has_function, generator.plan(call, arch=arch).kernels)
        assert generator.source(name).count("scalar::fast_erf") == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_takes_the_eager_calls_kernels(dry, dynamic):
    def times(factor):
        return lambda value, row, column, *, residual, alpha: value * factor + residual[row, alpha]

    def model(function, operands, residual):
        args = {"residual": residual, "alpha": residual.shape[0]}
        first = cutegen.blockwise_gemm(*operands, epilogue=function, epilogue_args=args)
        return first + cutegen.blockwise_gemm(*operands, epilogue=lambda value: value.relu())

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for function, m in ((times(2), 16), (times(3), 16), (generator.epilogue(times(4)), 9)):
        del dry[:]
        for run in (model, compiled):
            run(function, exact(m, 128, 256, device="cpu"), torch.ones(m, 128))
            assert dry.launches[-2]["epilogue_arg_alpha"] == m
        assert dry[:2] == dry[2:] and dry[0] != dry[1]


def test_a_backward_pass_through_a_functions_tensor_raises(dry):
    result = gemm(args={"residual": torch.ones(16, 128, requires_grad=True)})
    with pytest.raises(NotImplementedError, match="forward only"):
        result.sum().backward()


def test_a_bundle_holds_a_functions_kernel_and_a_rebuild_says_that_it_cannot(
    tmp_path, monkeypatch, cli
):
    monkeypatch.setattr(kernels, "_bundled", {})
    names = [*generator.plan(gemm, arch="sm90").kernels, "moe_align_sm90"]
    assert generator.build(names, tmp_path) == names == cutegen.load(tmp_path)
    status, said = cli("build", "--rebuild", "--arch", "sm90", "--out", tmp_path)
    assert status == 0 and f"cutegen.generator.build makes {names[0]}" in said
    status, said = cli("build", "--out", tmp_path, names[0])
    assert status and "holds a Python function" in said


def test_gelu_and_a_residual_fit_in_the_registers_of_the_widest_tile():
    residual = functors.kind_of(torch.ones(1, 1, dtype=BF16))
    functor = tracer.functor(gelu_and_residual.__wrapped__, EPILOGUE, residual=residual)
    spec = max(variants.specs(archs.SM90, Epilogue(epilogue=functor)), key=lambda x: x.tile_n)
    (binary,) = build.compile_all([spec], archs.SM90)
    assert binary.report.faults == ()
