"""cutegen.merge_attention"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._tensor_checks import one_device
from cutegen.emitters.attention.plan_elementwise import plan_merge, plan_stack_merge
from cutegen.ops import _checks as check
from cutegen.ops._checks import FLOATS
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs

_WIDEST = 2048  # the largest head dim, since a CTA takes whole heads


def merge_attention(
    o_a: Tensor,
    lse_a: Tensor,
    o_b: Tensor | None = None,
    lse_b: Tensor | None = None,
    *more: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge the attention of the same queries over disjoint sets of keys into that over them all.

    Each part comes from an attention op with `return_lse=True`. Give attention sinks to only one of
    the parts, or they count several times. The parts are summed in float32 and rounded once.

    With only two tensors, they are stacks of any number of parts along their first dimension, as in
    FlashAttention's `flash_attn_combine`.

    Args:
        o_a: The first part's output: [batch, seq, heads, dim] or [tokens, heads, dim], in bfloat16,
            float16 or float32. `dim` is a multiple of 8 up to 2,048. A stack is [parts, ...].
        lse_a: The first part's natural log-sum-exp, or the stack's: float32, shaped like `o_a`
            without its last dimension. Where it is -inf, the part's output is not read.
        o_b: The second part's output, with the shape and dtype of `o_a`.
        lse_b: The second part's log-sum-exp, with the shape and dtype of `lse_a`.
        *more: The output and the log-sum-exp of each further part. All the parts are then copied
            into a stack, which a caller can avoid by giving `out=stack[i]` to the attention ops.
        out: A tensor with one part's shape, to receive the merged output. It may be one of the
            parts.
        out_dtype: The parts' dtype or float32; float32 parts also merge into bfloat16 or float16.
            The default is the dtype of `out`, or else the parts'.

    Returns:
        The merged output and its log-sum-exp, shaped like those of one part.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules.

    Examples:
        >>> q, k, v = torch.randn(3, 1, 64, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> first = cutegen.attention(q, k[:, :32], v[:, :32], return_lse=True)
        >>> second = cutegen.attention(q, k[:, 32:], v[:, 32:], return_lse=True)
        >>> o, lse = cutegen.merge_attention(*first, *second)
        >>> o.shape, lse.shape
        (torch.Size([1, 64, 8, 128]), torch.Size([1, 64, 8]))

        A stack of five float32 parts merges into bfloat16 in one launch.

        >>> parts, lses = torch.randn(5, 64, 8, 128).cuda(), torch.randn(5, 64, 8).cuda()
        >>> o, lse = cutegen.merge_attention(parts, lses, out_dtype=torch.bfloat16)
        >>> o.shape, o.dtype
        (torch.Size([64, 8, 128]), torch.bfloat16)
    """
    if out_dtype is not None:
        check.dtype("out_dtype", out_dtype, FLOATS)
    if more:
        results = _STACK_OP(out, *_stacked((o_a, lse_a, o_b, lse_b, *more)), out_dtype)
    elif o_b is None and lse_b is None:
        results = _STACK_OP(out, o_a, lse_a, out_dtype)
    else:
        results = _OP(out, o_a, lse_a, o_b, lse_b, out_dtype)
    return cast("tuple[Tensor, Tensor]", results)


def _stacked(tensors: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Check alternating outputs and log-sum-exps, and return a stack of each."""
    if len(tensors) % 2:
        raise ArgumentError(
            f"{len(tensors)} tensors are given; each part must have an output and a log-sum-exp"
        )
    names = ["o_a", "lse_a", "o_b", "lse_b", *(f"more[{i}]" for i in range(len(tensors) - 4))]
    named = dict(zip(names, tensors, strict=True))
    check.tensors(**named)
    _check_first(tensors[0], stacked=False)
    for index in range(0, len(tensors), 2):
        _check_part(tensors[0], names[index], names[index + 1], *tensors[index : index + 2])
    one_device(**named)
    return torch.stack(list(tensors[::2])), torch.stack(list(tensors[1::2]))


def _check_first(o_a: Tensor, stacked: bool) -> None:
    check.dtype("o_a", o_a.dtype, FLOATS)
    if o_a.dim() - stacked not in (3, 4) or o_a.shape[-1] % 8 or o_a.shape[-1] > _WIDEST:
        parts, cause = ("parts, ", "without o_b ") if stacked else ("", "")
        raise ArgumentError(
            f"o_a has shape {list(o_a.shape)}; {cause}it must be [{parts}batch, seq, heads, dim] "
            f"or [{parts}tokens, heads, dim], with a dim that is a multiple of 8 up to {_WIDEST}"
        )


def _check_part(o_a: Tensor, name: str, lse_name: str, values: Tensor, lse: Tensor) -> None:
    check.dtype(name, values.dtype, [o_a.dtype])
    check.matches(name, values, o_a.shape, f"{name} must match o_a")
    check.dtype(lse_name, lse.dtype, [torch.float32])
    check.matches(lse_name, lse, o_a.shape[:-1], "it has one value for each token and head of o_a")


def _outputs(call: Any, shape: tuple[int, ...]) -> Outputs:
    own, out = call.o_a.dtype, call.out
    allowed = list(FLOATS) if own == torch.float32 else [own, torch.float32]
    check.dtype("out_dtype", dtype := call.out_dtype or own, allowed)
    if out is not None:
        check.dtype("out", dtype := out.dtype, allowed)
        check.agrees(call.out_dtype, out)
        form = "[batch, seq, heads, dim]" if len(shape) == 4 else "[tokens, heads, dim]"
        check.shape("out", out, shape, form)
    return {"out": Output(shape, dtype), "lse": Output(shape[:-1], torch.float32)}


def _check_pair(call: Any) -> Outputs:
    _check_first(call.o_a, stacked=False)
    _check_part(call.o_a, "o_b", "lse_b", call.o_b, call.lse_b)
    _check_part(call.o_a, "o_a", "lse_a", call.o_a, call.lse_a)
    return _outputs(call, tuple(call.o_a.shape))


def _check_stack(call: Any) -> Outputs:
    _check_first(call.o_a, stacked=True)
    _check_part(call.o_a, "o_a", "lse_a", call.o_a, call.lse_a)
    return _outputs(call, tuple(call.o_a.shape[1:]))


_OP = Op(
    "merge_attention",
    "Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b, ScalarType? out_dtype=None",
    outputs=["out", "lse"],
    check=_check_pair,
    plan=plan_merge,
    unplanned=["out_dtype"],
)
_STACK_OP = Op(
    "merge_attention_stack",
    "Tensor o_a, Tensor lse_a, ScalarType? out_dtype=None",
    outputs=["out", "lse"],
    check=_check_stack,
    plan=plan_stack_merge,
    unplanned=["out_dtype"],
)
