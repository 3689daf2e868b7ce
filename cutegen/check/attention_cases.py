"""The cases of prefill, decoding and latent attention, and of their caches."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen import ops
from cutegen._numbers import ceil_div
from cutegen.check.trial import (
    E4M3,
    EXACT,
    FEW_ROUNDINGS,
    ONE_ROUNDING,
    QUANTIZED,
    Case,
    Draw,
    Trial,
)

_HEADS, _KV_HEADS, _PAGE = 16, 4, 16
_LATENT_DIM, _LATENT_VALUES = 576, 512
_LISTED_BLOCK = 32

Visible = Callable[[Tensor, Tensor], Any]  # from the positions of queries and of keys


def _causal(query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def _in_band(query: Any, key: Any) -> Any:
    return (key <= query) & (query - key < 200)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, visible: Visible | None, lengths: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp. One KV head at a time keeps the scores small."""
    batch, q_len, heads, dim = q.shape
    out = q.new_empty(batch, q_len, heads, v.shape[-1], dtype=torch.float64)
    lse, group = out.new_empty(out.shape[:-1]), heads // k.shape[2]
    for request, kv_head in itertools.product(range(batch), range(k.shape[2])):
        length = lengths[request] if lengths else k.shape[1]
        own = slice(kv_head * group, (kv_head + 1) * group)
        scores = q[request, :, own].double() @ k[request, :length, kv_head].double().T / dim**0.5
        if visible:
            keys = torch.arange(length, device=q.device)
            scores.masked_fill_(~visible(keys[-q_len:, None, None], keys), -torch.inf)
        out[request, :, own] = scores.softmax(-1) @ v[request, :length, kv_head].double()
        lse[request, :, own] = scores.logsumexp(-1)
    return out, lse


def _prefill(
    draw: Draw,
    batch: int,
    seq: int,
    dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    visible: Visible | None = _causal,
    has_mask: bool = False,
    **options: Any,
) -> Trial:
    heads = _HEADS, _KV_HEADS, _KV_HEADS
    q, k, v = (draw.normal(batch, seq, count, dim, dtype=dtype) for count in heads)
    if has_mask:
        positions = torch.arange(seq, device=q.device)
        options["mask"] = _in_band(positions[:, None], positions)
    call = partial(ops.attention, q, k, v, causal=visible is _causal, return_lse=True, **options)
    bound = QUANTIZED if dtype == E4M3 else FEW_ROUNDINGS
    return Trial(call, partial(_reference, q, k, v, visible), bound)


def _pages(draw: Draw, batch: int, q_len: int, keys: int) -> tuple[Tensor, list[int]]:
    """Return a shuffled page table, and unequal lengths of at most `keys`."""
    table = draw.permutation(batch * ceil_div(keys, _PAGE)).view(batch, -1)
    return table, [keys - (keys - q_len) * request // (2 * batch) for request in range(batch)]


def _paged(
    draw: Draw,
    batch: int,
    q_len: int,
    keys: int,
    dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    has_lists: bool = False,
) -> Trial:
    table, lengths = _pages(draw, batch, q_len, keys)
    q = draw.normal(batch, q_len, _HEADS, dim, dtype=dtype)
    shape = table.numel(), _PAGE, _KV_HEADS, dim
    caches = [draw.normal(*shape, dtype=cache_dtype or dtype) for _ in range(2)]
    options: dict[str, Any] = {"return_lse": True}
    if has_lists:
        blocks = draw.integers(list(range(0, ceil_div(keys, _LISTED_BLOCK), 2)))
        lists = blocks.repeat(batch, q_len, _KV_HEADS, 1)
        options |= {"block_indices": lists, "block_size": _LISTED_BLOCK}

    def visible(query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key // _LISTED_BLOCK % 2 == 0) if has_lists else key <= query

    def expected() -> tuple[Tensor, Tensor]:
        k, v = (cache.to(dtype)[table].flatten(1, 2) for cache in caches)
        return _reference(q, k, v, visible, lengths)

    call = partial(ops.paged_attention, q, *caches, table, draw.integers(lengths), **options)
    return Trial(call, expected, FEW_ROUNDINGS)


def _latent(
    draw: Draw, batch: int, heads: int, keys: int, dtype: torch.dtype = torch.bfloat16
) -> Trial:
    table, lengths = _pages(draw, batch, 1, keys)
    q = draw.normal(batch, 1, heads, _LATENT_DIM, dtype=dtype)
    cache = draw.normal(table.numel(), _PAGE, _LATENT_DIM, dtype=dtype)

    def expected() -> tuple[Tensor, Tensor]:
        k = cache.bfloat16()[table].view(batch, -1, 1, _LATENT_DIM)
        return _reference(q, k, k[..., :_LATENT_VALUES], _causal, lengths)

    inputs = q, cache, table, draw.integers(lengths)
    call = partial(ops.latent_attention, *inputs, scale=_LATENT_DIM**-0.5, return_lse=True)
    return Trial(call, expected, FEW_ROUNDINGS)


def _merge(draw: Draw, tokens: int, parts: int) -> Trial:
    outs = draw.normal(parts, tokens, _HEADS, 128)
    lses = draw.normal(parts, tokens, _HEADS, dtype=torch.float32)

    def expected() -> tuple[Tensor, Tensor]:
        shares = lses.double().softmax(0)
        return (outs * shares[..., None]).sum(0), lses.double().logsumexp(0)

    given = (outs[0], lses[0], outs[1], lses[1]) if parts == 2 else (outs, lses)
    return Trial(partial(ops.merge_attention, *given), expected, ONE_ROUNDING)


def _appended_kv(k: Tensor, v: Tensor, caches: Tensor, slots: Tensor) -> Tensor:
    ops.append_kv(k, v, caches[0], caches[1], slots)
    return caches


def _append_kv(draw: Draw, pages: int) -> Trial:
    new, slots = draw.normal(2, pages * _PAGE, _KV_HEADS, 128), draw.permutation(pages * _PAGE)
    caches = draw.normal(2, pages, _PAGE, _KV_HEADS, 128, dtype=E4M3)
    call = partial(_appended_kv, new[0], new[1], caches, slots)
    return Trial(call, new.double, QUANTIZED, lambda x: x.double().flatten(1, 2)[:, slots])


def _appended_latent(keys: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    ops.append_latent(keys, None, cache, slots)
    return cache


def _append_latent(draw: Draw, pages: int) -> Trial:
    keys, slots = draw.normal(pages * _PAGE, _LATENT_DIM), draw.permutation(pages * _PAGE)
    call = partial(_appended_latent, keys, draw.normal(pages, _PAGE, _LATENT_DIM), slots)
    return Trial(call, keys.double, EXACT, lambda cache: cache.flatten(0, 1)[slots])


def _gather_latent(draw: Draw, pages: int) -> Trial:
    cache = draw.normal(pages, _PAGE, _LATENT_DIM, dtype=E4M3)
    slots = draw.permutation(pages * _PAGE)
    call = partial(ops.gather_latent, cache, slots)
    return Trial(call, lambda: cache.double().flatten(0, 1)[slots], EXACT)


_PROMPTS = dict(batch=1, seq=333), dict(batch=4, seq=2048)
_CHUNKS = dict(batch=2, q_len=600, keys=700), dict(batch=4, q_len=1024, keys=4096)
_STEPS = dict(batch=3, q_len=2, keys=700), dict(batch=16, q_len=1, keys=2048)
_PAGES = dict(pages=3), dict(pages=256)
_D64: dict[str, Any] = {"dim": 64, "dtype": torch.half}


def _latent_sizes(heads: int) -> tuple[dict[str, int], dict[str, int]]:
    return dict(batch=3, heads=heads, keys=300), dict(batch=32, heads=heads, keys=2048)


def _merge_sizes(parts: int) -> tuple[dict[str, int], dict[str, int]]:
    return dict(tokens=37, parts=parts), dict(tokens=2048, parts=parts)


_banded = partial(_prefill, visible=_in_band, mask_mod=lambda b, h, q, k: _in_band(q, k))
_masked = partial(_prefill, visible=_in_band, has_mask=True)
CASES = (
    Case("attention causal d128", _prefill, *_PROMPTS),
    Case("attention fp16 d64", partial(_prefill, visible=None, **_D64), *_PROMPTS, for_opt_in=True),
    Case("attention causal fp8 d128", partial(_prefill, dtype=E4M3), *_PROMPTS),
    Case("attention causal d512", partial(_prefill, dim=512), *_PROMPTS),
    Case("attention mask_mod d128", _banded, *_PROMPTS),
    Case("attention mask d128", _masked, *_PROMPTS, for_opt_in=True),
    Case("paged_attention d128", _paged, *_CHUNKS),
    Case("paged_attention fp8 d128", partial(_paged, cache_dtype=E4M3), *_CHUNKS, for_opt_in=True),
    Case("paged_attention fp16 d64", partial(_paged, **_D64), *_CHUNKS, for_opt_in=True),
    Case("paged_attention d128", _paged, *_STEPS),
    Case("paged_attention block lists", partial(_paged, has_lists=True), *_STEPS),
    Case("merge_attention", _merge, *_merge_sizes(2)),
    Case("merge_attention", _merge, *_merge_sizes(3)),
    Case("append_kv fp8", _append_kv, *_PAGES),
    Case("latent_attention", _latent, *_latent_sizes(128)),
    Case("latent_attention", _latent, *_latent_sizes(16)),
    Case("latent_attention fp8", partial(_latent, dtype=E4M3), *_latent_sizes(128)),
    Case("append_latent", _append_latent, *_PAGES),
    Case("gather_latent fp8", _gather_latent, *_PAGES),
)
