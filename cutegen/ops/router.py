"""cutegen.Router and cutegen.moe_route"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import INT32_MAX, as_int
from cutegen.emitters.fusion.router import (
    LANE_EXPERTS,
    MOST_ASSIGNMENTS,
    SCORINGS,
    group_lanes,
    lane_experts,
    plan_route,
)
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.ops import _checks as check
from cutegen.ops import _rows as rows
from cutegen.ops._checks import FLOATS, TYPES_16_BIT
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs

SCHEMA = (
    "Tensor? router_weight, Tensor? bias, Tensor? selection_bias, int top_k, int shared_experts, "
    "int groups, int top_groups, str scoring, bool renormalize, float routed_scale, "
    "Tensor? is_padding"
)
_COUNTS = ("top_k", "shared_experts", "groups", "top_groups")
FIXED = ("router_weight", "bias", "selection_bias", *_COUNTS)


@dataclass(frozen=True, eq=False)
class Router:
    """An MoE layer's router, for `moe_route` or `rms_norm`.

    The scores are the softmax or the sigmoids of `x @ weight.T + bias`, in float32. A token takes
    the `top_k` experts with the largest `score + selection_bias`, and weights them by their scores.
    A tie goes to the lower index, and a NaN ranks last.

    Args:
        weight: [experts, hidden] in the dtype of `x`, for up to 1,024 experts. None means that
            `moe_route` is given the logits.
        top_k: The routed experts of each token. With `shared_experts`, it is at most 32.
        scoring: "softmax" or "sigmoid".
        renormalize: Divide the chosen scores by their sum, as `norm_topk_prob` does.
        bias: float32 [experts].
        selection_bias: float32 [experts], such as DeepSeek-V3's `e_score_correction_bias`.
        groups: The number of equal groups of adjacent experts, up to 32, as in `n_group`.
        top_groups: The best groups, to which a token keeps. A group counts by the sum of its two
            best experts if there is a `selection_bias`, and otherwise by its best.
        scale: A factor on the routed experts' weights, such as `routed_scaling_factor`.
        shared_experts: Give each token so many more assignments, with weight 1, to the experts that
            follow the routed ones. Pack the shared experts there, and `fused_moe` runs them too.

    Raises:
        ArgumentError: An option has the wrong type. Sizes are checked when the router is used.

    Examples:
        >>> weight = torch.randn(64, 512, device="cuda", dtype=torch.bfloat16)
        >>> router = cutegen.Router(weight, 6, scoring="sigmoid", groups=8, top_groups=4)
    """

    weight: Tensor | None
    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = False
    bias: Tensor | None = None
    selection_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_experts: int = 0

    def __post_init__(self) -> None:
        for name in _COUNTS:
            object.__setattr__(self, name, as_int(name, getattr(self, name)))
        object.__setattr__(self, "scale", check.host_factor("scale", self.scale))
        check.flag("renormalize", self.renormalize)
        _check_scoring(self.scoring)


def moe_route(
    x: Tensor, router: Router, *, is_padding: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run an MoE layer's router: its GEMM, its softmax or sigmoid, and its grouped top-k.

    A token's result never depends on the rest of the batch. Where the router follows a norm,
    `rms_norm(..., router=router)` saves a launch.

    Args:
        x: [tokens, hidden] in bfloat16 or float16, with `hidden` a multiple of 8. For a router
            without a weight it is the logits, [tokens, experts], and may also be float32.
        router: The router's weights and rules.
        is_padding: [tokens] bool. Such a token gets the ids -1, which `fused_moe` skips.
        out: float32 [tokens, top_k + shared_experts], to receive the weights.

    Returns:
        `topk_weights` in float32 and `topk_ids` in int32, as `fused_moe` takes them. Each is
        [tokens, top_k + shared_experts], with the best expert first.

    Raises:
        ArgumentError: A shape, dtype, device or count breaks these rules or those of `Router`.

    Examples:
        >>> x, weight = torch.randn(2, 64, 512, device="cuda", dtype=torch.bfloat16)
        >>> topk_weights, topk_ids = cutegen.moe_route(x, cutegen.Router(weight, 8))
        >>> topk_ids.shape
        torch.Size([64, 8])
    """
    return cast("tuple[Tensor, Tensor]", _OP(out, x, *arguments_of(router), is_padding))


def arguments_of(router: Router) -> tuple[Any, ...]:
    """Return the values of SCHEMA, apart from the last."""
    if not isinstance(router, Router):
        raise ArgumentTypeError(f"router is of type {type(router).__name__}; it must be a Router")
    tensors = router.weight, router.bias, router.selection_bias
    counts = router.top_k, router.shared_experts, router.groups, router.top_groups
    return *tensors, *counts, router.scoring, router.renormalize, router.scale


def _check_scoring(scoring: Any) -> None:
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise ArgumentError(f"scoring is {scoring!r}; it must be 'softmax' or 'sigmoid'")


def _check_counts(call: Any, experts: int) -> None:
    def require(name: str, value: int, least: int, most: int) -> None:
        if not least <= value <= most:
            raise ArgumentError(f"{name} is {value}; it must be from {least} to {most}")

    require("the number of experts", experts, 1, MAX_EXPERTS)
    require("groups", call.groups, 1, min(experts, MOST_ASSIGNMENTS))
    if experts % call.groups or not lane_experts(experts, call.groups):
        raise ArgumentError(
            f"groups is {call.groups}; it must divide the {experts} experts, and a group may have "
            f"at most {LANE_EXPERTS[-1] * group_lanes(call.groups)}"
        )
    require("top_groups", call.top_groups, 1, call.groups)
    require("top_k", call.top_k, 1, min(experts // call.groups * call.top_groups, MOST_ASSIGNMENTS))
    require("shared_experts", call.shared_experts, 0, MOST_ASSIGNMENTS - call.top_k)


def check_router(call: Any) -> tuple[Output, Output]:
    """Check the arguments of SCHEMA for a matrix `x`, and return the weights and the ids."""
    x, weight = call.x, call.router_weight
    if weight is not None:
        check.matrix("router.weight", weight, [x.dtype], "[experts, hidden]")
        check.shape("router.weight", weight, (len(weight), x.shape[1]), "[experts, hidden]")
    experts = int(x.shape[1]) if weight is None else len(weight)
    _check_scoring(call.scoring)
    _check_counts(call, experts)
    for name in ("bias", "selection_bias"):
        if (bias := getattr(call, name)) is not None:
            check.dtype(f"router.{name}", bias.dtype, [torch.float32])
            check.shape(f"router.{name}", bias, (experts,), "[experts]")
    if call.is_padding is not None:
        check.dtype("is_padding", call.is_padding.dtype, [torch.bool])
        check.shape("is_padding", call.is_padding, x.shape[:1], "[tokens]")
    shape = x.shape[0], call.top_k + call.shared_experts
    return Output(shape, torch.float32), Output(shape, torch.int32)


def _check(call: Any) -> Outputs:
    if call.router_weight is None:
        check.matrix("x", call.x, FLOATS, "[tokens, experts], since the router has no weight")
    else:
        check.matrix("x", call.x, TYPES_16_BIT, "[tokens, hidden]")
        rows.check_columns("x", call.x, INT32_MAX)
    weights, ids = check_router(call)
    if call.out is not None:
        check.dtype("out", call.out.dtype, [weights.dtype])
        check.shape("out", call.out, weights.shape, "[tokens, top_k + shared_experts]")
    return {"out": weights, "topk_ids": ids}


_OP = Op(
    "moe_route",
    f"Tensor x, {SCHEMA}",
    outputs=["out", "topk_ids"],
    check=_check,
    plan=plan_route,
    fixed=FIXED,
)
