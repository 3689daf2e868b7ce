"""cutegen.topk_indices"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.emitters.indexer.plan import MOST_KEYS, plan_topk
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs


def topk_indices(logits: Tensor, lengths: Tensor, k: int, *, out: Tensor | None = None) -> Tensor:
    """Return the positions of each row's k largest logits, in ascending order.

    The selection is exact for any values. Ties go to the lowest position, -0.0 equals 0.0, and NaN
    counts as -inf. A row with fewer than k logits gives all its positions and then -1.

    Args:
        logits: float32 [rows, columns], with at most 2^30 columns. What lies past a row's length is
            never read.
        lengths: int32 [rows], each row's number of logits. It is clamped to [0, columns].
        k: The positions to select from each row. Long rows are fastest with k up to 4,096.
        out: An int32 [rows, k] tensor to receive the positions.

    Returns:
        int32 [rows, k].

    Raises:
        ArgumentError: A shape, dtype, device or size breaks these rules.

    Examples:
        >>> logits = torch.randn(4, 100_000, device="cuda")
        >>> lengths = torch.tensor([100_000, 5000, 7, 0], device="cuda", dtype=torch.int32)
        >>> cutegen.topk_indices(logits, lengths, 2048).shape
        torch.Size([4, 2048])
    """
    return cast(Tensor, _OP(out, logits, lengths, as_int("k", k))[0])


def indices_output(call: Any, rows: Sequence[int], meaning: str) -> Outputs:
    """Check `k` and `out`, and return the output of an op that selects."""
    if not 1 <= call.k <= MOST_KEYS:
        raise ArgumentError(f"k is {call.k}; it must be between 1 and 2^30")
    if call.out is not None:
        check.dtype("out", call.out.dtype, [torch.int32])
        check.shape("out", call.out, (*rows, call.k), meaning)
    return {"out": Output((*rows, call.k), torch.int32)}


def _check(call: Any) -> Outputs:
    check.matrix("logits", call.logits, [torch.float32], "[rows, columns]")
    rows, columns = call.logits.shape
    if columns > MOST_KEYS:
        raise ArgumentError(f"logits has {columns} columns; it must have at most 2^30")
    check.dtype("lengths", call.lengths.dtype, [torch.int32])
    check.shape("lengths", call.lengths, (rows,), "[rows]")
    return indices_output(call, (rows,), "[rows, k]")


_OP = Op(
    "topk_indices",
    "Tensor logits, Tensor lengths, int k",
    outputs=["out"],
    check=_check,
    plan=plan_topk,
    fixed=["k"],
)
