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

_WIDEST = 2048  # the largest head dim, since a CTA takes whole heads


def merge_attention(
    o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge the attention of the same queries over two disjoint sets of keys into that over both.

    Each part comes from `attention` or `paged_attention` with `return_lse=True`. Give attention
    sinks to only one of the parts, or they count twice.

    Args:
        o_a: The first part's output: [batch, seq, heads, dim] or [tokens, heads, dim], in bfloat16,
            float16 or float32. `dim` is a multiple of 8 up to 2,048.
        lse_a: The first part's natural log-sum-exp: float32 [batch, seq, heads] or [tokens, heads].
        o_b: The second part's output, with the shape and dtype of `o_a`.
        lse_b: The second part's log-sum-exp, with the shape and dtype of `lse_a`.
        out: A tensor with the shape and dtype of `o_a`, to receive the merged output. It may be
            `o_a` or `o_b`.

    Returns:
        The merged output and its log-sum-exp, shaped like `o_a` and `lse_a`.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 64, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> first = cutegen.attention(q, k[:, :32], v[:, :32], return_lse=True)
        >>> second = cutegen.attention(q, k[:, 32:], v[:, 32:], return_lse=True)
        >>> o, lse = cutegen.merge_attention(*first, *second)
        >>> o.shape, lse.shape
        (torch.Size([1, 64, 8, 128]), torch.Size([1, 64, 8]))
    """
    return cast("tuple[Tensor, Tensor]", _OP(out, o_a, lse_a, o_b, lse_b))


def _check(call: Any) -> Outputs:
    o_a, o_b = call.o_a, call.o_b
    check.dtype("o_a", o_a.dtype, FLOATS)
    if o_a.dim() not in (3, 4) or o_a.shape[-1] % 8 or o_a.shape[-1] > _WIDEST:
        raise ArgumentError(
            f"o_a has shape {list(o_a.shape)}; it must be [batch, seq, heads, dim] or "
            f"[tokens, heads, dim], with a dim that is a multiple of 8 up to {_WIDEST}"
        )
    check.dtype("o_b", o_b.dtype, [o_a.dtype])
    check.matches("o_b", o_b, o_a.shape, "o_b must match o_a")
    for name, lse in (("lse_a", call.lse_a), ("lse_b", call.lse_b)):
        check.dtype(name, lse.dtype, [torch.float32])
        check.matches(name, lse, o_a.shape[:-1], "it has one value for each token and head of o_a")
    form = "[batch, seq, heads, dim]" if o_a.dim() == 4 else "[tokens, heads, dim]"
    check.output(call.out, o_a, o_a.shape, form)
    shape = tuple(o_a.shape)
    return {"out": Output(shape, o_a.dtype), "lse": Output(shape[:-1], torch.float32)}


_OP = Op(
    "merge_attention",
    "Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b",
    outputs=["out", "lse"],
    check=_check,
    plan=plan_merge,
)
