"""The back ends for sparse latent attention (DSA) and its indexer, as in DeepSeek-V3.2 and GLM-5.

The model's own kernel writes both caches while it normalizes and rotates the keys. After
`rope_index_queries`, `index_topk` fills the model's top-k buffer with slots, where vLLM's indexer
puts positions, and `sparse_attention` reads them as they are. That needs one page table for all
layers' caches.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    max_decode_query_len,
)
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import cutegen
from cutegen.vllm import _latent, _private

NAME = "CUTEGEN_MLA_SPARSE"
LAYER = "vllm.models.deepseek_v32.attention.DeepseekV32Attention"
PACKED_CACHE = "fp8_ds_mla"
PAGE_SIZE = 64  # as in the indexer's cache, so that a key has the same slot in both
LOGITS_BYTES = 256 << 20


class CutegenSparseBackend(_latent.CutegenLatentBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *_latent.CutegenLatentBackend.supported_kv_cache_dtypes,
        PACKED_CACHE,
    ]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return CutegenSparseAttention

    @staticmethod
    def get_builder_cls() -> type:
        return CutegenSparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [PAGE_SIZE]

    @classmethod
    def is_sparse(cls) -> bool:
        return True


@dataclass
class VisibleKeys:
    """The keys among which each token of a step chooses."""

    table: Tensor
    lengths: Tensor  # of each request
    starts: Tensor | None  # each request's first token, or None if each has one token
    ends: Tensor  # each token's number of keys
    most: int | None  # a bound on `ends`, or None if a CUDA graph may replay the step


@dataclass(kw_only=True)
class CutegenSparseMetadata(_latent.CutegenLatentMetadata):
    keys: VisibleKeys | None = None


class CutegenSparseBuilder(_latent.CutegenLatentBuilder):
    """Long queries take the expanded form if the top-k holds all their keys, as they do in vLLM."""

    metadata_type = CutegenSparseMetadata

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._top_k = vllm_config.model_config.hf_text_config.index_topk
        self._longest_in_graphs = max_decode_query_len(vllm_config)
        tokens = max(
            vllm_config.scheduler_config.max_num_batched_tokens,
            vllm_config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._counting = torch.arange(1, tokens + 1, dtype=torch.int32, device=device)
        self._ends = torch.zeros_like(self._counting)  # CUDA graphs hold its address

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        step = common_attn_metadata
        if step.causal is not True:
            raise cutegen.UnsupportedError(
                "the step is not causal, and cutegen's sparse attention is; run the model with "
                "CUTEGEN_VLLM=linear,moe"
            )
        if self._prefills_are_dense(step):
            batch = super().build(common_prefix_len, step, fast_build)
            batch.prefill.route = SparseMLAPrefillRoute.DENSE_MHA
        else:
            batch = CutegenSparseMetadata(
                num_reqs=step.num_reqs,
                max_query_len=step.max_query_len,
                max_seq_len=step.max_seq_len,
                num_actual_tokens=step.num_actual_tokens,
                query_start_loc=step.query_start_loc,
                slot_mapping=step.slot_mapping,
                num_decodes=step.num_reqs,
                num_decode_tokens=step.num_actual_tokens,
                num_prefills=0,
            )
        batch.keys = self._visible_keys(step)
        return batch

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        if (keys := metadata.keys).starts is not None:
            self._count_keys(keys.starts, keys.lengths, len(keys.ends))

    def _prefills_are_dense(self, step: Any) -> bool:
        if self.vllm_config.attention_config.sparse_mla_force_mqa:
            return False
        decodes, prefills, *_ = split_decodes_and_prefills(step, self.reorder_batch_threshold)
        if not prefills:
            return False
        return bool(step.seq_lens_cpu_upper_bound[decodes : step.num_reqs].max() <= self._top_k)

    def _visible_keys(self, step: Any) -> VisibleKeys:
        requests, tokens = step.num_reqs, step.num_actual_tokens
        table, lengths = step.block_table_tensor[:requests], step.seq_lens[:requests]
        starts = step.query_start_loc[: requests + 1]
        is_one_each = step.max_query_len == 1 and tokens == requests
        # A graph that was captured for drafts reads `ends`, also in a step that has none.
        if not is_one_each or self._longest_in_graphs > 1:
            self._count_keys(starts, lengths, tokens)
        if is_one_each:
            return VisibleKeys(table, lengths, None, lengths, None)
        most = int(step.max_seq_len) if step.max_query_len > self._longest_in_graphs else None
        return VisibleKeys(table, lengths, starts, self._ends[:tokens], most)

    def _count_keys(self, starts: Tensor, lengths: Tensor, tokens: int) -> None:
        """A token of padding counts as the last request's, and the indexer gives it no keys."""
        counting, stops = self._counting[:tokens], starts[1:]
        requests = torch.searchsorted(stops, counting).clamp_(max=len(lengths) - 1)
        torch.add((lengths - stops)[requests], counting, out=self._ends[:tokens])


class CutegenSparseAttention(_latent.CutegenLatentAttention):
    is_sparse = True

    def record_logical_topk_ready(self) -> None:
        """vLLM's back ends start to turn positions into slots here, on another stream."""

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        tokens = len(q[0])
        cache, options = self.readable(kv_c_and_k_pe_cache, _private.attention_scales(layer)[1])
        output = cutegen.sparse_attention(
            q,
            cache,
            layer.topk_indices_buffer[:tokens],  # a draft's layer is given the target's buffer
            scale=self.scale,
            counts=attn_metadata.keys.ends[:tokens],
            v_dim=self.kv_lora_rank,
            **options,
        )
        return output, None

    def readable(self, kv_cache: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        if self.kv_cache_dtype == PACKED_CACHE:
            return kv_cache, {"cache_format": "deepseek_v32"}
        return super().readable(kv_cache, scale)


class CutegenIndexerBackend(DeepseekV32IndexerBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "CUTEGEN_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return CutegenIndexerBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    supports_device_cpu_query_lens_mismatch = supports_batch_invariance


class CutegenIndexerBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """Replaces the planning of vLLM's indexer. cutegen's reads its attention layer's metadata."""

    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        return common_attn_metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Nothing reads `metadata`."""


def take_indexer(layer: Any) -> None:
    """Make the indexer of a sparse attention layer run on cutegen."""
    name = layer.layer_name

    def run(q: Tensor, weights: Tensor, cache: Tensor, out: Tensor) -> None:
        if (batches := get_forward_context().attn_metadata) is not None:  # or it is the profile run
            choose_keys(q, weights, cache, batches[name].keys, out)

    _private.replace_indexer(layer.indexer, CutegenIndexerBackend, run)
    _private.replace_query_rope(_rope_queries)


def _rope_queries(
    q: Tensor, weights: Tensor, positions: Tensor, table: Tensor, **options: Any
) -> tuple[Tensor, ...] | None:
    """Return None for a model whose two RoPE tables differ in more than their angles."""
    other = options["latent_cos_sin"]
    if (other.shape, other.dtype, weights.dtype) != (table.shape, table.dtype, q.dtype):
        return None
    return cutegen.rope_index_queries(q, weights, positions, table, **options)


def choose_keys(q: Tensor, weights: Tensor, cache: Tensor, keys: VisibleKeys, out: Tensor) -> None:
    tokens = len(keys.ends)  # the other tensors may be padded for a CUDA graph
    cutegen.index_topk(
        q[:tokens],
        weights[:tokens],
        cache,
        keys.ends,
        out.shape[1],
        page_table=keys.table,
        cu_seqlens_q=keys.starts,
        as_slots=True,
        max_keys=keys.most,
        workspace_bytes=LOGITS_BYTES,
        out=out[:tokens],
    )
