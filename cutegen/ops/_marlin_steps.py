"""The launches that the Marlin ops are made of. Their callers have checked the arguments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen import _kernels
from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, ceil_div, round_up
from cutegen._settings import Settings
from cutegen.emitters.choice import Chooser, Machine, only
from cutegen.emitters.marlin.choose import MarlinProblem, choose, sorted_slots
from cutegen.emitters.marlin.helpers import AlignSpec, ReorderSpec, SumSpec
from cutegen.emitters.marlin.variants import Use
from cutegen.emitters.spec import Spec
from cutegen.ops import _library as library
from cutegen.ops import _replay as replay
from cutegen.ops._checks import ALIGNMENT, FLOATS
from cutegen.ops._library import describe
from cutegen.quant.packed import Parts

_Tensors = Mapping[str, Tensor | None]  # in the binding's order, under its names
_MOST_SORTING_CTAS = 128


class Routing(NamedTuple):
    kind: str
    tensors: _Tensors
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


def _prepare(settings: Settings, make: Callable[[Machine], Any], device: int) -> Any:
    return make(_kernels.machine(device, settings))


_PLANS = library.Plans(_prepare)


def _launch(
    key: Any,
    tensors: _Tensors,
    sizes: dict[str, int],
    plan: Callable[[Machine], tuple[object, Chooser]],
) -> None:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    device = next(iter(given.values())).get_device()

    def bind(machine: Machine) -> Any:
        strides = {f"{name}_strides": _strides(name, tensor) for name, tensor in given.items()}
        return _kernels.bind(*plan(machine), device, strides | sizes)

    whole_key = key, *sizes.values(), *map(describe, tensors.values())
    binding = _PLANS.get(whole_key, bind, device)
    replay.launch(binding, device, list(given.values()))


def _strides(name: str, tensor: Tensor) -> tuple[int, ...]:
    if tensor.dtype == torch.int64:  # the kernels read an index's low word
        return tuple(2 * stride for stride in tensor.stride())
    if name == "channel_scale" and tensor.shape[1] == 1:  # one pair serves all channels
        return tensor.stride(0), 0, tensor.stride(2)
    return tensor.stride()[: 2 if name == "visits" else 3]


def _only(spec: Spec, ctas: int) -> tuple[object, Chooser]:
    return spec.op, only(spec, ctas)


def in_vectors(matrix: Tensor) -> bool:
    """Whether a 16-bit matrix's rows can be moved 16 bytes at a time."""
    columns, (row_stride, stride) = matrix.shape[1], matrix.stride()
    return stride == 1 and columns % 8 == row_stride % 8 == matrix.data_ptr() % ALIGNMENT == 0


def align(topk_ids: Tensor, expert_map: Tensor | None, experts: int, block_rows: int) -> Routing:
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
    sizes = {"rows": rows, "experts": experts, "all_experts": spread}

    def plan(machine: Machine) -> tuple[object, Chooser]:
        spec = AlignSpec(arch=machine.arch.name, mapped=expert_map is not None)
        ctas = max(ceil_div(rows, spec.roles.threads), ceil_div(slots, 4 * spec.roles.threads))
        return _only(spec, min(ctas, _MOST_SORTING_CTAS))

    if rows:
        tensors = outputs | {"topk_ids": topk_ids.reshape(-1), "expert_map": expert_map}
        _launch("align", tensors, sizes | {"block_rows": block_rows, "slots": slots}, plan)
    else:
        outputs["padded_rows"].zero_()
    return Routing("sorted", outputs, rows, top_k, block_rows, spread, own=True)


def problem_of(
    weight: Parts, dtype: torch.dtype, rows: int, spread: int, use: Use
) -> MarlinProblem:
    packing, n, k, lead = weight.header
    k = lead + k if weight.order is None else weight.order.shape[1]
    return MarlinProblem(rows, round_up(n, 8), k, FLOATS[dtype], packing, use, spread)


def multiply(
    x: Tensor,
    weight: Parts,
    routing: Routing,
    out: Tensor,
    use: Use,
    bias: Tensor | None = None,
    router_weights: Tensor | None = None,
) -> None:
    """`out` is in vectors, with the channels rounded up to 8. `bias` is [E, N]."""
    header, sizes = weight.header, routing.sizes() | {"experts": len(weight.blocks)}
    for name in ("blocks", "table", "visits"):
        part = getattr(weight, name)
        if part is not None and (not part.is_contiguous() or part.data_ptr() % ALIGNMENT):
            raise ArgumentError(f"the packed {name} must be contiguous and start on 16 bytes")
    if weight.order is not None:
        x, sizes["fan_out"] = _reordered(x, weight.order, routing, sizes), 1
    elif not in_vectors(x) or x.stride(0) > INT32_MAX:
        x = x.new_empty(x.shape).copy_(x)
    if bias is not None and header.n % 8 and not use.gated:
        bias = torch.nn.functional.pad(bias, (0, -header.n % 8))
    use = use._replace(
        routing=routing.kind,
        mapped=routing.tensors.get("expert_map") is not None,
        bias=None if bias is None else FLOATS[bias.dtype],
    )

    def plan(machine: Machine) -> tuple[object, Chooser]:
        problem = problem_of(weight, x.dtype, routing.rows, routing.spread, use)
        problem = replace(
            problem, block_rows=routing.block_rows, most_blocks=sizes.get("most_blocks", 0)
        )
        return problem, partial(choose, problem, machine)

    tensors = {
        "x": x, "packed": weight.blocks, "channel_scale": weight.channel_scale, "out": out,
        "table": weight.table, "visits": weight.visits,
        "bias": bias, "router_weights": router_weights, **routing.tensors,
    }  # fmt: skip
    sizes |= {"n": round_up(header.n, 8), "k": x.shape[1], "lead": header.lead}
    if weight.table is not None:
        sizes |= {"code_blocks": weight.blocks.shape[2], "table_rows": weight.table.shape[2]}
    _launch((weight.text, use), tensors, sizes, plan)


def _reordered(x: Tensor, order: Tensor, routing: Routing, sizes: dict[str, int]) -> Tensor:
    out = replay.empty(x, routing.rows, order.shape[1])
    ctas = sizes["most_blocks"] * routing.block_rows if routing.kind == "sorted" else routing.rows
    _launch(
        "reorder",
        {"x": x, "order": order, "out": out, **routing.tensors},
        sizes | {"x_columns": x.shape[1], "k": order.shape[1]},
        lambda machine: _only(
            ReorderSpec(arch=machine.arch.name, routing=routing.kind), max(ctas, 1)
        ),
    )
    return out


def add_up(
    parts: Tensor,
    out: Tensor,
    router_weights: Tensor | None,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    experts: int,
) -> None:
    (tokens, n), mapped = out.shape, expert_map is not None

    def plan(machine: Machine) -> tuple[object, Chooser]:
        options = {"mapped": mapped, "weighted": router_weights is not None}
        spec = SumSpec(arch=machine.arch.name, dtype=FLOATS[out.dtype], **options)
        return _only(spec, tokens * ceil_div(n, spec.roles.threads * spec.vector))

    tensors = {
        "parts": parts, "out": out, "router_weights": router_weights,
        "topk_ids": topk_ids.reshape(-1), "expert_map": expert_map,
    }  # fmt: skip
    spread = experts if expert_map is None else len(expert_map)
    sizes = {"experts": experts, "top_k": topk_ids.shape[1], "n": n, "all_experts": spread}
    _launch("sum", tensors, sizes, plan)


def delivering(
    out: Tensor | None,
    like: Tensor,
    shape: tuple[int, int],
    inputs: tuple[Tensor | None, ...],
    write: Callable[[Tensor], None],
    partly: bool = False,
) -> Tensor:
    """Run `write` on a matrix that is in vectors: `out` itself where that is safe.

    `partly` says that it leaves some rows alone, which keep `out`'s values or else are zero.
    """
    rows, n = shape
    if out is not None and in_vectors(out) and not library.shares_memory(out, inputs):
        if rows:
            write(out)
        return out
    padded = (like.new_zeros if partly else partial(replay.empty, like))(rows, round_up(n, 8))
    if partly and out is not None:
        padded[:, :n] = out
    if rows:
        write(padded)
    if out is not None:
        return out.copy_(padded[:, :n])
    return like.new_empty(shape).copy_(padded[:, :n]) if n % 8 else padded
