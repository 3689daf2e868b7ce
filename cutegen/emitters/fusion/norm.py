"""The kernel and the plan of rms_norm."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutegen.archs.arch import WARP_THREADS
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.plan import NULL, Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.fusion import router, rows
from cutegen.emitters.fusion.rows import CONSTANT_WEIGHTS, RUN, WORKER_WARPS, WORKERS

ROUTED_RUN_COUNTS = rows.RUN_COUNTS[:3]  # a ninth warp leaves each thread fewer registers
MOST_ROUTED_CTAS = 6  # for each SM. With more tokens, the top-k is faster in a kernel of its own.
_RESIDENT_CTAS = {1: 4, 2: 4, 4: 3, 8: 1, 16: 1}


@dataclass(frozen=True, kw_only=True)
class NormSpec(rows.RowSpec):
    op = "rms_norm"
    template = "fusion/norm.cu.j2"

    runs: int  # of each worker
    lane_experts: int | None = None  # the capacity of the router's warp, if there is one

    @property
    def resident_ctas(self) -> int:
        """The CTAs that share an SM's registers. With many tokens they hide each other's waits."""
        if self.lane_experts:
            return 2 if self.lane_experts <= 8 else 1
        return _RESIDENT_CTAS[self.runs]

    @cached_property
    def roles(self) -> Roles:
        workers = Role("worker", WORKER_WARPS, f"a thread has up to {self.runs * RUN} columns")
        top_k = Role("router", 1, "takes the top-k of the experts")
        return Roles((workers, top_k) if self.lane_experts else (workers,))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        factors = Strided("factors", DataType.f32, 1, "[tokens]: 1 / RMS; or null", written=True)
        return (
            Strided("x", self.dtype, 1, "[tokens]; columns are contiguous"),
            Strided("residual", self.dtype, 1, "as x, or null"),
            Strided("weight", self.dtype, 1, "[columns], contiguous"),
            Strided("out_residual", self.dtype, 1, "x + residual, or null", written=True),
            *self._output_arguments(),
            Int32("columns", "the hidden size, a multiple of 8"),
            Float32("eps", "added to the mean square"),
            *(router.selection_arguments(DataType.f32) if self.lane_experts else [factors]),
            CONSTANT_WEIGHTS,
        )

    def _validate(self) -> None:
        super()._validate()
        self._require_among(runs=rows.RUN_COUNTS, lane_experts=(None, *router.LANE_EXPERTS))
        if self.lane_experts:
            self._require_among(runs=ROUTED_RUN_COUNTS)

    def _name_words(self) -> list[str]:
        experts = [f"{WARP_THREADS * self.lane_experts}experts"] if self.lane_experts else []
        return [*super()._name_words(), f"{self.runs * WORKERS * RUN}columns", *experts]

    def _regions(self) -> list[Region]:
        squares = Tile(DataType.f32, 1, WORKER_WARPS)
        found = [Buffer("squares", squares, 1, "each warp's sum of squares"), *super()._regions()]
        if self.lane_experts:
            logits = Tile(DataType.f32, 1, WARP_THREADS * self.lane_experts)
            found.append(Buffer("logits", logits, 1, "the token's logits, times its RMS"))
        return found


def plan_norm(
    planner: Planner,
    *,
    out: TensorInfo,
    scale: TensorInfo | None,
    out_residual: TensorInfo | None,
    x: TensorInfo,
    weight: TensorInfo,
    residual: TensorInfo | None,
    eps: float,
    block_scales: bool,
    power_of_two: bool,
    static_scale: TensorInfo | None,
    **router_arguments: Any,
) -> None:
    tokens, columns = x.shape[0], int(weight.shape[0])
    if tokens == 0:
        return None
    check_addressable("x", x.shape)
    routing = router.Routing(**router_arguments) if router_arguments else None
    inputs = {"x": rows.row_starts(planner, x), "residual": rows.row_starts(planner, residual)}
    gains = rows.weight_rows("weight", weight)
    arguments = inputs | {"weight": gains, "columns": columns, "eps": eps}
    arguments["out_residual"] = NULL if out_residual is None else out_residual.leading(1)
    wanted = rows.Result(out, scale, block_scales, power_of_two, static_scale)
    fields = {"arch": planner.machine.arch.name, "dtype": x.dtype, **wanted.form._asdict()}
    specs = [NormSpec(**fields, runs=runs) for runs in rows.run_counts(columns)]

    def normalize(specs: list[NormSpec], more: dict[str, Any]) -> None:
        others = weight, residual, *(routing.inputs if routing else ())
        with wanted.written(planner, others, in_place=x) as result:
            planner.launch(
                planner.first_of(*specs, ctas=tokens),
                arguments | more | result.arguments() | rows.early_weights(planner),
            )

    def logits_of(x: Any, residual: Any) -> TensorInfo:
        assert routing and routing.router_weight
        return router.launch_logits(planner, routing.router_weight, tokens, x, residual, gains)

    if not (routing and routing.router_weight):
        return normalize(specs, {"factors": NULL})
    routed = [
        replace(spec, lane_experts=capacity)
        for spec in specs
        if spec.runs in ROUTED_RUN_COUNTS
        for capacity in router.lane_experts(routing.router_weight.shape[0], routing.groups)
    ]
    if routed and tokens <= MOST_ROUTED_CTAS * planner.machine.sm_count:
        return normalize(routed, routing.arguments(logits_of(**inputs)))
    factors = planner.temporary("factors", (tokens,), DataType.f32)
    if out_residual is None:
        logits = logits_of(**inputs)  # before the norm, which may overwrite x
        normalize(specs, {"factors": factors})
    else:
        normalize(specs, {"factors": factors})
        logits = logits_of(arguments["out_residual"], NULL)  # half the traffic
    return router.launch_select(planner, routing, logits, factors)
