"""Planning an attention layer's calls, with meta tensors in place of a batch and a cache."""

from collections.abc import Hashable, Iterator

import torch

from cutegen.generator import plan_range
from cutegen.vllm import _private, _served
from cutegen.vllm._attention import PAGE_STEP, CutegenAttention, CutegenMetadata
from cutegen.vllm._served import meta


class ServedAttention:
    """Plans the calls of one attention layer."""

    def __init__(
        self,
        impl: CutegenAttention,
        dtype: torch.dtype,
        query_dtype: torch.dtype,
        cache_dtype: torch.dtype,
        head_size_v: int,
    ) -> None:
        self._impl, self._dtype, self._query_dtype = impl, dtype, query_dtype
        width = impl.head_size + head_size_v
        self._cache = meta(2, impl.num_kv_heads, PAGE_STEP, width, dtype=cache_dtype)
        self._layer = _private.attention_layer_with(meta(dtype=torch.float32))
        self._head_size_v = head_size_v
        features = {
            "sliding window": impl.reach is not None,
            "sinks": impl.sinks is not None,
            "soft cap": impl.softcap is not None,
            "ALiBi": impl.alibi_slopes is not None,
        }
        cache_name = "FP8" if impl.is_fp8 else str(cache_dtype).removeprefix("torch.")
        self.detail = ", ".join([f"{cache_name} cache", *(x for x in features if features[x])])
        self.signature: Hashable = (
            self.detail,
            (dtype, query_dtype, impl.num_heads, impl.head_size, self._cache.shape),
        )

    def call_with(self, requests: int, tokens: int, longest: int, length: int) -> None:
        impl, int32 = self._impl, torch.int32
        key = meta(tokens, impl.num_kv_heads, impl.head_size, dtype=self._dtype)
        value = meta(tokens, impl.num_kv_heads, self._head_size_v, dtype=self._dtype)
        batch = CutegenMetadata(
            num_actual_tokens=tokens,
            max_query_len=longest,
            query_start_loc=meta(requests + 1, dtype=int32),
            seq_lens=meta(requests, dtype=int32),
            block_table=meta(requests, -(-length // PAGE_STEP), dtype=int32),
            slot_mapping=meta(tokens, dtype=torch.int64),
            causal=True,
        )
        query = meta(tokens, impl.num_heads, impl.head_size, dtype=self._query_dtype)
        output = meta(tokens, impl.num_heads, self._head_size_v, dtype=self._dtype)
        impl.do_kv_cache_update(self._layer, key, value, self._cache, batch.slot_mapping)
        impl.forward(self._layer, query, key, value, self._cache, batch, output)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """vLLM's profile run skips attention, so it misses all of the workspace."""
        shapes = list(batches(limits))
        every = plan_range(lambda i: self.call_with(*shapes[i], limits.length), range(len(shapes)))
        return _served.Needs(every.kernels, every.workspace_bytes)


def batches(limits: _served.Limits) -> Iterator[tuple[int, int, int]]:
    """Yield the requests, tokens and longest query of batches that between them take every kernel.

    A layer has only a few kernels, and each is the choice over a wide range of batches.
    """
    for requests in _steps(1, min(limits.requests, limits.tokens), ratio=4):
        for tokens in _steps(requests, limits.tokens, ratio=1.3):
            yield requests, tokens, -(-tokens // requests)  # the queries are equal
            yield requests, tokens, tokens - requests + 1  # one is long, and the others decode


def _steps(first: int, last: int, ratio: float) -> Iterator[int]:
    while first < last:
        yield first
        first = max(int(first * ratio), first + 1)
    yield last
