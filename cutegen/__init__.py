"""Generated CUDA kernels for LLM inference. The names in `__all__` are the public interface."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from cutegen._errors import (
    ArgumentError,
    BundleError,
    CheckpointError,
    CompileError,
    CompilerWarning,
    CutegenError,
    DriverError,
    StorageError,
    TuningError,
    TuningWarning,
    UnsupportedError,
)
from cutegen._settings import configure, override
from cutegen._version import __version__

if TYPE_CHECKING:
    from cutegen import generator, nn, vllm
    from cutegen.jit.kernels import load
    from cutegen.ops import (
        AttentionRunner,
        BlockMask,
        Router,
        append_index_keys,
        append_kv,
        append_latent,
        attention,
        blockwise_gemm,
        create_block_mask,
        fused_mlp,
        fused_moe,
        gather_latent,
        grouped_blockwise_gemm,
        index_blocks,
        index_logits,
        index_topk,
        kvcache_attention,
        latent_attention,
        marlin_gemm,
        marlin_moe_gemm,
        merge_attention,
        moe_align,
        moe_route,
        paged_attention,
        project_heads,
        quantize_fp8,
        rms_norm,
        rope_append_kv,
        rope_append_latent,
        rope_index_queries,
        scaled_gemm,
        scaled_quantize,
        sparse_attention,
        topk_indices,
    )
    from cutegen.quant import (
        PackedExperts,
        PackedWeight,
        QuantizedWeight,
        pack_experts,
        pack_weight,
        quantize_weight,
    )

__all__ = [
    "ArgumentError",
    "AttentionRunner",
    "BlockMask",
    "BundleError",
    "CheckpointError",
    "CompileError",
    "CompilerWarning",
    "CutegenError",
    "DriverError",
    "PackedExperts",
    "PackedWeight",
    "QuantizedWeight",
    "Router",
    "StorageError",
    "TuningError",
    "TuningWarning",
    "UnsupportedError",
    "__version__",
    "append_index_keys",
    "append_kv",
    "append_latent",
    "attention",
    "blockwise_gemm",
    "configure",
    "create_block_mask",
    "fused_mlp",
    "fused_moe",
    "gather_latent",
    "generator",
    "grouped_blockwise_gemm",
    "index_blocks",
    "index_logits",
    "index_topk",
    "kvcache_attention",
    "latent_attention",
    "load",
    "marlin_gemm",
    "marlin_moe_gemm",
    "merge_attention",
    "moe_align",
    "moe_route",
    "nn",
    "override",
    "pack_experts",
    "pack_weight",
    "paged_attention",
    "project_heads",
    "quantize_fp8",
    "quantize_weight",
    "rms_norm",
    "rope_append_kv",
    "rope_append_latent",
    "rope_index_queries",
    "scaled_gemm",
    "scaled_quantize",
    "sparse_attention",
    "topk_indices",
    "vllm",
]

# Imported on first use, so that generating and building kernels never waits for torch.
_HOMES = {
    "jit.kernels": "load",
    "ops": "AttentionRunner append_kv attention blockwise_gemm fused_moe grouped_blockwise_gemm "
    "append_latent gather_latent kvcache_attention latent_attention sparse_attention "
    "Router fused_mlp moe_route project_heads rms_norm rope_append_kv rope_append_latent "
    "BlockMask create_block_mask index_blocks rope_index_queries "
    "append_index_keys index_logits index_topk topk_indices scaled_gemm scaled_quantize "
    "marlin_gemm marlin_moe_gemm merge_attention moe_align paged_attention quantize_fp8",
    "quant": "PackedExperts PackedWeight QuantizedWeight pack_experts pack_weight quantize_weight",
}
_LAZY = {name: home for home, names in _HOMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in ("generator", "nn", "vllm"):
        return importlib.import_module(f"cutegen.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'cutegen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"cutegen.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


if sys.modules.get("torch") is not None:
    importlib.import_module("cutegen.ops")  # registers torch.ops.cutegen
