"""The kernel and the plan of scaled_quantize."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._errors import ArgumentError
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.emitters.quantize.per_token import PerTokenSpec

_MEASURING_CTAS = 512  # every CTA of the second launch reads all of their results


@dataclass(frozen=True, kw_only=True)
class ScaledQuantizeSpec(PerTokenSpec):
    op = "scaled_quantize"
    template = "quantize/scaled.cu.j2"

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, "the CTA has one row"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("x", self.source, 1, "[rows]; columns are contiguous"),
            Strided("out", self.out, 1, "[rows], or null to only measure x", written=True),
            Strided("scale", DataType.f32, 1, "[CTAs]", written=True),
            Strided(
                "given", DataType.f32, 1, "[given_count]: scales, of which the largest is used"
            ),
            Float32("number", "the scale, if it is given as a number, or else 0"),
            Float32("amax_limit", "the most that a dynamic scale covers, or 0 for no limit"),
            Int32("given_count", "the given scales, or 0"),
            Int32("rows", "the rows of x"),
            Int32("columns", "the columns of x, a multiple of 16"),
        )


def plan_scaled_quantize(
    planner: Planner,
    *,
    out: TensorInfo,
    scale: TensorInfo,
    x: TensorInfo,
    static_scale: TensorInfo | None,
    number: float | None,
    per_tensor: bool,
    amax_limit: float | None,
) -> None:
    rows, columns = x.shape
    if rows == 0:
        return
    check_addressable("x", x.shape)
    spec = ScaledQuantizeSpec(arch=planner.machine.arch.name, source=x.dtype, out=out.dtype)
    result = out
    if not out.has_aligned_rows() or out.overlaps((x, static_scale)):
        result = planner.temporary("out", out.shape, out.dtype)
    arguments = {"x": planner.with_aligned_rows(x).rows(1), "rows": rows, "columns": columns}
    arguments |= {"given": NULL, "given_count": 0, "number": number or 0.0}
    arguments["amax_limit"] = amax_limit or 0.0
    if static_scale is not None:
        arguments |= {"given": static_scale.view((1,), (0,)), "given_count": 1}
    elif per_tensor and number is None:
        if planner.machine.batch_invariant:
            raise ArgumentError(
                "per_tensor is True; under batch_invariant a dynamic scale must be each row's own"
            )
        ctas = minimum(rows, _MEASURING_CTAS)
        measured = planner.temporary("scales", (ctas,), DataType.f32)
        planner.launch(
            planner.first_of(spec, ctas=ctas), arguments | {"out": NULL, "scale": measured}
        )
        arguments |= {"given": measured, "given_count": ctas}
    planner.launch(
        planner.first_of(spec, ctas=rows),
        arguments | {"out": result.rows(1), "scale": scale.leading(1)},
    )
    if result is not out:
        planner.copy(out, result)
