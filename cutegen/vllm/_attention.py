"""The attention back end: `append_kv` and `paged_attention` on vLLM's KV cache."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

import cutegen
from cutegen.vllm import _private

NAME = "CUTEGEN"
PAGE_STEP = 16
_FP8_CACHES = ("fp8", "fp8_e4m3")


class CutegenBackend(AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return CutegenAttention

    @staticmethod
    def get_builder_cls() -> type:
        return CutegenMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_STEP)]

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        """The sizes are checked by planning a call, as are all the others."""
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_sink
    supports_per_head_quant_scales = supports_batch_invariance = supports_sink


@dataclass
class CutegenMetadata:
    """A step's batch. The tensors are vLLM's persistent ones, so a CUDA graph sees new values."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class CutegenMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels divide their work on the device, so there is nothing to plan for a step."""

    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> CutegenMetadata:
        batch = common_attn_metadata
        if not isinstance(batch.causal, bool):
            raise cutegen.UnsupportedError(
                "the model chooses causality for each request, which cutegen's attention cannot; "
                "run it with CUTEGEN_VLLM=linear,moe"
            )
        requests = len(batch.query_start_loc) - 1
        return CutegenMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=int(batch.max_query_len),
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens[:requests],
            block_table=batch.block_table_tensor[:requests],
            slot_mapping=batch.slot_mapping,
            causal=batch.causal,
        )

    def update_block_table(
        self, metadata: CutegenMetadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> CutegenMetadata:
        table = blk_table[: len(metadata.seq_lens)]
        return replace(metadata, block_table=table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: CutegenMetadata) -> None:
        """A draft step changes only the values of tensors that `metadata` already holds."""


class CutegenAttention(AttentionImpl):  # type: ignore[misc]
    """vLLM leaves Q in 16 bits for it, since rounding Q to FP8 would not make it any faster."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.softcap = float(scale), logits_soft_cap or None
        self.kv_cache_dtype, self.is_fp8 = kv_cache_dtype, kv_cache_dtype in _FP8_CACHES
        self.reach = None if sliding_window is None else sliding_window - 1
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks
        self.fp32_sinks = None if sinks is None else torch.empty_like(sinks, dtype=torch.float32)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Convert the sinks once. The op would otherwise launch a copy with every call."""
        if self.sinks is not None and self.fp32_sinks is not None:
            self.fp32_sinks.copy_(self.sinks.detach())

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        _, k_scale, v_scale = self.scales(layer)
        if key.dtype == torch.float8_e4m3fn:  # the model has already divided by the scales
            k_scale = v_scale = None
        tokens = min(len(key), len(slot_mapping))  # either may be padded for a CUDA graph
        new = key[:tokens], value[:tokens]
        caches = self.caches(kv_cache)
        cutegen.append_kv(*new, *caches, slot_mapping[:tokens], k_scale=k_scale, v_scale=v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: CutegenMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise cutegen.UnsupportedError("cutegen's attention cannot quantize its output")
        batch = attn_metadata
        if batch is None:  # the profile run has no cache
            return output.zero_()
        q_scale, k_scale, v_scale = self.scales(layer)
        cutegen.paged_attention(
            query[: batch.num_actual_tokens],
            *self.caches(kv_cache),
            batch.block_table,
            batch.seq_lens,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            causal=batch.causal,
            window=None if self.reach is None else (self.reach, 0 if batch.causal else self.reach),
            scale=self.scale,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            sinks=self.fp32_sinks,
            q_scale=q_scale if query.dtype == torch.float8_e4m3fn else None,
            k_scale=k_scale,
            v_scale=v_scale,
            out=output[: batch.num_actual_tokens],
        )
        return output

    def scales(self, layer: Any) -> tuple[Tensor | None, ...]:
        return _private.attention_scales(layer) if self.is_fp8 else (None, None, None)

    def caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Split [pages, kv_heads, page_size, K and V], in any layout, into the op's two views."""
        cache = (kv_cache.view(torch.float8_e4m3fn) if self.is_fp8 else kv_cache).transpose(1, 2)
        return cache[..., : self.head_size], cache[..., self.head_size :]
