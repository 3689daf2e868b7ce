"""An MoE router's two kernels, its GEMM and its top-k, and the plan of moe_route."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cutegen._numbers import ceil_div
from cutegen.archs.arch import MMA_M, WARP_THREADS
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, require_float, short_name
from cutegen.core.plan import NULL, Null, Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.symbolic import maximum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.fusion import rows
from cutegen.emitters.fusion.rows import CONSTANT_WEIGHTS, PIECE_TOKENS, WORKER_WARPS

LANE_EXPERTS = (4, 8, 16, 32)
MOST_ASSIGNMENTS = WARP_THREADS  # of one token, since each takes a lane
SCORINGS = ("softmax", "sigmoid")


class LogitsConfig(NamedTuple):
    sub_tiles: int
    pieces_ahead: int


# With no residual to add, its registers hold more pieces of x.
LOGITS_CONFIGS = SMALL, LARGE, STREAMING = (
    LogitsConfig(1, 1),
    LogitsConfig(4, 1),
    LogitsConfig(4, 3),
)


@dataclass(frozen=True, kw_only=True)
class LogitsSpec(Spec):
    op = "router_logits"
    template = "fusion/logits.cu.j2"
    split_columns = 1024

    dtype: DataType
    sub_tiles: int  # of 16 experts
    pieces_ahead: int  # of 8 tokens, whose loads are in flight

    @property
    def adds_residual(self) -> bool:
        return self.pieces_ahead == 1

    @cached_property
    def roles(self) -> Roles:
        duty = f"each multiplies {self.split_columns // WORKER_WARPS} columns"
        return Roles((Role("worker", WORKER_WARPS, duty),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        residual = Strided("residual", self.dtype, 1, "as x, to which it is added; or null")
        return (
            Strided("x", self.dtype, 1, "[tokens]; columns are contiguous"),
            *([residual] if self.adds_residual else []),
            Strided("norm_weight", self.dtype, 1, "[columns], contiguous; or null"),
            Strided("weight", self.dtype, 1, "[experts]; columns are contiguous"),
            Strided("logits", DataType.f32, 3, "[tokens, splits, experts]", written=True),
            Int32("tokens", "the rows of x"),
            Int32("experts", "the rows of the weight"),
            Int32("columns", "the hidden size, a multiple of 8"),
            Int32("cta_tokens", "the tokens of each CTA, a multiple of 8"),
            CONSTANT_WEIGHTS,
        )

    def _validate(self) -> None:
        self._require_among(dtype=TYPES_16_BIT)
        config = self.sub_tiles, self.pieces_ahead
        require(
            config in LOGITS_CONFIGS, f"sub_tiles and pieces_ahead are {config}; no config has them"
        )

    def _name_words(self) -> list[str]:
        tile = f"{MMA_M * self.sub_tiles}x{self.split_columns}"
        return [short_name(self.dtype), tile, *([] if self.adds_residual else ["streaming"])]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, WORKER_WARPS * self.sub_tiles, MMA_M * PIECE_TOKENS)
        return [Buffer("sums", tile, 2, "each warp's accumulators")]


def selection_arguments(logits: DataType) -> list[Argument]:
    """Return the arguments of a kernel that takes the top-k."""
    f32, assignments = DataType.f32, "[tokens, top_k + shared_experts]"
    return [
        Strided("logits", logits, 3, "[tokens, splits, experts]"),
        Strided("bias", f32, 1, "[experts], added to the logits; or null"),
        Strided("selection_bias", f32, 1, "[experts], added to the scores to rank them; or null"),
        Strided("is_padding", DataType.u8, 1, "[tokens], or null"),
        Strided("topk_weights", f32, 2, assignments, written=True),
        Strided("topk_ids", DataType.s32, 2, assignments, written=True),
        Int32("splits", "the parts that add up to a logit"),
        Int32("experts", "the routed experts"),
        Int32("top_k", "the routed experts of each token"),
        Int32("shared_experts", "the experts after the routed ones, which every token takes"),
        Int32("groups", "the equal groups of experts"),
        Int32("top_groups", "the groups that a token may choose from"),
        Int32("group_lanes", "the lanes of each group, a power of two"),
        Int32("is_sigmoid", "whether the scores are sigmoids, and not a softmax"),
        Int32("renormalize", "whether the chosen scores are divided by their sum"),
        Float32("routed_scale", "a factor on the routed experts' weights"),
    ]


@dataclass(frozen=True, kw_only=True)
class SelectSpec(Spec):
    op = "router_topk"
    template = "fusion/select.cu.j2"

    source: DataType
    lane_experts: int

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "each takes one token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        tokens = Int32("tokens", "the rows of the logits")
        factors = Strided("factors", DataType.f32, 1, "[tokens]: on each token's logits; or null")
        return (*selection_arguments(self.source), factors, tokens, CONSTANT_WEIGHTS)

    def _validate(self) -> None:
        require_float("source", self.source)
        self._require_among(lane_experts=LANE_EXPERTS)

    def _name_words(self) -> list[str]:
        return [short_name(self.source), f"{WARP_THREADS * self.lane_experts}experts"]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, 1, WARP_THREADS * self.lane_experts)
        return [Buffer("logits", tile, self.roles.warps, "a token's logits")]


def group_lanes(groups: int) -> int:
    return WARP_THREADS >> (groups - 1).bit_length()


def lane_experts(experts: int, groups: int) -> list[int]:
    """Return the lane capacities that hold these groups, smallest first. There may be none."""
    return [x for x in LANE_EXPERTS if x * group_lanes(groups) * groups >= experts]


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """A router's arguments and results in one call."""

    topk_weights: TensorInfo
    topk_ids: TensorInfo
    router_weight: TensorInfo | None
    bias: TensorInfo | None
    selection_bias: TensorInfo | None
    is_padding: TensorInfo | None
    top_k: int
    shared_experts: int
    groups: int
    top_groups: int
    scoring: str
    renormalize: bool
    routed_scale: float

    @property
    def inputs(self) -> tuple[TensorInfo | None, ...]:
        return self.router_weight, self.bias, self.selection_bias, self.is_padding

    def arguments(self, logits: TensorInfo) -> dict[str, Any]:
        """Return the values of `selection_arguments`."""
        nullable = {x: getattr(self, x) or NULL for x in ("bias", "selection_bias", "is_padding")}
        as_given = "topk_weights topk_ids top_k shared_experts groups top_groups routed_scale"
        return {
            **nullable,
            **{name: getattr(self, name) for name in as_given.split()},
            "logits": logits,
            "splits": logits.shape[1],
            "experts": logits.shape[2],
            "group_lanes": group_lanes(self.groups),
            "is_sigmoid": int(self.scoring == "sigmoid"),
            "renormalize": int(self.renormalize),
        }


def launch_logits(
    planner: Planner, weight: TensorInfo, tokens: int, x: Any, residual: Any, norm_weight: Any
) -> TensorInfo:
    """Add the router's GEMM, and return its splits. The inputs are given as their rows' starts."""
    (experts, columns), machine = weight.shape, planner.machine
    splits, pieces = ceil_div(columns, LogitsSpec.split_columns), ceil_div(tokens, PIECE_TOKENS)
    # Small tiles spread the weight over more SMs, but each of them reads x again.
    is_small = pieces * splits * ceil_div(experts, MMA_M) <= 2 * machine.sm_count
    config = SMALL if is_small else STREAMING if residual is NULL else LARGE
    spec = LogitsSpec(arch=machine.arch.name, dtype=weight.dtype, **config._asdict())
    tiles = splits * ceil_div(experts, MMA_M * spec.sub_tiles)
    cta_pieces = 1 if is_small else ceil_div(pieces, maximum(machine.sm_count // tiles, 1))
    logits = planner.temporary("logits", (tokens, splits, experts), DataType.f32)
    planner.launch(
        planner.first_of(spec, ctas=tiles * ceil_div(pieces, cta_pieces)),
        {"weight": rows.weight_rows("router.weight", weight), "logits": logits, "x": x}
        | {"norm_weight": norm_weight, "tokens": tokens, "experts": experts, "columns": columns}
        | {"cta_tokens": cta_pieces * PIECE_TOKENS, **rows.early_weights(planner)},
        optional={"residual": residual},
    )
    return logits


def launch_select(
    planner: Planner, routing: Routing, logits: TensorInfo, factors: TensorInfo | Null
) -> None:
    tokens, _, experts = logits.shape
    specs = [
        SelectSpec(arch=planner.machine.arch.name, source=logits.dtype, lane_experts=capacity)
        for capacity in lane_experts(int(experts), routing.groups)
    ]
    planner.launch(
        planner.first_of(*specs, ctas=ceil_div(tokens, specs[0].roles.warps)),
        routing.arguments(logits)
        | {"factors": factors, "tokens": tokens, **rows.early_weights(planner)},
    )


def plan_route(planner: Planner, *, out: TensorInfo, x: TensorInfo, **arguments: Any) -> None:
    tokens, routing = x.shape[0], Routing(topk_weights=out, **arguments)
    if tokens == 0:
        return
    check_addressable("x", x.shape)
    if routing.router_weight is None:
        logits = x.view((tokens, 1, x.shape[1]), (x.strides[0], 0, x.strides[1]))
    else:
        starts = rows.row_starts(planner, x)
        logits = launch_logits(planner, routing.router_weight, tokens, starts, NULL, NULL)
    result = out
    if out.overlaps((x, *routing.inputs)):
        result = planner.temporary("out", out.shape, out.dtype)
    launch_select(planner, replace(routing, topk_weights=result), logits, NULL)
    if result is not out:
        planner.copy(out, result)
