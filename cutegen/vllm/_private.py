"""Every use of vLLM's private names, and every function of vLLM that the plug-in replaces.

vLLM's registries cannot express what the plug-in needs, which is to take a layer after vLLM has
loaded its weights and to leave it alone if cutegen cannot serve it. So a few functions are wrapped
in memory. Each use here has a test against the real class, to show what a new release breaks.

Functions import what they wrap, because the front end's process needs only `on_new_worker`.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.utils import torch_utils

_HOOK = "cutegen_hook"


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `hook(original, ...)`, in place of any earlier hook."""
    original = getattr(owner, name)
    if getattr(original, _HOOK, False):
        original = original.__wrapped__

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(wrapper, _HOOK, True)
    setattr(owner, name, wrapper)


def on_new_worker(callback: Callable[[Any], None]) -> None:
    """Call `callback(worker)` when a worker is constructed, before it has a device or a model."""
    from vllm.v1.worker.worker_base import WorkerBase

    def construct(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        callback(worker)

    _wrap(WorkerBase, "__init__", construct)


def around_model_loading(worker: Any, hook: Callable[..., None]) -> None:
    """Wrap the step in which a worker loads its model and any draft model."""
    _wrap(worker, "load_model", hook)


def around_memory_profiling(worker: Any, hook: Callable[..., int]) -> None:
    """Wrap the step in which a worker measures how much memory is left for the KV cache."""
    _wrap(worker, "determine_available_memory", hook)


def around_weight_processing(hook: Callable[..., None]) -> None:
    """Wrap the step that repacks a model's weights. Before it, they lie as in the checkpoint."""
    from vllm.model_executor.model_loader import base_loader

    _wrap(base_loader, "process_weights_after_loading", hook)


def on_attention_selection(select: Callable[[Any, dict[str, Any], Any, Any], Any]) -> None:
    """Let `select` choose the back end of each attention layer that has none of its own.

    It gets the layer, the arguments of its constructor, the back end that the user asked for and
    vLLM's `AttentionSelectorConfig`. It returns a back end, or None to let vLLM choose. vLLM's own
    selector never sees the layer, and so cannot tell which ones have options that cutegen lacks.
    A back end for latent attention names its own `prefill_backend`.
    """
    from vllm.model_executor.layers.attention import Attention, mla_attention
    from vllm.v1.attention import selector

    current: ContextVar[tuple[Any, dict[str, Any]] | None] = ContextVar("layer", default=None)

    def construct(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(original).bind(layer, *args, **kwargs)
        arguments.apply_defaults()
        token = current.set((layer, arguments.arguments))
        try:
            original(layer, *args, **kwargs)
        finally:
            current.reset(token)

    def choose(original: Callable[..., Any], **given: Any) -> Any:
        layer = current.get()
        chosen = layer and select(*layer, given["backend"], given["attn_selector_config"])
        return chosen or original(**given)

    def choose_prefill(original: Callable[[Any], Any], config: Any) -> Any:
        layer = current.get()
        chosen = layer and getattr(layer[0].attn_backend, "prefill_backend", None)
        return chosen or original(config)

    _wrap(Attention, "__init__", construct)
    _wrap(mla_attention.MLAAttention, "__init__", construct)
    _wrap(mla_attention, "get_mla_prefill_backend", choose_prefill)
    _wrap(selector, "_cached_get_attn_backend", choose)


def replace_indexer(indexer: Any, backend: type, run: Callable[..., None]) -> None:
    """Make an indexer of vLLM's DeepSeek-V3.2 model call `run(q, weights, cache, top_k_buffer)`.

    Its cache gets `backend`. The model has already written the new keys, and vLLM has no registry
    for either of the two.
    """
    from vllm.forward_context import get_forward_context
    from vllm.models.deepseek_v32 import attention

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, name, cache, q, _, _, weights, *_, top_k_buffer = args
        if replacement := getattr(get_forward_context().no_compile_layers[name], _HOOK, None):
            return replacement(q, weights, cache, top_k_buffer)
        return original(*args, **kwargs)

    indexer.k_cache.get_attn_backend = lambda: backend
    setattr(indexer.k_cache, _HOOK, run)
    _wrap(attention, "sparse_attn_indexer", choose)


def replace_query_rope(rope: Callable[..., Any]) -> None:
    """Let `rope` prepare the queries of vLLM's DeepSeek-V3.2 model, in layers with an indexer.

    It takes the arguments of `cutegen.rope_index_queries` and returns its results, which are also
    those of vLLM's function. If it returns None, vLLM's function runs.
    """
    from vllm.models.deepseek_v32 import attention

    def prepare(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        positions, latent_q, latent_table, q, table, _, _, weights, dim_scale, head_scale = args
        results = None
        if kwargs["has_indexer"] and not kwargs["quantize_mqa"]:
            results = rope(
                q,
                weights,
                positions,
                table,
                scale=dim_scale * head_scale,
                interleaved=kwargs["index_rope_interleave"],
                latent_q=latent_q,
                latent_cos_sin=latent_table,
            )
        return results or original(*args, **kwargs)

    _wrap(attention, "fused_q", prepare)


def append_sparse_keys(
    layer: Any, positions: Tensor, projected: Tensor, index_key: Tensor | None
) -> Tensor:
    """Run the kernel with which vLLM's DeepSeek-V3.2 model finishes its keys and caches them.

    `projected` has Q's latent columns, which are returned normalized, and then the key. A layer
    that reuses another's top-k has no `index_key`. The arguments are those of the model's own call,
    so that Triton has nothing new to compile.
    """
    from vllm.forward_context import get_forward_context
    from vllm.models.deepseek_v32 import attention

    slots: Any = get_forward_context().slot_mapping
    widths = layer.q_lora_rank, layer.kv_lora_rank, layer.qk_rope_head_dim
    q, latent, rope = projected.split(widths, dim=-1)
    index: tuple[Any, ...] = None, None, None, 1e-6, None
    index_cache = index_slots = None
    if index_key is not None:
        norm, cache = layer.indexer.k_norm, layer.indexer.k_cache
        index = index_key, norm.weight, norm.bias, norm.eps, layer.indexer_rope_emb.cos_sin_cache
        index_cache, index_slots = cache.kv_cache, slots.get(cache.prefix)
    normalized: Tensor = attention.fused_norm_rope(
        positions,
        q,
        layer.q_a_layernorm.weight,
        layer.q_a_layernorm.variance_epsilon,
        latent,
        layer.kv_a_layernorm.weight,
        layer.kv_a_layernorm.variance_epsilon,
        rope,
        layer.rotary_emb.cos_sin_cache,
        *index,
        layer.topk_indices_buffer,
        slot_mapping=slots.get(layer.layer_name),
        indexer_slot_mapping=index_slots,
        indexer_k_cache=index_cache,
        mla_kv_cache=layer.kv_cache,
        mla_kv_cache_dtype=layer.kv_cache_dtype,
        mla_k_scale=layer._k_scale,
        skip_scale=layer._k_scale_float == 1.0,
        has_indexer=index_key is not None,
        index_rope_interleave=layer._index_rope_interleave,
        kv_c_out=latent.new_empty(latent.shape),
        k_pe_out=rope.new_empty(rope.shape),
    )
    return normalized


def rope_sparse_queries(
    layer: Any,
    positions: Tensor,
    absorbed: Tensor,
    rope: Tensor,
    index_q: Tensor | None,
    weights: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Prepare the queries as that model does, with the results of `cutegen.rope_index_queries`.

    Without `index_q`, only the last result means anything.
    """
    from vllm.models.deepseek_v32 import attention

    table, factors = None, (0.0, 0.0)
    if index_q is not None:
        table = layer.indexer_rope_emb.cos_sin_cache
        factors = layer.indexer.softmax_scale, layer.indexer.n_head**-0.5
    results: tuple[Tensor, Tensor, Tensor] = attention.fused_q(
        positions,
        rope,
        layer.rotary_emb.cos_sin_cache,
        index_q,
        table,
        absorbed,
        layer._q_scale,
        weights,
        *factors,
        has_indexer=index_q is not None,
        index_rope_interleave=layer._index_rope_interleave,
        quantize_mqa=False,
    )
    return results


def declare_variable(name: str, key: str) -> None:
    """Make vLLM pass an environment variable to Ray's workers, and add `key` to its cache keys.

    Otherwise vLLM would load graphs that it had compiled without the plug-in, and the reverse.
    """
    from vllm import envs

    envs.environment_variables[name] = lambda: key


def attention_scales(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return an attention layer's Q, K and V scales. Each is one value, or one per KV head."""
    return layer._q_scale, layer._k_scale, layer._v_scale


def attention_layer_with(scale: Tensor) -> Any:
    """Return an object that stands for an attention layer in `attention_scales`."""
    return SimpleNamespace(_q_scale=scale, _k_scale=scale, _v_scale=scale)


def refuse_quantized_input(layer: Any) -> None:
    """Stop the model from quantizing a linear layer's input for the kernel that vLLM had chosen."""
    layer._input_quant_key = None


def loaded_expert_biases(layer: Any) -> set[str]:
    """Return the names of the biases that the checkpoint had. GPTQ layers allocate both anyway."""
    return set(layer._loaded_expert_biases)


def expert_routing_tables(layer: Any) -> Any:
    """Return the tables that all-to-all back ends need for round-robin expert placement."""
    return layer._expert_routing_tables()


def replace_moe_method(layer: Any, method: Any) -> None:
    layer._modules.pop("quant_method", None)  # The method of unquantized experts is a module.
    layer._replace_quant_method(method)


def attention_name(layer: Any) -> Any:
    """Return a layer's name as torch ops take it, so that all layers can share a compiled graph."""
    return torch_utils._encode_layer_name(layer.layer_name)


def resolved_name(name: Any) -> str:
    """Undo `attention_name`."""
    return str(torch_utils._resolve_layer_name(name))


def moe_name(runner: Any) -> Any:
    """Return the name by which a torch op finds an MoE runner again."""
    return runner._encode_layer_name()


def moe_runner(name: Any) -> Any:
    """Undo `moe_name`, within a step."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import get_layer_from_name

    return get_layer_from_name(resolved_name(name))


def shared_expert(runner: Any) -> Any:
    """Return the module of an MoE runner's shared expert, or None."""
    return None if runner.shared_experts is None else runner.shared_experts._layer


def routes_by_token_id(router: Any) -> bool:
    tables = getattr(router, "_hash_indices_table", None), getattr(router, "bias_vl", None)
    return any(table is not None for table in tables)


def reduce_moe_output(runner: Any, output: Tensor) -> Tensor:
    """Add up the ranks' results of an MoE layer, unless the model does that itself."""
    reduced: Tensor = runner._maybe_reduce_final_output(output, None, False)
    return reduced


def has_hooks_between(first: Any, second: Any) -> bool:
    """Say whether a hook sees what one module hands to the next, as those of EAGLE-3 do."""
    return bool(first._forward_hooks) or bool(second._forward_pre_hooks)


class ChosenByHand:
    """Answers the abstract questions of `FusedMoEExperts`, which only vLLM's own selection asks."""

    @staticmethod
    def _supports(*_: object) -> bool:
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supports
    _supports_activation = _supports_parallel_config = _supports
