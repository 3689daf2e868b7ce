"""Checks on packed experts and on their input, which fused_moe and fused_mlp share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, TYPES_8_BIT, TYPES_16_BIT
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.marlin import check_activations, check_input, checked_weight
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.packed import PackedExperts, PackedWeight
from cutegen.quant.row_major import PADDING, RowMajorWeight

QUANTIZED_INPUT = "Tensor? x_scale=None, ScalarType? out_dtype=None"


class Sizes(NamedTuple):
    """What a layer's two weights say about it."""

    experts: int
    n: int  # the channels of the gate/up GEMM
    hidden: int
    gated: bool
    operand: torch.dtype | None  # the dtype that the GEMMs multiply in, unless they are Marlin's
    scale_columns: int = 1  # of a quantized input


def quantized_input(
    experts: PackedExperts, x: Tensor, x_scale: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Any, ...]:
    """Return the values of QUANTIZED_INPUT, which the ops on Marlin's weights lack."""
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, TYPES_16_BIT)
    if not isinstance(experts._up, PackedWeight):
        return x_scale, out_dtype
    if x_scale is not None:
        raise _not_w8a8()
    if out_dtype is not None and isinstance(x, Tensor):
        check.dtype("out_dtype", out_dtype, [x.dtype])
    return ()


def _not_w8a8() -> ArgumentError:
    return ArgumentError("x_scale is given; only weights that were packed for W8A8 take it")


def tensors_of(experts: PackedExperts, activation_dtype: torch.dtype | None) -> tuple[Any, ...]:
    """Check that `activation_dtype` suits the experts, and return both weights' op arguments."""
    up, down = experts._up, experts._down
    if isinstance(up, PackedWeight) and isinstance(down, PackedWeight):
        check_activations(activation_dtype)
        return *up._parts, *down._parts
    if isinstance(up, RowMajorWeight) and isinstance(down, RowMajorWeight):
        _check_own_dtype(activation_dtype, up)
        return up.values, up.scales, up.input_scale, down.values, down.scales, down.input_scale
    assert isinstance(up, BlockwiseWeight) and isinstance(down, BlockwiseWeight)
    check.dtype("activation_dtype", E4M3 if activation_dtype is None else activation_dtype, [E4M3])
    return up.codes, up.scales, down.codes, down.scales


def _check_own_dtype(activation_dtype: torch.dtype | None, up: RowMajorWeight) -> None:
    if activation_dtype is not None and (up.scales is None or activation_dtype != up.dtype):
        raise ArgumentError(
            f"activation_dtype is {activation_dtype}, but the experts are {up.dtype}; it must "
            "be None, or for W8A8 experts their own dtype"
        )


def _inconsistent(up: Sequence[int], down: Sequence[int]) -> ArgumentError:
    return ArgumentError(
        f"experts is inconsistent: gate/up has shape {list(up)} and down has shape {list(down)}; "
        "expected [E, 2 * I, H] or [E, I, H], and [E, H, I]"
    )


def _sizes(up: Sequence[int], down: Sequence[int], *input: Any) -> Sizes:
    (experts, n, hidden), intermediate_size = up, down[2]
    if n not in (intermediate_size, 2 * intermediate_size) or tuple(down[:2]) != (experts, hidden):
        raise _inconsistent(up, down)
    return Sizes(experts, n, hidden, n > intermediate_size, *input)


def marlin_sizes(call: Any) -> Sizes:
    up, down = (
        (len(weight.blocks), weight.header.n, weight.header.k)
        for weight in (checked_weight(call, "up_"), checked_weight(call, "down_"))
    )
    return _sizes(up, down, None)


def blockwise_sizes(call: Any, codes: str = "codes") -> Sizes:
    """`codes` ends the names of the two arguments that hold the codes."""
    up = BlockwiseWeight(getattr(call, f"up_{codes}"), call.up_scales).checked().codes.shape
    down = BlockwiseWeight(getattr(call, f"down_{codes}"), call.down_scales).checked().codes.shape
    if down[2] % BLOCK or up[2] % 16:
        raise _inconsistent(up, down)
    return _sizes(up, down, E4M3, ceil_div(up[2], BLOCK))


def row_major(call: Any) -> tuple[RowMajorWeight, RowMajorWeight]:
    return (
        RowMajorWeight(call.up_values, call.up_scales, call.up_input_scale).checked(),
        RowMajorWeight(call.down_values, call.down_scales, call.down_input_scale).checked(),
    )


def row_major_sizes(call: Any) -> Sizes:
    up, down = row_major(call)
    (experts, n, padded_hidden), hidden = up.values.shape, down.values.shape[1]
    if not n or not hidden or padded_hidden != round_up(hidden, PADDING):
        raise _inconsistent(up.values.shape, down.values.shape)
    if up.dtype != down.dtype:
        raise ArgumentError(
            f"experts is inconsistent: gate/up is {up.dtype} and down is {down.dtype}"
        )
    return _sizes((experts, n, hidden), down.values.shape, up.dtype)


def check_tokens(call: Any, sizes: Sizes) -> Outputs:
    """Check `x`, `out` and any arguments of QUANTIZED_INPUT, and return the output."""
    x, x_scale, dtype = call.x, getattr(call, "x_scale", None), getattr(call, "out_dtype", None)
    if x_scale is None:
        check_input(x, sizes.hidden)
        if sizes.operand in TYPES_16_BIT and x.dtype != sizes.operand:
            raise ArgumentError(f"x is {x.dtype}; it must have the experts' dtype, {sizes.operand}")
        check.dtype("out_dtype", dtype := dtype or x.dtype, [x.dtype])
    elif sizes.operand in TYPES_8_BIT:
        check.matrix("x", x, [sizes.operand], "[tokens, hidden]")
        check.shape("x", x, (x.shape[0], sizes.hidden), "[tokens, hidden]")
        check.dtype("x_scale", x_scale.dtype, [torch.float32])
        check.shape("x_scale", x_scale, (x.shape[0], sizes.scale_columns), "[tokens, blocks]")
        dtype = dtype or (torch.bfloat16 if call.out is None else call.out.dtype)
        check.dtype("out_dtype", dtype, TYPES_16_BIT)
    else:
        raise _not_w8a8()
    if call.out is not None:
        check.dtype("out", call.out.dtype, [dtype])
        check.shape("out", call.out, x.shape, "[tokens, hidden]")
    return {"out": Output(tuple(x.shape), dtype)}
