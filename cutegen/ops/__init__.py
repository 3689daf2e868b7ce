"""The PyTorch ops. Importing this package registers them as torch.ops.cutegen."""

from cutegen.ops.append import append_kv
from cutegen.ops.attention_runner import AttentionRunner
from cutegen.ops.block_indexer import index_blocks
from cutegen.ops.block_mask import BlockMask, create_block_mask
from cutegen.ops.gemm import blockwise_gemm
from cutegen.ops.grouped import grouped_blockwise_gemm
from cutegen.ops.heads import project_heads
from cutegen.ops.index_queries import rope_index_queries
from cutegen.ops.indexer import append_index_keys, index_logits, index_topk
from cutegen.ops.kvcache import kvcache_attention
from cutegen.ops.latent import latent_attention
from cutegen.ops.latent_cache import append_latent, gather_latent
from cutegen.ops.marlin import marlin_gemm, marlin_moe_gemm
from cutegen.ops.merge import merge_attention
from cutegen.ops.mlp import fused_mlp
from cutegen.ops.moe import fused_moe, moe_align
from cutegen.ops.norm import rms_norm
from cutegen.ops.paged import paged_attention
from cutegen.ops.prefill import attention
from cutegen.ops.quantize import quantize_fp8
from cutegen.ops.rope import rope_append_kv, rope_append_latent
from cutegen.ops.router import Router, moe_route
from cutegen.ops.scaled import scaled_gemm, scaled_quantize
from cutegen.ops.sparse import sparse_attention
from cutegen.ops.topk import topk_indices

__all__ = [
    "AttentionRunner",
    "BlockMask",
    "Router",
    "append_index_keys",
    "append_kv",
    "append_latent",
    "attention",
    "blockwise_gemm",
    "create_block_mask",
    "fused_mlp",
    "fused_moe",
    "gather_latent",
    "grouped_blockwise_gemm",
    "index_blocks",
    "index_logits",
    "index_topk",
    "kvcache_attention",
    "latent_attention",
    "marlin_gemm",
    "marlin_moe_gemm",
    "merge_attention",
    "moe_align",
    "moe_route",
    "paged_attention",
    "project_heads",
    "quantize_fp8",
    "rms_norm",
    "rope_append_kv",
    "rope_append_latent",
    "rope_index_queries",
    "scaled_gemm",
    "scaled_quantize",
    "sparse_attention",
    "topk_indices",
]
