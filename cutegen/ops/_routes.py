"""What the expert layers share: checking the routes, sorting them, and the weighted sum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.core.choice import Chooser, Machine
from cutegen.emitters import activations
from cutegen.emitters.activations import ACTIVATIONS
from cutegen.emitters.marlin.problem import sorted_slots
from cutegen.emitters.moe.align import MAX_EXPERTS, AlignSpec
from cutegen.emitters.moe.reduce import SumSpec
from cutegen.ops import _checks as check
from cutegen.ops import _replay as replay
from cutegen.ops import _steps as steps
from cutegen.ops._checks import FLOATS, INDICES

SCHEMA = (
    "Tensor? up_bias, Tensor? down_bias, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, "
    "str activation, bool router_weight_on_input"
)
_MOST_SORTING_CTAS = 128
_GRAIN = 16  # the step between a tall tile's widths


class Routes(NamedTuple):
    """A layer's arguments after its weights."""

    up_bias: Tensor | None
    down_bias: Tensor | None
    topk_weights: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None
    activation: str
    on_input: bool

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self._fields, self[:5], strict=False))

    def spread(self, experts: int) -> int:
        """The experts that the router chooses among."""
        return experts if self.expert_map is None else len(self.expert_map)

    def check(self, x: Tensor, out: Tensor | None, experts: int, up_n: int, gated: bool) -> None:
        ids = self.topk_ids
        check_bias("up_bias", self.up_bias, (experts, up_n))
        check_bias("down_bias", self.down_bias, (experts, x.shape[1]))
        check_ids(ids, self.expert_map, experts)
        check.shape("topk_ids", ids, (x.shape[0], ids.shape[1]), "[tokens, top_k]")
        check.dtype("topk_weights", self.topk_weights.dtype, FLOATS)
        check.shape("topk_weights", self.topk_weights, ids.shape, "that of topk_ids")
        check.output(out, x, x.shape, "that of x")
        check_activation(self.activation)
        if not activations.exists(self.activation, gated):
            raise ArgumentError(
                f"activation is {self.activation!r}, but the experts were packed without a gate"
            )

    def deliver(self, x: Tensor, out: Tensor | None, write: Callable[[Tensor], Any]) -> Tensor:
        check.addressable("topk_ids", (2 * self.topk_ids.numel(),))
        if out is not None:
            check.writable("out", out)
        inputs = self.topk_weights, self.topk_ids  # x has been read by the time that out is written
        action = write if self.topk_ids.numel() else Tensor.zero_
        return steps.delivering(out, x, (x.shape[0], x.shape[1]), inputs, action)


class Routing(NamedTuple):
    kind: str
    tensors: steps.Tensors
    rows: int
    fan_out: int = 1  # output rows per row of x
    block_rows: int = 0
    spread: int = 1  # the experts that the router chooses among
    own: bool = False  # made by moe_align, so no block is empty

    def sizes(self) -> dict[str, int]:
        sizes = {"rows": self.rows, "fan_out": self.fan_out, "all_experts": self.spread}
        if self.kind == "sorted":
            ids, experts, _ = (t.shape[0] for t in self.tensors.values() if t is not None)
            most = min(ids // self.block_rows, experts, self.rows if self.own else experts)
            sizes |= {"block_rows": self.block_rows, "most_blocks": most}
        return sizes


def check_bias(name: str, bias: Tensor | None, shape: tuple[int, ...]) -> None:
    if bias is not None:
        check.dtype(name, bias.dtype, FLOATS)
        check.shape(name, bias, shape, "[N]" if len(shape) == 1 else "[E, N]")


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ArgumentError(
            f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}"
        )


def check_ids(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> None:
    check.matrix("topk_ids", topk_ids, INDICES, "[tokens, top_k]")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ArgumentError(f"num_experts is {experts}; it must be 1 to {MAX_EXPERTS}")
    check_map(expert_map)


def check_map(expert_map: Tensor | None) -> None:
    if expert_map is not None:
        check.dtype("expert_map", expert_map.dtype, INDICES)
        check.shape("expert_map", expert_map, (max(expert_map.numel(), 1),), "[all experts]")


def router_weights(topk_weights: Tensor | None) -> Tensor | None:
    return None if topk_weights is None else topk_weights.reshape(-1).float()


def align(
    topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_rows: int, even: bool = False
) -> Routing:
    """`even` fills an expert's blocks alike, so that their tiles meet the same weights in L2."""
    top_k, rows = topk_ids.shape[1], topk_ids.numel()
    slots = sorted_slots(rows, experts, block_rows)
    outputs = {
        name: replay.empty(topk_ids, size, dtype=torch.int32)
        for name, size in (
            ("sorted_ids", slots),
            ("block_experts", ceil_div(slots, block_rows)),
            ("padded_rows", 1),
        )
    }
    spread = experts if expert_map is None else len(expert_map)
    if rows:
        grain = math.gcd(block_rows, _GRAIN) if even else block_rows
        sizes = {"block_rows": block_rows, "grain": grain, "slots": slots}
        _sort(outputs, topk_ids, expert_map, experts, **sizes)
    else:
        outputs["padded_rows"].zero_()
    return Routing("sorted", outputs, rows, top_k, block_rows, spread, own=True)


def place(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> tuple[Tensor, Tensor]:
    """Each route's row when they are sorted with no padding, and where each expert's rows start."""
    sizes = topk_ids.numel(), experts + 1
    places, offsets = (replay.empty(topk_ids, size, dtype=torch.int32) for size in sizes)
    _sort({"places": places, "offsets": offsets}, topk_ids, expert_map, experts, slots=0)
    return places, offsets


def _sort(
    outputs: steps.Tensors, topk_ids: Tensor, expert_map: Tensor | None, experts: int, **sizes: int
) -> None:
    rows, mapped = topk_ids.numel(), expert_map is not None

    def plan(machine: Machine) -> tuple[object, Chooser]:
        spec = AlignSpec(arch=machine.arch.name, mapped=mapped, places="places" in outputs)
        ctas = ceil_div(max(4 * rows, sizes["slots"]), 4 * spec.roles.threads)
        return steps.only(spec, min(ctas, _MOST_SORTING_CTAS))

    spread = experts if expert_map is None else len(expert_map)
    tensors = {**outputs, "topk_ids": topk_ids.reshape(-1), "expert_map": expert_map}
    steps.launch(
        "align", tensors, sizes | {"rows": rows, "experts": experts, "all_experts": spread}, plan
    )


def add_up(
    parts: Tensor,
    out: Tensor,
    router_weights: Tensor | None,
    layer: Routes,
    experts: int,
    places: Tensor | None = None,
) -> None:
    """`parts` is in the routes' order, or else in that of `places`."""
    (tokens, n), ids = out.shape, layer.topk_ids
    choices = {"topk_ids": ids.reshape(-1), "expert_map": layer.expert_map}
    if places is not None:
        choices = {"places": places, "expert_map": None}

    def plan(machine: Machine) -> tuple[object, Chooser]:
        spec = SumSpec(
            arch=machine.arch.name, dtype=FLOATS[out.dtype], weighted=router_weights is not None,
            mapped=choices["expert_map"] is not None, places=places is not None,
        )  # fmt: skip
        return steps.only(spec, tokens * ceil_div(n, spec.roles.threads * spec.vector))

    tensors = {"parts": parts, "out": out, "router_weights": router_weights, **choices}
    sizes = {"experts": experts, "all_experts": layer.spread(experts), "rows": ids.numel()}
    steps.launch(("sum", places is None), tensors, sizes | {"top_k": ids.shape[1], "n": n}, plan)
