"""cutegen.index_blocks"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.emitters.indexer.blocks import BLOCK_SIZES, HEAD_CLASSES
from cutegen.emitters.indexer.plan import WORKSPACE_BYTES
from cutegen.emitters.indexer.plan_blocks import plan_index_blocks
from cutegen.ops import _checks as check
from cutegen.ops import _index_checks as rules
from cutegen.ops._define import Op
from cutegen.ops._signature import Outputs
from cutegen.ops.topk import indices_output


def index_blocks(
    q: Tensor,
    keys: Tensor,
    page_table: Tensor,
    ends: Tensor,
    k: int,
    *,
    block_size: int,
    first_blocks: int = 0,
    local_blocks: int = 0,
    cu_seqlens_q: Tensor | None = None,
    max_keys: int | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    out: Tensor | None = None,
) -> Tensor:
    """Choose the k blocks of keys that each token and head attends to, as MiniMax-M3 does.

    A block's score is the largest `q[t, h] @ key` among its keys that token t sees. The selection
    among the scores is that of `topk_indices`: it is exact, and ties go to the lowest block.

    Args:
        q: bfloat16 or float16 [tokens, heads, dim], with 1 to 8 heads and a dim of 64 or 128.
        keys: The paged cache [pages, page_size, dim] of the indexer's single key head, in the dtype
            of `q`. `page_size` is a multiple of 16.
        page_table: int32 [requests, pages]. A page outside the cache gives unspecified scores.
        ends: int32 [tokens]. Token t sees its request's first `ends[t]` keys, or as many as a row
            of `page_table` reaches.
        k: The blocks to choose for each token and head.
        block_size: The keys in a block: 16, 32, 64 or 128.
        first_blocks: So many of a token's first blocks are always among its k.
        local_blocks: So many of a token's last blocks are always among its k.
        cu_seqlens_q: int32 [requests + 1], where each request's tokens begin. A token outside it
            sees no keys. By default each token is a request.
        max_keys: A token sees at most this many keys. By default that is all that it can reach. A
            tight bound fits more tokens into each chunk.
        workspace_bytes: The most memory for scores. The tokens are scored and selected in as many
            chunks as that needs, and at least one token must fit.
        out: An int32 [tokens, heads, k] tensor to receive the result.

    Returns:
        int32 [tokens, heads, k], as attention's `block_indices` takes them: blocks numbered within
        the request, ascending, and then -1 if the token sees fewer than k blocks.

    Raises:
        ArgumentError: A shape, dtype, device or size breaks these rules, or the keys are not
            aligned to 16 bytes.

    Examples:
        >>> q = torch.randn(2, 4, 128, device="cuda", dtype=torch.bfloat16)
        >>> keys = torch.randn(64, 128, 128, device="cuda", dtype=torch.bfloat16)
        >>> table = torch.arange(64, device="cuda", dtype=torch.int32).view(2, 32)
        >>> ends = torch.tensor([4096, 3000], device="cuda", dtype=torch.int32)
        >>> cutegen.index_blocks(q, keys, table, ends, 16, block_size=128, local_blocks=1).shape
        torch.Size([2, 4, 16])
    """
    counts = (
        as_int("k", k),
        as_int("block_size", block_size),
        as_int("first_blocks", first_blocks, minimum=0),
        as_int("local_blocks", local_blocks, minimum=0),
    )
    max_keys = None if max_keys is None else rules.size("max_keys", max_keys)
    limits = max_keys, as_int("workspace_bytes", workspace_bytes)
    return cast(Tensor, _OP(out, q, keys, page_table, ends, cu_seqlens_q, *counts, *limits)[0])


def _check(call: Any) -> Outputs:
    q, keys = call.q, call.keys
    rules.check_queries(q, [torch.bfloat16, torch.float16], max(HEAD_CLASSES))
    check.dtype("keys", keys.dtype, [q.dtype])
    if keys.dim() != 3 or keys.shape[2] != q.shape[2]:
        raise ArgumentError(
            f"keys has shape {list(keys.shape)}; it must be [pages, page_size, {q.shape[2]}]"
        )
    rules.check_page_size("keys", keys)
    rules.check_page_table(call)
    rules.check_bounds(call, ends=call.ends)
    if call.block_size not in BLOCK_SIZES:
        raise ArgumentError(f"block_size is {call.block_size}; it must be one of {BLOCK_SIZES}")
    outputs = indices_output(call, q.shape[:2], "[tokens, heads, k]")
    first, local = call.first_blocks, call.local_blocks
    if min(first, local) < 0 or first + local > call.k:
        raise ArgumentError(
            f"first_blocks is {first} and local_blocks is {local}; each must be at least 0, and "
            f"their sum at most k = {call.k}"
        )
    return outputs


_OP = Op(
    "index_blocks",
    "Tensor q, Tensor keys, Tensor page_table, Tensor ends, Tensor? cu_seqlens_q, int k, "
    "int block_size, int first_blocks, int local_blocks, SymInt? max_keys, int workspace_bytes",
    outputs=["out"],
    check=_check,
    plan=plan_index_blocks,
    fixed=["k", "block_size", "first_blocks", "local_blocks", "workspace_bytes"],
)
