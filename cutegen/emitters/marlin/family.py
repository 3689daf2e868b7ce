"""The registry's record of the Marlin GEMM."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from cutegen._errors import ArgumentError
from cutegen.core.choice import Machine
from cutegen.core.registry import ExplainOptions, Explanation, Family
from cutegen.core.spec import Spec
from cutegen.emitters.marlin import choose, variants
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.marlin.spec import SCHEDULES

if TYPE_CHECKING:
    from cutegen.model.layers import Linear


def _explain(options: ExplainOptions, machine: Machine) -> Explanation:
    if options.accumulate or min(options.m, options.n, options.k) < 1:
        raise ArgumentError("marlin takes sizes of at least 1, and has no --accumulate")
    problem = MarlinProblem(
        rows=options.m,
        n=options.n,
        k=options.k,
        dtype=options.out,
        packing=Packing.parse(options.packing),
        variant=MarlinVariant(bias=options.bias),
    )
    return Explanation(problem, choose.ranked(problem, machine))


def _linear_kernels(layer: "Linear", machine: Machine) -> Iterator[Spec]:
    if not layer.weight.marlin:
        return
    variant = MarlinVariant(bias=layer.bias_dtype, activation_dtype=layer.weight.activation_dtype)
    for packing in layer.weight.packings():
        yield from variants.allowed(machine, layer.dtype, packing, variant)
    if layer.weight.reorders:
        yield ReorderSpec(arch=machine.arch.name, routing="dense")


MARLIN = Family(
    name="marlin",
    schedules=[SCHEDULES],
    catalog=variants.catalog,
    samples=variants.samples,
    variants=variants.variants,
    explain={"marlin": _explain, "marlin_gemm": _explain},
    layer_kernels={"linear": _linear_kernels},
)
