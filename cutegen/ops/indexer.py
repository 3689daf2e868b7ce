"""cutegen.index_topk, cutegen.index_logits and cutegen.append_index_keys"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._numbers import as_int
from cutegen.emitters.indexer.plan import (
    WORKSPACE_BYTES,
    plan_append_keys,
    plan_index_topk,
    plan_logits,
)
from cutegen.ops import _checks as check
from cutegen.ops import _index_checks as rules
from cutegen.ops._checks import FLOATS, INDICES
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs
from cutegen.ops.topk import indices_output


def index_topk(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    ends: Tensor,
    k: int,
    *,
    key_scales: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    as_slots: bool = False,
    max_keys: int | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    out: Tensor | None = None,
) -> Tensor:
    """Choose the k keys that each token attends to, as DeepSeek's lightning indexer does.

    The result is that of `topk_indices` on `index_logits`, but the logits never take more than
    `workspace_bytes`: the tokens are scored and selected in as many chunks as that needs.

    Args:
        q: float8_e4m3fn [tokens, heads, dim], with 1 to 64 heads and a dim of 64 or 128.
        weights: float32 [tokens, heads], which may be negative. Fold the queries' scales into them.
        keys: Contiguous float8_e4m3fn keys [keys, dim], or with `page_table` the uint8 cache
            [pages, page_size, dim + 4] that `append_index_keys` writes.
        ends: int32 [tokens]. Token t sees the keys from `starts[t]` up to, but not including,
            `ends[t]`. Both are clamped to the keys, or to what a row of `page_table` reaches.
        k: The keys to choose for each token.
        key_scales: float32 [keys], for contiguous keys only.
        starts: int32 [tokens]. The default is 0 for every token.
        page_table: int32 [requests, pages]. A page outside the cache gives unspecified logits.
        cu_seqlens_q: int32 [requests + 1], where each request's tokens begin, for a paged cache
            only. A token outside it sees no keys. By default each token is a request.
        as_slots: Return each key's slot, `page * page_size + offset`, or for contiguous keys its
            row, in the order of the positions. A key in a page outside the cache gives -1.
        max_keys: A token sees at most this many keys from its start. By default that is all that
            it can reach. A tight bound fits more tokens into each chunk.
        workspace_bytes: The most memory for logits. A token takes 4.125 bytes for each of
            `max_keys`, and at least one token must fit.
        out: An int32 [tokens, k] tensor to receive the result.

    Returns:
        int32 [tokens, k]: positions counted from each token's start, ascending, and then -1 if it
        sees fewer than k keys.

    Raises:
        ArgumentError: A shape, dtype, device or size breaks these rules, or `keys` is not aligned
            to 16 bytes.

    Examples:
        >>> cache = torch.zeros(128, 64, 132, device="cuda", dtype=torch.uint8)
        >>> new_keys = torch.randn(8192, 128, device="cuda", dtype=torch.bfloat16)
        >>> cutegen.append_index_keys(new_keys, cache, torch.arange(8192, device="cuda"))
        >>> q = torch.randn(2, 64, 128, device="cuda").to(torch.float8_e4m3fn)
        >>> weights = torch.randn(2, 64, device="cuda")
        >>> table = torch.arange(128, device="cuda", dtype=torch.int32).view(2, 64)
        >>> ends = torch.tensor([4096, 3000], device="cuda", dtype=torch.int32)
        >>> cutegen.index_topk(q, weights, cache, ends, 2048, page_table=table, as_slots=True).shape
        torch.Size([2, 2048])
    """
    check.flag("as_slots", as_slots)
    tensors = q, weights, keys, ends, key_scales, starts, page_table, cu_seqlens_q
    max_keys = None if max_keys is None else rules.size("max_keys", max_keys)
    options = as_int("k", k), as_slots, max_keys, as_int("workspace_bytes", workspace_bytes)
    return cast(Tensor, _TOPK(out, *tensors, *options)[0])


def index_logits(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    ends: Tensor,
    *,
    max_keys: int,
    key_scales: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Compute the lightning indexer's logits, which DeepGEMM calls MQA logits.

    The logit of token t and key j is `scale[j] * sum(weights[t, h] * relu(q[t, h] @ keys[j]))`,
    with the sum over the heads h.

    Args:
        q: float8_e4m3fn [tokens, heads, dim], with 1 to 64 heads and a dim of 64 or 128.
        weights: float32 [tokens, heads], which may be negative. Fold the queries' scales into them.
        keys: Contiguous float8_e4m3fn keys [keys, dim], or with `page_table` the uint8 cache
            [pages, page_size, dim + 4] that `append_index_keys` writes.
        ends: int32 [tokens]. Token t sees the keys from `starts[t]` up to, but not including,
            `ends[t]`. Both are clamped to the keys, or to what a row of `page_table` reaches.
        max_keys: The result's columns. A token sees at most this many keys from its start.
        key_scales: float32 [keys], for contiguous keys only.
        starts: int32 [tokens]. The default is 0 for every token.
        page_table: int32 [requests, pages]. A page outside the cache gives unspecified logits.
        cu_seqlens_q: int32 [requests + 1], where each request's tokens begin, for a paged cache
            only. A token outside it sees no keys. By default each token is a request.
        out: A float32 [tokens, max_keys] tensor to receive the logits.

    Returns:
        float32 [tokens, max_keys]. Column 0 of a row is the token's first key, and the columns past
        its last key are unspecified.

    Raises:
        ArgumentError: A shape, dtype, device or size breaks these rules, or `keys` is not aligned
            to 16 bytes.

    Examples:
        >>> q = torch.randn(16, 32, 128, device="cuda").to(torch.float8_e4m3fn)
        >>> keys = torch.randn(500, 128, device="cuda").to(torch.float8_e4m3fn)
        >>> weights, scales = torch.randn(16, 32, device="cuda"), torch.ones(500, device="cuda")
        >>> ends = torch.arange(485, 501, device="cuda", dtype=torch.int32)  # Causal prefill.
        >>> cutegen.index_logits(q, weights, keys, ends, max_keys=500, key_scales=scales).shape
        torch.Size([16, 500])
    """
    tensors = q, weights, keys, ends, key_scales, starts, page_table, cu_seqlens_q
    return cast(Tensor, _LOGITS(out, *tensors, rules.size("max_keys", max_keys))[0])


def append_index_keys(
    keys: Tensor, cache: Tensor, slots: Tensor, *, power_of_two: bool = True
) -> None:
    """Quantize new keys to FP8, and write them into the indexer's paged cache in vLLM's format.

    A key's scale is `max(amax, 1e-4) / 448`, and its codes are its values divided by the scale. A
    page has two planes: `page_size * dim` bytes of codes, and then `page_size` float32 scales. So
    `cache[page, slot]` is not one key.

    Args:
        keys: [tokens, dim] in bfloat16, float16 or float32, with a dim of 64 or 128.
        cache: uint8 [pages, page_size, dim + 4], which is written in place. `page_size` is a
            multiple of 16. Each page must be contiguous and start on a multiple of 16 bytes.
        slots: int32 or int64 [tokens]: `page * page_size + offset` for each token. A token whose
            slot is -1, or otherwise outside the cache, is skipped. No two tokens may share a slot.
        power_of_two: Round each scale up to a power of two, as vLLM's "ue8m0" scale format does.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules, or the cache is not aligned.

    Examples:
        >>> cache = torch.zeros(4, 64, 132, device="cuda", dtype=torch.uint8)
        >>> keys = torch.randn(3, 128, device="cuda", dtype=torch.bfloat16)
        >>> cutegen.append_index_keys(keys, cache, torch.tensor([128, 129, -1], device="cuda"))
    """
    check.flag("power_of_two", power_of_two)
    _APPEND(cache, keys, slots, power_of_two)


def _check_topk(call: Any) -> Outputs:
    rules.check_inputs(call)
    return indices_output(call, call.q.shape[:1], "[tokens, k]")


def _check_logits(call: Any) -> Outputs:
    rules.check_inputs(call)
    shape = call.q.shape[0], call.max_keys
    check.output(call.out, call.weights, shape, "[tokens, max_keys]")
    return {"out": Output(shape, torch.float32)}


def _check_append(call: Any) -> Outputs:
    check.matrix("keys", call.keys, FLOATS, "[tokens, dim]")
    rules.check_dim("keys", call.keys)
    rules.check_cache("cache", call.cache, call.keys.shape[1])
    check.dtype("slots", call.slots.dtype, INDICES)
    check.matches("slots", call.slots, call.keys.shape[:1], "each key has one slot")
    return {}


_INPUTS = (
    "Tensor q, Tensor weights, Tensor keys, Tensor ends, Tensor? key_scales, Tensor? starts, "
    "Tensor? page_table, Tensor? cu_seqlens_q"
)
_TOPK = Op(
    "index_topk",
    f"{_INPUTS}, int k, bool as_slots, SymInt? max_keys, int workspace_bytes",
    outputs=["out"],
    check=_check_topk,
    plan=plan_index_topk,
    fixed=["k", "workspace_bytes"],
    fp8=["q", "keys"],
    packed={"keys": "page_table"},
)
_LOGITS = Op(
    "index_logits",
    f"{_INPUTS}, SymInt max_keys",
    outputs=["out"],
    check=_check_logits,
    plan=plan_logits,
    fp8=["q", "keys"],
    packed={"keys": "page_table"},
)
_APPEND = Op(
    "append_index_keys",
    "Tensor(a!) cache, Tensor keys, Tensor slots, bool power_of_two",
    outputs=[],
    check=_check_append,
    plan=plan_append_keys,
    fixed=["cache"],
)
