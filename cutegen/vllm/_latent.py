"""The back end for multi-head latent attention (MLA).

vLLM puts the requests with few new tokens first. Those run in the absorbed form, on
`latent_attention`. The others expand their keys into heads and run on `attention`, one chunk of
the context at a time.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MLAAttentionImpl, MultipleOf
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackend

import cutegen
from cutegen.vllm import _private

NAME = "CUTEGEN_MLA"
PAGE_STEP = 16
_FP8_CACHES = ("fp8", "fp8_e4m3")
# Up to about 170 new tokens, expanding a key takes more FLOPs than the absorbed form adds.
_ABSORBED_TOKENS = 128


def most_absorbed_tokens(step_tokens: int) -> int:
    """Return the longest query that takes the absorbed form. The two forms round differently."""
    return step_tokens if envs.VLLM_BATCH_INVARIANT else _ABSORBED_TOKENS


class CutegenLatentPrefill(MLAPrefillBackend):  # type: ignore[misc]
    """Attention on keys and values that have been expanded into heads."""

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        self.starts = prefill_metadata.query_start_loc

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise cutegen.UnsupportedError("cutegen's attention cannot quantize its output")
        return cutegen.attention(
            q,
            k,
            v,
            cu_seqlens_q=self.starts,
            cu_seqlens_k=self.starts,
            causal=True,
            scale=self.scale,
            return_lse=return_softmax_lse,
            out=out,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return cutegen.attention(
            q,
            k,
            v,
            cu_seqlens_q=chunk.query_start_loc,
            cu_seqlens_k=chunk.cu_seq_lens,
            scale=self.scale,
            return_lse=True,
            out=out,
        )


class CutegenLatentBackend(MLACommonBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    prefill_backend = CutegenLatentPrefill

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return CutegenLatentAttention

    @staticmethod
    def get_builder_cls() -> type:
        return CutegenLatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_STEP)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class CutegenLatentMetadata(MLACommonMetadata):  # type: ignore[misc]
    longest_absorbed: int = 1  # the longest query among the requests that vLLM calls decodes
    context_slots: list[Tensor] = field(default_factory=list)  # for each chunk of the context


class CutegenLatentBuilder(MLACommonMetadataBuilder):  # type: ignore[misc]
    """vLLM splits the batch and chunks the contexts. A decoding step launches nothing here."""

    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True
    metadata_type: ClassVar[type] = CutegenLatentMetadata

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any):
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.reorder_batch_threshold = most_absorbed_tokens(step_tokens)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, self.metadata_type)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        batch = super().build(common_prefix_len, common_attn_metadata, fast_build)
        batch.longest_absorbed = int(batch.max_query_len)
        if (prefill := batch.prefill) is None:
            return batch
        if batch.num_decodes:
            starts = common_attn_metadata.query_start_loc_cpu[: batch.num_decodes + 1]
            batch.longest_absorbed = int(starts.diff().max())
        if prefill.chunked_context is not None:
            chunks = prefill.chunked_context.chunks
            batch.context_slots = [self._slots(chunk, prefill.block_table) for chunk in chunks]
        return batch

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A draft step changes only the values of tensors that `metadata` already holds."""

    def _slots(self, chunk: Any, table: Tensor) -> Tensor:
        requests = chunk.token_to_seq
        rows = torch.arange(len(requests), dtype=torch.int32, device=requests.device)
        positions = rows + (chunk.starts - chunk.cu_seq_lens[:-1])[requests]
        pages = table[chunk.request_slice][requests, positions // self.page_size]
        slots: Tensor = pages.long() * self.page_size + positions % self.page_size
        return slots


class CutegenLatentAttention(MLAAttentionImpl):  # type: ignore[misc]
    """vLLM leaves Q in 16 bits for it, as a pair of its latent and RoPE columns."""

    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **checked_at_selection: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_lora_rank, self.kv_b_proj = kv_lora_rank, kv_b_proj
        self.qk_nope_head_dim, self.v_head_dim = qk_nope_head_dim, v_head_dim
        self.kv_cache_dtype, self.is_fp8 = kv_cache_dtype, kv_cache_dtype in _FP8_CACHES

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that the scale is 1."""
        if kv_cache.numel() == 0:  # the profile run has no cache
            return
        tokens = min(len(kv_c_normed), len(slot_mapping))  # either may be padded for a CUDA graph
        cache, options = self.readable(kv_cache, k_scale)
        new = kv_c_normed[:tokens], k_pe[:tokens].flatten(1)
        cutegen.append_latent(*new, cache, slot_mapping[:tokens], **options)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        batch = attn_metadata
        cache, options = self.readable(kv_c_and_k_pe_cache, _private.attention_scales(layer)[1])
        output = cutegen.latent_attention(
            q,
            cache,
            batch.decode.block_table,
            batch.decode.seq_lens,
            scale=self.scale,
            v_dim=self.kv_lora_rank,
            cu_seqlens_q=batch.query_start_loc[: batch.num_decodes + 1],
            max_seqlen_q=batch.longest_absorbed,
            **options,
        )
        return output, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        backend = attn_metadata.prefill.prefill_backend
        context = attn_metadata.prefill.chunked_context
        output = output.view(-1, self.num_heads, self.v_head_dim)
        result = backend.run_prefill_new_tokens(
            q, *self._expanded(kv_c_normed, k_pe), context is not None, output, output_scale
        )
        if context is None:
            return
        lse, (cache, options) = result[1], self.readable(kv_c_and_k_pe_cache, k_scale)
        for chunk, slots in zip(context.chunks, attn_metadata.context_slots, strict=True):
            rows, keys = chunk.token_slice, context.workspace[: len(slots)]
            cutegen.gather_latent(cache, slots, out=keys, **options)
            latent, rope = keys[:, : self.kv_lora_rank], keys[:, None, self.kv_lora_rank :]
            part = backend.run_prefill_context_chunk(chunk, q[rows], *self._expanded(latent, rope))
            lse[rows] = cutegen.merge_attention(output[rows], lse[rows], *part, out=output[rows])[1]

    def readable(self, kv_cache: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the cache as the ops take it, and their options for it."""
        if self.is_fp8:
            return kv_cache.view(torch.float8_e4m3fn), {"kv_scale": scale}
        return kv_cache, {}

    def _expanded(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's K and V. All heads share `rope`, which is [tokens, 1, columns]."""
        width = self.qk_nope_head_dim
        # For strided rows, vLLM's FP8 layer would compile a Triton quantizer while it serves.
        heads = self.kv_b_proj(latent.contiguous())[0].view(len(latent), self.num_heads, -1)
        k = heads.new_empty(len(latent), self.num_heads, width + rope.shape[-1])
        k[..., :width], k[..., width:] = heads[..., :width], rope
        return k, heads[..., width:]
