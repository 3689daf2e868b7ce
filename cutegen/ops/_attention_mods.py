"""The torch ops behind `score_mod` and `mask_mod`, one for each attention op."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cutegen._errors import ArgumentError
from cutegen.core.expr import MASK_MOD, SCORE_MOD
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._execute import Results
from cutegen.ops._functions import TracedOp
from cutegen.ops._signature import Outputs
from cutegen.ops.block_mask import BlockMask, mask_sizes


class WithMods:
    """An attention op's form that takes users' functions."""

    def __init__(self, op: Op, name: str) -> None:
        options = dict(op.options)
        options["check"] = partial(_check, options["check"])
        longer = Op("", f"{op.schema}, Tensor? block_mask", register=False, **options)
        self._op = TracedOp(longer, name, [SCORE_MOD, MASK_MOD], "mod_args")
        names = [each.name for each in op.signature.parameters]
        self._page_table = names.index("page_table") if "page_table" in names else None

    def __call__(self, mods: Sequence[Any], arguments: Sequence[Any]) -> Results:
        """Take score_mod, mask_mod, mod_args and block_mask, and the plain op's arguments."""
        score_mod, mask_mod, mod_args, block_mask = mods
        table = None
        if block_mask is not None:
            check.instance("block_mask", block_mask, BlockMask, "cutegen.create_block_mask")
            _, q, k, _, cu_seqlens_q = arguments[:5]
            page_table = None if self._page_table is None else arguments[self._page_table]
            check.tensors(q=q, k=k)
            check.tensors(optional=True, page_table=page_table, cu_seqlens_q=cu_seqlens_q)
            sizes = mask_sizes(q, k, page_table, cu_seqlens_q)
            mask_mod, mod_args, table = block_mask._for_call(mask_mod, mod_args, sizes)
        return self._op((score_mod, mask_mod), mod_args, *arguments, table)


def _check(check_plain: Callable[[Any], Outputs], call: Any) -> Outputs:
    if call.mask is not None and call.mask_mod is not None:
        raise ArgumentError(
            "mask is given with mask_mod; give the tensor in mod_args, and let the function load it"
        )
    if (table := call.block_mask) is not None:
        check.dtype("block_mask", table.dtype, [torch.int32])
        if call.mask_mod is None or table.dim() != 3:
            raise ArgumentError("block_mask must come from create_block_mask, with its mask_mod")
    return check_plain(call)
