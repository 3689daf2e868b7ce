"""Deciding which layers run on cutegen. Each function raises `Declined` with its reason."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from cutegen.generator import plan
from cutegen.vllm import _options, _served, _sparse
from cutegen.vllm._attention import CutegenAttention, CutegenBackend
from cutegen.vllm._attention_plans import ServedAttention
from cutegen.vllm._latent_plans import ServedLatent, ServedSparse
from cutegen.vllm._report import Declined

# The models in this package call fused kernels of their own on their layers' weights and caches.
_HAND_FUSED_PACKAGE = "vllm.models."
_PLAIN_PACKAGES = ("vllm.models.qwen3_5.", "vllm.models.deepseek_v32.")
# With these, every layer has the same kind of cache, and so vLLM gives them one page table.
_SPARSE_DRAFTS = ("mtp", "ngram", "ngram_gpu", "suffix")
_LATENT_OPTIONS = (
    "dcp_q_replicate",
    "non_causal_multi_token_decode",
    "prefill_backend_cls",
    "kv_sharing_target_layer_name",
)


def check_engine(part: str, config: Any) -> None:
    """Check what holds for all layers of one part."""
    if part not in _options.parts():
        raise Declined(f"{_options.VARIABLE} leaves out {part}")
    if not current_platform.is_cuda():
        raise Declined("cutegen runs only on NVIDIA GPUs")
    drafts = config.speculative_config and config.speculative_config.draft_model_config
    for model_config in filter(None, [config.model_config, drafts]):
        module = get_model_architecture(model_config)[0].__module__
        if module.startswith(_HAND_FUSED_PACKAGE) and not module.startswith(_PLAIN_PACKAGES):
            raise Declined("vLLM's code for this model bypasses its layers with fused kernels")
    if part == "attention":
        if config.model_config.is_diffusion:
            raise Declined("the model chooses causality for each request")
        return
    if part != "fusion" and (backend := getattr(config.kernel_config, f"{part}_backend")) != "auto":
        raise Declined(f"--{part}-backend asks for {backend}")
    if part == "linear" and config.kernel_config.linear_backend_per_quant:
        raise Declined("the kernel config asks for particular linear back ends")
    if config.lora_config is not None:
        raise Declined("LoRA is on")
    offload, parallel = config.offload_config, config.parallel_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise Declined("weights are offloaded to the CPU")
    if config.weight_transfer_config or config.model_share_config or parallel.enable_elastic_ep:
        raise Declined("the engine is set up to replace or to share its weights")


def served_attention(
    layer: Any, arguments: dict[str, Any], requested: Any, selector: Any
) -> ServedAttention:
    """Check an attention layer that is being constructed from `arguments`."""
    if requested is not None:
        raise Declined(f"the engine's settings ask for the back end {requested.name}")
    if type(layer) is not Attention:
        raise Declined(f"cutegen lacks {type(layer).__name__}")
    extra = {name: x for name, x in arguments["extra_impl_args"].items() if name != "sinks"}
    if options := [*extra, *(["use_alibi_sqrt"] if arguments["use_alibi_sqrt"] else [])]:
        raise Declined(f"cutegen lacks the option {options[0]}")
    capability = current_platform.get_device_capability()
    if reasons := CutegenBackend.validate_configuration(
        device_capability=capability, **selector._asdict()
    ):
        raise Declined("; ".join(reasons))
    impl = CutegenAttention(
        layer.num_heads,
        layer.head_size,
        arguments["scale"],
        layer.num_kv_heads,
        arguments["alibi_slopes"],
        layer.sliding_window,
        layer.kv_cache_dtype,
        arguments["logits_soft_cap"],
        **arguments["extra_impl_args"],
    )
    is_quantized = arguments["query_pre_quantized"] and impl.is_fp8
    served = ServedAttention(
        impl,
        selector.dtype,
        torch.float8_e4m3fn if is_quantized else selector.dtype,
        layer.kv_cache_torch_dtype,
        layer.head_size_v,
    )
    plan(served.call_with, 1, 1, 1, 1)  # raises what a real call would
    return served


def served_latent(
    config: Any, layer: Any, arguments: dict[str, Any], requested: Any, selector: Any
) -> ServedLatent:
    """Check a latent attention layer that is being constructed from `arguments`."""
    settings = config.attention_config
    if requested := requested or settings.mla_prefill_backend:
        raise Declined(f"the engine's settings ask for the back end {requested.name}")
    if settings.use_prefill_query_quantization:
        raise Declined("the engine's settings ask for prefill in FP8")
    is_sparse = _served.class_of(layer) == _sparse.LAYER
    if type(layer) is not MLAAttention and not is_sparse:
        raise Declined(f"cutegen lacks {type(layer).__name__}")
    if options := [*arguments["extra_impl_args"], *filter(arguments.get, _LATENT_OPTIONS)]:
        raise Declined(f"cutegen lacks the option {options[0]}")
    cache = selector.dtype, selector.kv_cache_dtype
    if is_sparse:
        _check_indexer(config)
        served: ServedLatent = ServedSparse(layer, *cache, config.model_config.hf_text_config)
    else:
        served = ServedLatent(layer, *cache)
    if reasons := served.backend.validate_configuration(
        device_capability=current_platform.get_device_capability(), **selector._asdict()
    ):
        raise Declined("; ".join(reasons))
    plan(served.check)
    return served


def _check_indexer(config: Any) -> None:
    """Layers pass their top-k to each other, so no reason here may depend on the layer."""
    settings, drafts = config.attention_config, config.speculative_config
    if mqa_logits_use_mx_scales():
        raise Declined(
            "on this GPU the model writes the indexer's scales in a format cutegen lacks"
        )
    if (backend := config.kernel_config.sparse_indexer_topk_backend) != "auto":
        raise Declined(f"the engine's settings ask for the top-k back end {backend}")
    if settings.resolve_indexer_kv_dtype("fp8") != "fp8":
        raise Declined(f"cutegen lacks indexer keys in {settings.indexer_kv_dtype}")
    if settings.resolve_indexer_logits_dtype("float32") != "float32":
        raise Declined(f"cutegen lacks indexer logits in {settings.indexer_logits_dtype}")
    if config.cache_config.kv_cache_dtype_skip_layers:
        raise Declined("the layers' caches have different dtypes")
    if drafts is not None and drafts.method not in _SPARSE_DRAFTS:
        raise Declined(f"with {drafts.method} drafts, the layers may not share a page table")
