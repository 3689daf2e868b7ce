"""cutegen.merge_attention"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.attention.plan_elementwise import plan_merge
from cutegen.ops import _checks as check
from cutegen.ops._checks import FLOATS
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs

_WIDEST = 2048  # a CTA takes whole heads


def merge_attention(
    o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge the attention of the same queries over two sets of keys into that over both.

    Args:
        o_a: [batch, seq, heads, dim] or [tokens, heads, dim]; bfloat16, float16 or float32.
        lse_a: Its float32 natural log-sum-exp, shaped like it without the last dimension.
        o_b: As o_a.
        lse_b: As lse_a.
        out: Receives the result. It may be o_a or o_b.

    Returns:
        The merged result and its log-sum-exp.
    """
    return cast(tuple[Tensor, Tensor], _OP(out, o_a, lse_a, o_b, lse_b))


def _check(call: Any) -> Outputs:
    o_a, o_b = call.o_a, call.o_b
    check.dtype("o_a", o_a.dtype, FLOATS)
    if o_a.dim() not in (3, 4) or o_a.shape[-1] % 8 or o_a.shape[-1] > _WIDEST:
        raise ArgumentError(
            f"o_a has shape {list(o_a.shape)}; it must be [batch, seq, heads, dim] or "
            f"[tokens, heads, dim], with a dim that is a multiple of 8 up to {_WIDEST}"
        )
    check.dtype("o_b", o_b.dtype, [o_a.dtype])
    check.shape("o_b", o_b, o_a.shape, "that of o_a")
    for name, lse in (("lse_a", call.lse_a), ("lse_b", call.lse_b)):
        check.dtype(name, lse.dtype, [torch.float32])
        check.shape(name, lse, o_a.shape[:-1], "that of o_a without its last dimension")
    check.output(call.out, o_a, o_a.shape, "that of o_a")
    shape = tuple(o_a.shape)
    return {"out": Output(shape, o_a.dtype), "lse": Output(shape[:-1], torch.float32)}


_OP = Op(
    "merge_attention",
    "Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b",
    outputs=["out", "lse"],
    check=_check,
    plan=plan_merge,
)
