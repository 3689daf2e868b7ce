"""The registry's records of the dense and the grouped GEMM."""

from typing import TYPE_CHECKING

from cutegen.core.choice import Machine
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import choose, grouped_variants, variants
from cutegen.emitters.gemm.grouped import GROUPED
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.emitters.gemm.spec import DENSE

if TYPE_CHECKING:
    from cutegen.model.layers import Linear


def _explain(options: ExplainOptions, machine: Machine) -> Explanation:
    epilogue = Epilogue(options.out, options.bias, options.accumulate)
    problem = GemmProblem(options.m, options.n, options.k, epilogue)
    shortlist = choose.shortlist(problem.n, problem.k, epilogue, machine)
    return Explanation(problem, choose.ranked(problem, machine), eligible=shortlist)


def _linear_kernels(layer: "Linear", machine: Machine) -> list[Spec]:
    if not layer.weight.blockwise:
        return []
    epilogue = Epilogue(layer.dtype, layer.bias_dtype)
    return choose.kernels(layer.weight.n, layer.weight.k, epilogue, machine)


DENSE_GEMM = Family(
    name="gemm",
    schedules=[DENSE],
    catalog=variants.catalog,
    samples=variants.samples,
    variants=variants.variants,
    explain={"gemm": _explain, "blockwise_gemm": _explain},
    layer_kernels={"linear": _linear_kernels},
)

GROUPED_GEMM = Family(
    name="grouped_gemm",
    schedules=[GROUPED],
    catalog=grouped_variants.catalog,
    samples=grouped_variants.samples,
    variants=grouped_variants.variants,
)
