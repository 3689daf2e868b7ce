"""Planning a latent attention layer's calls, with meta tensors in place of a batch and a cache."""

from collections.abc import Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import cutegen
from cutegen.generator import plan_range
from cutegen.vllm import _attention_plans, _latent, _private, _served, _sparse
from cutegen.vllm._latent import PAGE_STEP
from cutegen.vllm._served import meta

_indices = partial(meta, dtype=torch.int32)


class ServedLatent:
    """Plans the calls of one layer of dense MLA."""

    backend: Any = _latent.CutegenLatentBackend

    def __init__(self, layer: Any, dtype: torch.dtype, kv_cache_dtype: str) -> None:
        sizes = {
            name: getattr(layer, name)
            for name in ("num_heads", "head_size", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        }
        width = layer.num_heads * (layer.qk_nope_head_dim + layer.v_head_dim)
        self._impl = impl = self.backend.get_impl_cls()(
            **sizes,
            scale=layer.scale,
            kv_cache_dtype=kv_cache_dtype,
            kv_b_proj=lambda latent: (latent.new_empty(len(latent), width), None),
        )
        self._new, self._rope = partial(meta, dtype=dtype), layer.qk_rope_head_dim
        self._prefill = self.backend.prefill_backend(
            impl.num_heads,
            impl.scale,
            impl.kv_lora_rank,
            impl.qk_nope_head_dim,
            self._rope,
            impl.v_head_dim,
            None,
        )
        self._scale = meta(dtype=torch.float32)
        self._layer = _private.attention_layer_with(self._scale)
        self._cache = meta(
            2, PAGE_STEP, impl.head_size, dtype=torch.uint8 if impl.is_fp8 else dtype
        )
        cache_name = "FP8" if impl.is_fp8 else str(dtype).removeprefix("torch.")
        self.detail = f"latent, {cache_name} cache"
        self.signature: Hashable = dtype, kv_cache_dtype, *sizes.values()

    def absorb(self, requests: int, tokens: int, longest: int, length: int) -> None:
        """Call the ops of a batch in the absorbed form, and the write to the cache."""
        slots = meta(tokens, dtype=torch.int64)
        self._impl.do_kv_cache_update(*self._keys(tokens), self._cache, slots, "", self._scale)
        table = _indices(requests, -(-length // PAGE_STEP))
        batch = SimpleNamespace(
            decode=SimpleNamespace(block_table=table, seq_lens=_indices(requests)),
            query_start_loc=_indices(requests + 1),
            num_decodes=requests,
            longest_absorbed=longest,
        )
        self._impl.forward_mqa(self._queries(tokens), self._cache, batch, self._layer)

    def expand(self, requests: int, tokens: int, context_keys: int) -> None:
        """Call the ops of a batch in the expanded form, with one chunk of context or none."""
        impl, starts = self._impl, _indices(requests + 1)
        chunk = SimpleNamespace(token_slice=slice(None), query_start_loc=starts, cu_seq_lens=starts)
        context = SimpleNamespace(chunks=[chunk], workspace=self._new(context_keys, impl.head_size))
        prefill = SimpleNamespace(
            prefill_backend=self._prefill,
            chunked_context=context if context_keys else None,
            query_start_loc=starts,
        )
        self._prefill.prepare_metadata(prefill)
        slots = meta(context_keys, dtype=torch.int64)
        batch = SimpleNamespace(prefill=prefill, context_slots=[slots])
        q = self._new(tokens, impl.num_heads, impl.qk_nope_head_dim + self._rope)
        output = self._new(tokens, impl.num_heads * impl.v_head_dim)
        impl.forward_mha(q, *self._keys(tokens), self._cache, batch, self._scale, output)

    def check(self) -> None:
        """Under `plan`, raise what a real call would."""
        self.absorb(1, 1, 1, PAGE_STEP)
        self.expand(1, 1, 1)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """vLLM's profile run skips attention, so it misses all of the workspace."""
        batches = list(_attention_plans.batches(limits))
        most = _latent.most_absorbed_tokens(limits.tokens)
        calls = [partial(self.absorb, *batch, limits.length) for batch in batches]
        calls += [
            partial(self.expand, requests, tokens, context_keys)
            for requests, tokens, longest in batches
            for context_keys in (0, 1, limits.length)
            if longest > most
        ]
        every = plan_range(lambda i: calls[i](), range(len(calls)))
        return _served.Needs(every.kernels, every.workspace_bytes)

    def _queries(self, tokens: int) -> tuple[Tensor, Tensor]:
        heads, rank = self._impl.num_heads, self._impl.kv_lora_rank
        return self._new(tokens, heads, rank), self._new(tokens, heads, self._rope)

    def _keys(self, tokens: int) -> tuple[Tensor, Tensor]:
        return self._new(tokens, self._impl.kv_lora_rank), self._new(tokens, 1, self._rope)


class ServedSparse(ServedLatent):
    """Plans the calls of one layer of sparse MLA, and those of the model's indexer."""

    backend = _sparse.CutegenSparseBackend

    def __init__(self, layer: Any, dtype: torch.dtype, kv_cache_dtype: str, model: Any) -> None:
        """`model` is the checkpoint's config. A layer that reuses a top-k has no indexer."""
        super().__init__(layer, dtype, kv_cache_dtype)
        self._index = model.index_n_heads, model.index_head_dim, model.index_topk
        if kv_cache_dtype == _sparse.PACKED_CACHE:
            width = self._impl.get_fp8_ds_mla_row_bytes()
            self._cache = meta(2, PAGE_STEP, width, dtype=torch.uint8)
            self.detail = "latent, packed FP8 cache"
        self.detail = f"sparse {self.detail}"
        self.signature = self.signature, self._index

    def absorb(self, requests: int, tokens: int, longest: int, length: int) -> None:
        """Call the indexer and sparse attention. The model itself writes the caches."""
        (heads, dim, top_k), page_size = self._index, _sparse.PAGE_SIZE
        keys = _sparse.VisibleKeys(
            table=_indices(requests, -(-length // page_size)),
            lengths=_indices(requests),
            starts=None if longest == 1 else _indices(requests + 1),
            ends=_indices(tokens),
            most=None,
        )
        inputs = self._new(tokens, heads, dim), self._new(tokens, heads), _indices(tokens)
        table = self._new(length, self._rope)
        for cos_sin in (table, table.float()):  # the model has not made its tables yet
            q, weights = cutegen.rope_index_queries(*inputs, cos_sin)
        cache = meta(2, page_size, dim + 4, dtype=torch.uint8)
        chosen = self._layer.topk_indices_buffer = _indices(tokens, top_k)
        _sparse.choose_keys(q, weights, cache, keys, chosen)
        batch = SimpleNamespace(keys=keys)
        self._impl.forward_mqa(self._queries(tokens), self._cache, batch, self._layer)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """Contexts shorter than the longest can fill more of the indexer's workspace."""
        kernels, planned_bytes = super().needs(limits)
        all_logits_bytes = 5 * limits.tokens * (limits.length + 1024)
        logits_bytes = min(_sparse.LOGITS_BYTES, all_logits_bytes)
        return _served.Needs(kernels, max(planned_bytes, logits_bytes))
