"""cutegen.paged_attention"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._settings import Settings
from cutegen.core.choice import Machine
from cutegen.emitters.attention import choose_decode
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _attention_launch as launcher
from cutegen.ops import _attention_ops, _caches, prefill
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import Options, PagedTensors
from cutegen.ops._attention_launch import Launch, Plan, Result


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over a paged cache: decoding, drafts, chunked prefill, or a batch that mixes them.

    The options that are not listed here, and the results, are those of `attention`.

    Args:
        q: [batch, q_len, heads, dim], or [tokens, heads, dim] with cu_seqlens_q; bfloat16 or
            float16.
        k_cache: [pages, page_size, kv_heads, dim] with any strides, in q's type, float8_e4m3fn or
            int8. It already holds the new tokens' keys. page_size is a power of two up to 256.
        v_cache: As k_cache, and may have a head dim of its own.
        page_table: [batch, max_pages] int32 or int64. Entries past a request's length are not read.
        kv_lens: [batch] int32 or int64: each request's keys, the new ones included.
        cu_seqlens_q: [batch + 1] int32 or int64: where each request's queries start, then the end.
        max_seqlen_q: The most queries of any request. A small one spares the call a launch.
        mask: bool, True for visible; broadcasts to [batch, max_q, max_q]. It covers the new tokens,
            as a tree of drafts needs; older ones are visible.
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = [x if isinstance(x, Tensor) else None for x in (q_scale, k_scale, v_scale)]
    tensors = PagedTensors._make(
        (q, k_cache, v_cache, cu_seqlens_q, kv_lens, *scales, sinks, page_table, mask, alibi_slopes)
    )
    longest = rules.longest(max_seqlen_q, mask, sides=2)
    required = q, k_cache, v_cache, page_table, kv_lens
    if library.needs_dispatcher(required, (cu_seqlens_q, *scales, sinks, mask, alibi_slopes, out)):
        return dispatch(tensors, options, out, longest)
    result = _run(tensors, options, out, longest)
    if out is not None:
        library.mark_written(out)
    return result if return_lse else result[0]


def plan(
    settings: Settings,
    tensors: PagedTensors,
    options: Options,
    out: Tensor | None,
    longest: int | None,
) -> Plan:
    rules.check_tensors(tensors, out)
    rules.check_length("q", tensors.q)
    _caches.check_reach(tensors.k_cache, tensors.v_cache)
    machine = launcher.machine(tensors, options, settings)
    prepare = partial(_prepare, machine, tensors, options, longest)
    return launcher.plan(tensors, options, out, lambda t, o: _run(t, options, o, longest), prepare)


def _prepare(
    machine: Machine, tensors: PagedTensors, options: Options, longest: int | None, out: Tensor
) -> Iterator[Launch]:
    """Each kernel skips the other's requests. One that is known to have none is not launched."""
    q, problem = tensors.q, launcher.problem(tensors, options, out)
    geometry = _geometry(tensors, options, out)
    countable = choose_decode.countable_tokens(problem, geometry["k_rows"])
    if not countable:
        raise ArgumentError(
            f"page_table has shape {list(tensors.page_table.shape)}; over {problem.kv_heads} KV "
            "heads that is more keys than one call can count, so narrow it or split the batch"
        )
    short = min(choose_decode.short_tokens(problem, machine), countable)
    padded = tensors.cu_seqlens_q is None
    longest = q.shape[-3] if padded or longest is None else min(longest, q.shape[-3])
    prefills = longest > short or machine.batch_invariant
    geometry |= {"short_tokens": short if prefills else countable, "follows_prefill": int(prefills)}
    if prefills:
        yield from prefill.launches(machine, problem, tensors[:3], geometry)
    if short and not (prefills and padded):
        chooser = partial(choose_decode.choose, replace(problem, longest=longest), machine)
        choice, binding = kernels.choose_and_bind(problem, chooser, q.get_device(), geometry)
        yield Launch(binding, 0, 0, choice.spec.counter_words, choice.workspace_floats)


def _geometry(tensors: PagedTensors, options: Options, out: Tensor) -> dict[str, Any]:
    q, k, v = tensors[:3]
    keys = min(tensors.page_table.shape[1] * k.shape[1], rules.LONGEST)
    by_sequence, *by_token = layouts.broadcast_strides(tensors.mask, 3)
    return launcher.geometry(tensors, options, out, keys) | {
        "q_strides": layouts.row_strides(q, q.dim() - 1),
        "k_strides": layouts.row_strides(k, 3),
        "v_strides": layouts.row_strides(v, 3),
        "page_table_strides": layouts.broadcast_strides(tensors.page_table, 2),
        "mask_strides": (by_sequence, 0, *by_token),
        "page_shift": _caches.page_shift(k),
        "pages": k.shape[0],
        "group": q.shape[-2] // k.shape[-2],
    }


_PLANS = library.Plans(plan)


def _run(
    tensors: PagedTensors, options: Options, out: Tensor | None, longest: int | None
) -> Result:
    key = options, longest, *[x if x is None else library.describe(x) for x in (*tensors, out)]
    return launcher.launch(
        _PLANS.get(key, tensors.q.get_device(), tensors, options, out, longest),
        tensors,
        options,
        out,
    )


dispatch = _attention_ops.register("paged_attention", PagedTensors, _run, "SymInt? max_seqlen_q")
