"""The registry's records of the dense, scaled and grouped GEMMs."""

from functools import partial
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import choose, choose_grouped, grouped_variants, variants
from cutegen.emitters.gemm.grouped import GROUPED
from cutegen.emitters.gemm.problem import (
    DenseVariant,
    Epilogue,
    GemmProblem,
    GroupedProblem,
    GroupedVariant,
    ScaledVariant,
)
from cutegen.emitters.gemm.scaled import SCALED
from cutegen.emitters.gemm.spec import DENSE

if TYPE_CHECKING:
    from cutegen.model.layers import Linear


def _explain(options: ExplainOptions, machine: Machine) -> Explanation:
    return _explained(options, Epilogue(options.out, options.bias, options.accumulate), machine)


def _explain_scaled(operand: DataType, options: ExplainOptions, machine: Machine) -> Explanation:
    if options.accumulate:
        raise ArgumentError("--accumulate is set; scaled_gemm has no such option")
    return _explained(options, ScaledVariant(operand, options.out, options.bias), machine)


def _explained(options: ExplainOptions, variant: DenseVariant, machine: Machine) -> Explanation:
    problem = GemmProblem(options.m, options.n, options.k, variant)
    shortlist = choose.shortlist(problem.n, problem.k, variant, machine)
    return Explanation(problem, choose.ranked(problem, machine), eligible=shortlist)


def _explain_grouped(options: ExplainOptions, machine: Machine) -> Explanation:
    """Explain a GEMM in which each of `m` tokens has a row in `top_k` of the experts' groups."""
    for name, is_set in (("--accumulate", options.accumulate), ("--bias", options.bias)):
        if is_set:
            raise ArgumentError(f"{name} is set; grouped_blockwise_gemm has no such option")
    sizes = GemmProblem(options.m, options.n, options.k)  # which checks them
    rows, variant = sizes.m * options.top_k, GroupedVariant("offsets", options.out)
    problem = GroupedProblem(options.experts, rows, rows, sizes.n, sizes.k, variant)
    choices = choose_grouped.ranked(problem, machine)
    # The two kinds of kernels are scored in different units.
    alike = [x for x in choices if x.spec.opt_in == choices[0].spec.opt_in]
    return Explanation(problem, alike, unit="each one's time in N sub-tiles of 128 weight rows")


def _linear_kernels(layer: "Linear", machine: Machine) -> list[Spec]:
    if not layer.weight.blockwise:
        return []
    variant = Epilogue(layer.dtype, layer.bias_dtype)
    return choose.kernels(layer.weight.n, layer.weight.k, variant, machine)


def _scaled_linear_kernels(layer: "Linear", machine: Machine) -> list[Spec]:
    if not (operand := layer.weight.w8a8_dtype):
        return []
    variant = ScaledVariant(operand, layer.dtype, layer.bias_dtype)
    return choose.kernels(layer.weight.n, layer.weight.k, variant, machine)


DENSE_GEMM = Family(
    name="gemm",
    schedules=[DENSE],
    catalog=variants.catalog,
    samples=variants.samples,
    variants=variants.variants,
    explain={"gemm": _explain, "blockwise_gemm": _explain},
    layer_kernels={"linear": _linear_kernels},
)

SCALED_GEMM = Family(
    name="scaled_gemm",
    schedules=[SCALED],
    catalog=variants.scaled_catalog,
    samples=lambda arch: variants.samples(arch, ScaledVariant(DataType.s8))[:1],
    variants=variants.scaled_variants,
    explain={
        "scaled_gemm": partial(_explain_scaled, DataType.e4m3),
        "scaled_gemm_int8": partial(_explain_scaled, DataType.s8),
    },
    layer_kernels={"linear": _scaled_linear_kernels},
)

GROUPED_GEMM = Family(
    name="grouped_gemm",
    schedules=[GROUPED],
    catalog=grouped_variants.catalog,
    samples=grouped_variants.samples,
    variants=grouped_variants.variants,
    explain={"grouped_gemm": _explain_grouped},
)
