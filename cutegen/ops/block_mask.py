"""cutegen.create_block_mask and cutegen.BlockMask"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.core import steps
from cutegen.core.expr import MASK_MOD
from cutegen.core.symbolic import minimum
from cutegen.emitters.attention.block_mask import MaskSizes
from cutegen.emitters.attention.plan import LONGEST, plan_block_mask
from cutegen.emitters.attention.problem import check_heads
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._functions import TracedOp
from cutegen.ops._signature import Output, Outputs
from cutegen.ops._tracing import describe

_COUNTS = "kv_lens", "seqused_q", "seqused_k", "cache_leftpad"


class BlockMask:
    """The blocks that a `mask_mod` hides or leaves whole, as `create_block_mask` returns them.

    It also holds the function and its arguments, so a call needs only `block_mask=`.

    Examples:
        >>> q = torch.randn(1, 512, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> blocks = cutegen.create_block_mask(lambda b, h, q_pos, kv_pos: kv_pos <= q_pos, q, q)
        >>> isinstance(blocks, cutegen.BlockMask)
        True
    """

    def __init__(
        self, table: Tensor, mask_mod: Any, mod_args: Mapping[str, Any], sizes: MaskSizes
    ) -> None:
        self._table, self._mask_mod, self._sizes = table, mask_mod, sizes
        self._text, parameters = describe(mask_mod, MASK_MOD)
        self._args = {name: mod_args.get(name, default) for name, default in parameters}

    def __repr__(self) -> str:
        return f"<BlockMask for {self._sizes}>"

    def _for_call(self, mask_mod: Any, mod_args: Any, sizes: MaskSizes) -> tuple[Any, Any, Tensor]:
        """Return a call's mask_mod, mod_args and table, after checking that the table fits it."""
        if tuple(sizes) != tuple(self._sizes):
            raise ArgumentError(f"block_mask was built for {self._sizes}, but the call has {sizes}")
        mask_mod = self._mask_mod if mask_mod is None else mask_mod
        if describe(mask_mod, MASK_MOD)[0] != self._text:
            raise ArgumentError(
                "mask_mod differs from the function that block_mask was built from; build it again"
            )
        if mod_args is None or not isinstance(mod_args, dict | Mapping):  # the op refuses the rest
            return mask_mod, self._args if mod_args is None else mod_args, self._table
        for name, own in self._args.items():
            if not _is_same(mod_args.get(name, own), own):
                raise ArgumentError(
                    f"mod_args[{name!r}] is not the value that block_mask was built with; leave it "
                    "out, or build the block mask again"
                )
        return mask_mod, {**mod_args, **self._args}, self._table


def _is_same(given: Any, own: Any) -> bool:
    if isinstance(given, Tensor) or isinstance(own, Tensor):
        return given is own
    return bool(given == own)


def create_block_mask(
    mask_mod: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    mod_args: Mapping[str, Any] | None = None,
) -> BlockMask:
    """Find the blocks that a `mask_mod` hides or leaves whole, once for many attention calls.

    A call with `mask_mod` builds this table for itself. A model's layers can instead share one,
    whatever their head dims, dtypes and other options. It is built on the device, with no host
    synchronization, and takes 12 bytes for each 256 queries and 64 keys.

    Build it again when a tensor in `mod_args` changes its contents, or inside the CUDA graph that
    uses it. A sequence whose lengths have changed still gets the right result, but skips no block.

    Args:
        mask_mod: `mask_mod(batch, head, q_pos, kv_pos)`, as `attention` takes it.
        q: The calls' queries, of which only the shape and the device count.
        k: The calls' keys or their cache, of which only the shape counts.
        page_table: The page table of `paged_attention`, of which only the shape counts.
        kv_lens: [batch] int32 or int64: the `kv_lens` of `paged_attention`, or the `cache_seqlens`
            of `kvcache_attention`.
        cu_seqlens_q: [batch + 1] int32 or int64: the sequences' bounds in `q`.
        cu_seqlens_k: [batch + 1] int32 or int64: their bounds in `k`, if it is not a cache.
        seqused_q: [batch] int32 or int64: the queries in use.
        seqused_k: [batch] int32 or int64: the end of the keys in use, if `k` is not a cache.
        cache_leftpad: [batch] int32 or int64: the keys of left padding.
        mod_args: The tensors and numbers for the function's keyword-only parameters.

    Returns:
        The `block_mask` for calls with these shapes and lengths.

    Raises:
        ArgumentError: The function cannot be traced, or an argument breaks the ops' rules.

    Examples:
        >>> def same_document(batch, head, q_pos, kv_pos, *, document):
        ...     return document[q_pos] == document[kv_pos]
        >>> q, k, v = torch.randn(3, 1, 512, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> document = torch.arange(512, device="cuda") // 200
        >>> blocks = cutegen.create_block_mask(same_document, q, k, mod_args={"document": document})
        >>> cutegen.attention(q, k, v, block_mask=blocks).shape
        torch.Size([1, 512, 8, 128])
    """
    describe(mask_mod, MASK_MOD)  # refuses None, which the op would take for no function
    (table,) = _OP(
        (mask_mod,), mod_args, q, k, page_table, kv_lens, cu_seqlens_q, cu_seqlens_k, seqused_q,
        seqused_k, cache_leftpad,
    )  # fmt: skip
    assert table is not None
    sizes = mask_sizes(q, k, page_table, cu_seqlens_q)
    return BlockMask(table, mask_mod, {} if mod_args is None else mod_args, sizes)


def mask_sizes(q: Any, k: Any, page_table: Any, cu_seqlens_q: Any) -> MaskSizes:
    """Return the sizes of an attention call that its block mask depends on."""
    varlen = cu_seqlens_q is not None
    if q.dim() != (3 if varlen else 4) or k.dim() not in (q.dim(), 4):
        raise ArgumentError(
            f"q has shape {list(q.shape)} and k {list(k.shape)}; they must be [batch, seq, heads, "
            "dim], or [tokens, heads, dim] with cu_seqlens_q, unless k is a cache"
        )
    keys = k.shape[-3]
    if page_table is not None:
        check.matrix("page_table", page_table, check.INDICES, "[batch, max_pages]")
        keys = minimum(page_table.shape[1] * keys, LONGEST)
    sequences = cu_seqlens_q.numel() - 1 if varlen else q.shape[0]
    return MaskSizes(sequences, q.shape[-3], keys, q.shape[-2], k.shape[-2], varlen)


def _check_lengths(call: Any, sizes: MaskSizes) -> None:
    if call.kv_lens is None:
        is_whole = call.page_table is None and sizes.varlen == (call.cu_seqlens_k is not None)
        is_whole = is_whole and call.k.dim() == call.q.dim()
    else:
        is_whole = call.k.dim() == 4 and call.cu_seqlens_k is None and call.seqused_k is None
    if not is_whole:
        raise ArgumentError(
            "the lengths are not those of an attention call. A cache takes kv_lens, and page_table "
            "if it has pages; other keys take seqused_k, and cu_seqlens_k along with cu_seqlens_q"
        )
    for name in ("cu_seqlens_q", "cu_seqlens_k", *_COUNTS):
        if (tensor := getattr(call, name)) is not None:
            check.dtype(name, tensor.dtype, check.INDICES)
            if name in _COUNTS:
                check.shape(name, tensor, (sizes.sequences,), "[batch]")
            else:
                check.shape(name, tensor, (max(sizes.sequences + 1, 1),), "[batch + 1]")


def _check(call: Any) -> Outputs:
    if call.mask_mod is None:
        raise ArgumentError("mask_mod is None; it must be a function")
    for name in ("q", "k"):
        allowed = (*check.FLOATS, *check.TYPES_8_BIT, torch.uint8)
        check.dtype(name, getattr(call, name).dtype, allowed)
    sizes = mask_sizes(call.q, call.k, call.page_table, call.cu_seqlens_q)
    _check_lengths(call, sizes)
    check_heads(sizes.heads, sizes.kv_heads, call.q.shape[-1], call.k.shape[-1])
    function = steps.parse(call.mask_mod)
    used = {MASK_MOD.inputs[x.value].name for x in function.steps if x.op == "input"}
    by_sequence = "batch" in used or any(getattr(call, name) is not None for name in _COUNTS)
    return {"table": Output(sizes.table_shape(by_sequence, "head" in used), torch.int32)}


_OP = TracedOp(
    Op(
        "",
        "Tensor q, Tensor k, Tensor? page_table, Tensor? kv_lens, Tensor? cu_seqlens_q, "
        "Tensor? cu_seqlens_k, Tensor? seqused_q, Tensor? seqused_k, Tensor? cache_leftpad",
        outputs=["table"],
        check=_check,
        plan=plan_block_mask,
        register=False,
    ),
    "create_block_mask",
    [MASK_MOD],
    "mod_args",
)
