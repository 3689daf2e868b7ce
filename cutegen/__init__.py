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

_PACKAGES = ("generator", "nn", "vllm")
_WEIGHT_NAMES = (
    "PackedExperts", "PackedWeight", "QuantizedWeight", "pack_experts", "pack_weight",
    "quantize_weight",
)  # fmt: skip
_HOMES = {"load": "jit.kernels", **dict.fromkeys(_WEIGHT_NAMES, "quant")}  # all others are ops


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that generating and building never wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'cutegen' has no attribute {name!r}")
    if name in _PACKAGES:
        return importlib.import_module(f"cutegen.{name}")
    home = importlib.import_module(f"cutegen.{_HOMES.get(name, 'ops')}")
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__


if sys.modules.get("torch") is not None:
    importlib.import_module("cutegen.ops")  # registers torch.ops.cutegen
