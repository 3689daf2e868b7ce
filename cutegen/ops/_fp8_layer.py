"""fused_moe on FP8 experts with 128 x 128 scales, and FP8 activations.

Every intermediate has one row for each route, sorted by expert with no padding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.core.choice import Chooser, Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm.problem import GroupedVariant
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops import _replay as replay
from cutegen.ops import _routes as routes
from cutegen.ops import _steps as steps
from cutegen.ops._checks import E4M3, FLOATS, HALVES
from cutegen.ops._routes import Routes
from cutegen.ops.grouped import multiply
from cutegen.quant.blockwise import BlockwiseWeight


def _layer(tracing: bool, out: Tensor | None, x: Tensor, *arguments: Any) -> Tensor:
    up, down = (BlockwiseWeight(*arguments[i : i + 2]).checked() for i in (0, 2))
    layer, (experts, n, hidden), inner = (
        Routes(*arguments[4:11]),
        up.codes.shape,
        down.codes.shape[2],
    )
    power_of_two = any(arguments[11:])  # the dispatcher drops an argument that has its default
    fit = n in (inner, 2 * inner) and down.codes.shape[:2] == (experts, hidden)
    if not fit or inner % BLOCK or hidden % 16:
        raise ArgumentError(f"experts has the halves {up} and {down}, which do not fit")
    check.matrix("x", x, HALVES, "[M, K]")
    check.shape("x", x, (x.shape[0], hidden), "[M, K]")
    layer.check(x, out, experts, n, gated=n > inner)
    weights = {
        "weight": up.codes,
        "scales": up.scales,
        "down": down.codes,
        "down's scales": down.scales,
    }
    check.one_gpu(tracing=tracing, x=x, **weights, **layer.tensors(), out=out)
    if tracing:
        return x.new_empty(x.shape)
    return layer.deliver(x, out, partial(_write, x, up, down, layer, power_of_two))


def _write(
    x: Tensor,
    up: BlockwiseWeight,
    down: BlockwiseWeight,
    layer: Routes,
    power_of_two: bool,
    out: Tensor,
) -> None:
    (experts, hidden, inner), rows = down.codes.shape, layer.topk_ids.numel()
    weights = routes.router_weights(layer.topk_weights)
    places, offsets = routes.place(layer.topk_ids, layer.expert_map, experts)
    local_rows = rows * experts // layer.spread(experts)
    biases = [
        None if b is None else b.float().contiguous() for b in (layer.up_bias, layer.down_bias)
    ]

    tokens, middle = _quantized_rows(x, rows, hidden), _quantized_rows(x, rows, inner)
    _scatter(layouts.usable(x), *tokens, places, weights if layer.on_input else None, power_of_two)
    gated = up.codes.shape[1] > inner
    use = GroupedVariant("offsets", DataType.e4m3, None, layer.activation, gated, power_of_two)
    multiply(
        *tokens, up.codes, up.scales, offsets, middle[0], use, local_rows, biases[0], middle[1]
    )
    parts, use = replay.empty(x, rows, hidden), GroupedVariant("offsets", FLOATS[x.dtype])
    multiply(*middle, down.codes, down.scales, offsets, parts, use, local_rows, biases[1])
    routes.add_up(parts, out, None if layer.on_input else weights, layer, experts, places)


def _quantized_rows(like: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The scales have the layout that the GEMM reads fastest."""
    scales = replay.empty(like, ceil_div(columns, BLOCK), round_up(rows, 4), dtype=torch.float32)
    return replay.empty(like, rows, columns, dtype=E4M3), scales.T[:rows]


def _scatter(
    x: Tensor,
    out: Tensor,
    scale: Tensor,
    places: Tensor,
    weights: Tensor | None,
    power_of_two: bool,
) -> None:
    tokens, columns = x.shape

    def plan(machine: Machine) -> tuple[object, Chooser]:
        options = {"routed": True, "weighted": weights is not None, "power_of_two": power_of_two}
        spec = QuantizeSpec(arch=machine.arch.name, source=FLOATS[x.dtype], block_rows=1, **options)
        return steps.only(spec, ceil_div(tokens, spec.tile_rows) * ceil_div(columns, BLOCK))

    matrices = {"x": x[None], "out": out[None], "scale": scale[None]}
    sizes = {"rows": tokens, "columns": columns, "top_k": len(places) // tokens}
    tensors = {**matrices, "places": places, "router_weights": weights}
    steps.launch(("scatter", power_of_two), tensors, sizes, plan)


OP = library.register_with_out(
    "fused_moe_fp8",
    "Tensor x, Tensor up_codes, Tensor up_scales, Tensor down_codes, Tensor down_scales, "
    f"{routes.SCHEMA}, bool power_of_two=False",
    replay.replayed(partial(_layer, False)),
    partial(_layer, True),
)
