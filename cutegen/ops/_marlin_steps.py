"""The launches of a Marlin GEMM. Their callers have checked the arguments."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import round_up
from cutegen.core.choice import Chooser, Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.choose import choose
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.reorder import ReorderSpec
from cutegen.emitters.quantize.per_token import PerTokenSpec
from cutegen.ops import _layouts as layouts
from cutegen.ops import _replay as replay
from cutegen.ops import _steps as steps
from cutegen.ops._checks import ALIGNMENT, FLOATS
from cutegen.ops._routes import Routing
from cutegen.quant.packed import Parts


def problem_of(
    weight: Parts, dtype: torch.dtype, rows: int, spread: int, use: MarlinVariant
) -> MarlinProblem:
    packing, n, k, lead = weight.header
    k = lead + k if weight.order is None else weight.order.shape[1]
    return MarlinProblem(rows, round_up(n, 8), k, FLOATS[dtype], packing, use, spread)


def multiply(
    x: Tensor,
    weight: Parts,
    routing: Routing,
    out: Tensor,
    use: MarlinVariant,
    bias: Tensor | None = None,
    router_weights: Tensor | None = None,
    only_x_pending: bool = False,
) -> None:
    """`out` is in vectors, with the channels rounded up to 8. `bias` is [E, N].

    `only_x_pending` says that this call's last launch made x, and found all else ready.
    """
    header, sizes = weight.header, routing.sizes() | {"experts": len(weight.blocks)}
    for name in ("blocks", "table", "visits"):
        part = getattr(weight, name)
        if part is not None and (not part.is_contiguous() or part.data_ptr() % ALIGNMENT):
            raise ArgumentError(f"the packed {name} must be contiguous and start on 16 bytes")
    if weight.order is not None:
        x, sizes["fan_out"] = _reordered(x, weight.order, routing, sizes), 1
    elif not layouts.in_whole_vectors(x):
        x = x.new_empty(x.shape).copy_(x)
    x_scale, lead = None, header.lead
    if use.tokens:
        (x, x_scale), lead = _quantized(x, use.tokens, lead), 0
    if bias is not None and header.n % 8 and not use.gated:
        bias = torch.nn.functional.pad(bias, (0, -header.n % 8))
    use = use._replace(
        routing=routing.kind,
        mapped=routing.tensors.get("expert_map") is not None,
        bias=None if bias is None else FLOATS[bias.dtype],
    )

    def plan(machine: Machine) -> tuple[object, Chooser]:
        problem = problem_of(weight, out.dtype, routing.rows, routing.spread, use)
        problem = replace(
            problem, block_rows=routing.block_rows, most_blocks=sizes.get("most_blocks", 0)
        )
        return problem, partial(choose, problem, machine)

    tensors = {
        "x": x, "packed": weight.blocks, "channel_scale": weight.channel_scale, "out": out,
        "table": weight.table, "visits": weight.visits, "x_scale": x_scale,
        "bias": bias, "router_weights": router_weights, **routing.tensors,
    }  # fmt: skip
    sizes |= {"n": round_up(header.n, 8), "k": x.shape[1], "lead": lead}
    sizes["only_x_pending"] = int(only_x_pending)
    if weight.table is not None:
        sizes |= {"code_blocks": weight.blocks.shape[2], "table_rows": weight.table.shape[2]}
    steps.launch((weight.text, use), tensors, sizes | _strides(weight), plan)


def _strides(weight: Parts) -> dict[str, tuple[int, ...]]:
    """The kernel addresses a block, a row of the table or a visit as a whole."""
    ranks = {"packed": (weight.blocks, 3), "table": (weight.table, 3), "visits": (weight.visits, 2)}
    return {f"{name}_strides": x.stride()[:n] for name, (x, n) in ranks.items() if x is not None}


def _reordered(x: Tensor, order: Tensor, routing: Routing, sizes: dict[str, int]) -> Tensor:
    out = replay.empty(x, routing.rows, order.shape[1])
    ctas = sizes["most_blocks"] * routing.block_rows if routing.kind == "sorted" else routing.rows
    steps.launch(
        "reorder",
        {"x": x, "order": order, "out": out, **routing.tensors},
        sizes | {"x_columns": x.shape[1], "k": order.shape[1]},
        lambda machine: steps.only(
            ReorderSpec(arch=machine.arch.name, routing=routing.kind), max(ctas, 1)
        ),
    )
    return out


def _quantized(x: Tensor, kind: DataType, lead: int) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    out = replay.empty(x, rows, round_up(lead + columns, 16), dtype=torch.uint8)
    scale = replay.empty(x, rows, dtype=torch.float32)

    def plan(machine: Machine) -> tuple[object, Chooser]:
        return steps.only(
            PerTokenSpec(arch=machine.arch.name, source=FLOATS[x.dtype], out=kind), rows
        )

    tensors = {"x": x, "out": out, "scale": scale}
    steps.launch(kind, tensors, {"columns": columns, "lead": lead}, plan)
    return out, scale
