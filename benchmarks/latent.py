"""The `latent` and `sparse` families: attention on the latent caches of DeepSeek's models.

The baselines' planning kernels run once and are not timed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, prefill
from benchmarks.case import OURS, Cases, Trial

PAGE, LATENT, ROPE, TOP_K, WINDOW = 64, 512, 64, 2048, 128
SCALE = 192**-0.5
BATCHES = {
    "b1-s32k": [32768],
    "b32-s4k": [4096] * 32,
    "b64-skewed": [65536] + [100 + 61 * i for i in range(63)],
}
_BF16, _FP8, _I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
_FLASHMLA_HEADS = 64  # its sparse decoding takes a multiple of so many
Calls = dict[str, Callable[[], Tensor]]


def _normal(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=_BF16, device="cuda")


def _flashmla() -> Any:
    return baselines.vllm_module("v1.attention.ops.flashmla") if baselines.on_hopper() else None


def _fa3(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, splits: int | None) -> Any:
    """Return FlashAttention-3's call on a padded batch. `splits` also asks for a plan."""
    library, (batch, new, heads, _) = baselines.vllm_module("vllm_flash_attn"), q.shape
    bounds, longest = torch.arange(batch + 1, dtype=_I32, device="cuda") * new, int(lengths.max())
    planned = {}
    if splits is not None:
        plan = library.get_scheduler_metadata(
            batch, new, longest, heads, 1, ROPE, lengths, headdim_v=LATENT, cu_seqlens_q=bounds,
            page_size=cache.shape[1], causal=True, num_splits=splits,
        )  # fmt: skip
        planned = {"scheduler_metadata": plan, "num_splits": splits}
    q_latent, q_rope = q.flatten(0, 1).split([LATENT, ROPE], -1)
    values, k_rope = cache[:, :, None].split([LATENT, ROPE], -1)
    return partial(
        library.flash_attn_varlen_func, q_rope, k_rope, values, new, bounds, longest,
        seqused_k=lengths, q_v=q_latent, block_table=table, softmax_scale=SCALE, causal=True,
        fa_version=3, **planned,
    )  # fmt: skip


def _dense_baselines(q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Calls:
    if (flashmla := _flashmla()) is None:
        return {}
    shared = cache[:, :, None], table, lengths, LATENT
    if cache.dtype == _FP8:
        plan = flashmla.get_mla_metadata_dense_fp8(lengths, q.shape[1] * q.shape[2], 1)
        one = torch.ones(1, device="cuda")
        call = partial(
            flashmla.flash_mla_with_kvcache_fp8, q.to(_FP8), *shared, *plan, SCALE, True, one, one
        )
        return {"flashmla": lambda: call()[0]}
    state = flashmla.get_mla_metadata()[0]
    call = partial(
        flashmla.flash_mla_with_kvcache, q, *shared, state, softmax_scale=SCALE, causal=True
    )
    call()
    return {
        "flashmla": lambda: call()[0],
        "fa3": _fa3(q, cache, table, lengths, 0),
        "fa3-32-splits": _fa3(q, cache, table, lengths, 32),  # as in vLLM's graphs
    }


def dense(lengths: Sequence[int], new: int, heads: int, dtype: torch.dtype) -> Trial:
    """Decode on a plain cache. All contenders take Q in the cache's type."""
    counts = [math.ceil(length / PAGE) for length in lengths]
    rows = torch.randperm(sum(counts), dtype=_I32, device="cuda").split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    cache = _normal(sum(counts), PAGE, LATENT + ROPE).to(dtype)
    q = _normal(len(lengths), new, heads, LATENT + ROPE).to(dtype).to(_BF16)
    kv_lens = torch.tensor(lengths, dtype=_I32, device="cuda")

    def reference() -> Tensor:
        results = []
        for own, pages, length in zip(q, rows, lengths, strict=True):
            keys = cache.view(torch.uint8)[pages].view(dtype).flatten(0, 1)[:length].double()
            hidden = torch.ones(new, length, dtype=torch.bool, device="cuda").triu(length - new + 1)
            scores = (own.double() @ keys.T * SCALE).masked_fill(hidden[:, None], -math.inf)
            results.append(scores.softmax(-1) @ keys[:, :LATENT])
        return torch.stack(results)

    ours = partial(cutegen.latent_attention, q.to(dtype), cache, table, kv_lens, scale=SCALE)
    calls: Calls = {OURS: ours, **_dense_baselines(q, cache, table, kv_lens)}
    flops = 2 * sum(lengths) * new * heads * (2 * LATENT + ROPE)
    moved = sum(lengths) * cache[0, 0].nbytes + q.nbytes + q[..., :LATENT].nbytes
    return Trial(calls, reference, prefill.TOLERANCES[dtype], flops, moved)


def _filled(slots: int, dim: int, cache_format: str | None) -> Tensor:
    """Return a cache of random keys. A DeepSeek-V4 page is padded as vLLM pads it."""
    keys = _normal(slots, dim)
    if cache_format is None:
        return keys.view(-1, PAGE, dim)
    width, unit = (656, 1) if cache_format == "deepseek_v32" else (584, 576)
    page_bytes = math.ceil(PAGE * width / unit) * unit
    pages = torch.zeros(slots // PAGE, page_bytes, dtype=torch.uint8, device="cuda")
    cache: Tensor = pages[:, : PAGE * width].unflatten(1, (PAGE, width))
    every = torch.arange(slots, device="cuda")
    cutegen.append_latent(keys, None, cache, every, cache_format=cache_format)
    return cache


def _chosen(requests: int, new: int, length: int, count: int) -> Tensor:
    """Return `count` distinct slots for each token, among those of its request."""
    first = torch.arange(requests, device="cuda").repeat_interleave(new)[:, None] * length
    places = torch.rand(requests * new, length, device="cuda").topk(count, sorted=False).indices
    return (first + places).to(_I32)


def _sparse_reference(
    q: Tensor, keys: Callable[[slice], Tensor], scale: float, sinks: Tensor | None = None
) -> Tensor:
    results = []
    for tokens in (slice(first, first + 64) for first in range(0, len(q), 64)):
        own = keys(tokens).double()
        scores = q[tokens].double() @ own.mT * scale
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.double()[:, None])
        results.append((scores - total).exp() @ own[..., :LATENT])
    return torch.cat(results)


def _flashmla_decode(q: Tensor, cache: Tensor, indices: Tensor, **options: Any) -> Calls:
    """Return FlashMLA's sparse decoding. Padding the heads is not timed."""
    flashmla, heads = _flashmla(), q.shape[1]
    padded = torch.nn.functional.pad(q, (0, 0, 0, -heads % _FLASHMLA_HEADS))[:, None]
    call = partial(
        flashmla.flash_mla_with_kvcache, padded, cache[:, :, None], None, None, LATENT,
        flashmla.get_mla_metadata()[0], is_fp8_kvcache=True, indices=indices[:, None], **options,
    )  # fmt: skip
    call()
    return {"flashmla": lambda: call()[0][:, 0, :heads]}


def sparse(requests: int, new: int, length: int, heads: int, cache_format: str | None) -> Trial:
    """Attend to 2,048 chosen keys of a 16-bit or DeepSeek-V3.2 cache."""
    cache = _filled(requests * length, LATENT + ROPE, cache_format)
    q, indices = (
        _normal(requests * new, heads, LATENT + ROPE),
        _chosen(requests, new, length, TOP_K),
    )
    calls: Calls = {
        OURS: partial(
            cutegen.sparse_attention, q, cache, indices, scale=SCALE, cache_format=cache_format
        )
    }
    if (flashmla := _flashmla()) and cache_format:
        calls |= _flashmla_decode(q, cache, indices, softmax_scale=SCALE)
    elif flashmla:
        slots, counts = cache.flatten(0, 1)[:, None], torch.full_like(indices[:, 0], TOP_K)
        calls["flashmla"] = lambda: flashmla.flash_mla_sparse_fwd(
            q, slots, indices[:, None], SCALE
        )[0]
        calls["fa3"] = _fa3(q[:, None], slots, indices, counts, None)

    def keys(tokens: slice) -> Tensor:
        return cutegen.gather_latent(cache, indices[tokens], cache_format=cache_format)

    flops = 2 * indices.numel() * heads * (2 * LATENT + ROPE)
    moved = len(indices.unique()) * cache[0, 0].nbytes + q.nbytes + q[..., :LATENT].nbytes
    reference = partial(_sparse_reference, q, keys, SCALE)
    return Trial(calls, reference, prefill.TOLERANCES[_BF16], flops, moved)


def sparse_v4(batch: int, heads: int, count: int) -> Trial:
    """Decode as DeepSeek-V4 does: a window, chosen keys of a second cache, and sinks."""
    cache_format, scale = "deepseek_v4", LATENT**-0.5
    window, compressed = (_filled(batch * n, LATENT, cache_format) for n in (WINDOW, TOP_K))
    recent = torch.arange(batch * WINDOW, dtype=_I32, device="cuda").view(batch, WINDOW)
    q, chosen = _normal(batch, heads, LATENT), _chosen(batch, 1, TOP_K, count)
    sinks = torch.randn(_FLASHMLA_HEADS, device="cuda")
    calls: Calls = {
        OURS: partial(
            cutegen.sparse_attention, q, window, recent, scale=scale, extra_cache=compressed,
            extra_indices=chosen, sinks=sinks[:heads], cache_format=cache_format,
        )
    }  # fmt: skip
    if _flashmla():
        calls |= _flashmla_decode(
            q, window, recent, softmax_scale=scale, attn_sink=sinks,
            extra_k_cache=compressed[:, :, None], extra_indices_in_kvcache=chosen[:, None],
        )  # fmt: skip

    def keys(tokens: slice) -> Tensor:
        gather = partial(cutegen.gather_latent, cache_format=cache_format)
        return torch.cat([gather(window, recent[tokens]), gather(compressed, chosen[tokens])], 1)

    listed = batch * (WINDOW + count)
    reference = partial(_sparse_reference, q, keys, scale, sinks[:heads])
    moved = listed * window.shape[2] + 2 * q.nbytes
    return Trial(calls, reference, prefill.TOLERANCES[_BF16], 4 * listed * heads * LATENT, moved)


def cases() -> Cases:
    found: Cases = {}
    for name, dtype in (("bf16", _BF16), ("fp8", _FP8)):
        for heads in (16, 128):
            for label, lengths in BATCHES.items():
                found[f"latent/h{heads}-{label}-{name}"] = partial(dense, lengths, 1, heads, dtype)
            found[f"latent/h{heads}-b64-s8k-q2-{name}"] = partial(
                dense, [8192] * 64, 2, heads, dtype
            )
    for name, cache_format in (("bf16", None), ("fp8", "deepseek_v32")):
        for heads, batch in ((16, 4), (16, 64), (128, 4), (128, 64)):
            found[f"sparse/h{heads}-b{batch}-{name}"] = partial(
                sparse, batch, 1, 8192, heads, cache_format
            )
    for batch, heads, count in ((4, 8, 512), (128, 8, 512), (32, 16, 1024), (128, 64, 512)):
        found[f"sparse/v4-h{heads}-b{batch}"] = partial(sparse_v4, batch, heads, count)
    for heads in (16, 64, 128):
        found[f"sparse/h{heads}-prefill"] = partial(sparse, 1, 2048, 32768, heads, None)
    return found
