"""A decoder layer of vLLM, with each norm fused into the residual add, a quantizer or a router."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size

from cutegen.generator import plan
from cutegen.vllm import _served
from cutegen.vllm._fused_attention import CLASSES as ATTENTION_CLASSES
from cutegen.vllm._fused_attention import FusedAttention
from cutegen.vllm._fused_moe import FusedMoE
from cutegen.vllm._fused_norm import FusedNorm
from cutegen.vllm._report import Declined

(_DEEPSEEK,) = _served.model_classes("deepseek_v2.DeepseekV2DecoderLayer")
_DEEPSEEK_V32 = "vllm.models.deepseek_v32.nvidia.model.DeepseekV32DecoderLayer"
# Each runs input_layernorm, self_attn, post_attention_layernorm and its MLP or MoE block.
_PLAIN_CLASSES = _served.model_classes(
    "llama.LlamaDecoderLayer",
    "mistral.MistralDecoderLayer",
    "qwen3.Qwen3DecoderLayer",
    "qwen3_moe.Qwen3MoeDecoderLayer",
)
CLASSES = (*_PLAIN_CLASSES, _DEEPSEEK, _DEEPSEEK_V32)
# These do nothing but call their runner, `experts`, which has the router's GEMM.
_MOE_BLOCKS = _served.model_classes("qwen3_moe.Qwen3MoeSparseMoeBlock", "deepseek_v2.DeepseekV2MoE")


def convert(layer: Any, config: Any, fuse: Callable[..., "FusedLayer"]) -> "FusedLayer":
    """Make a decoder layer use `rms_norm`. If that raises, the layer is as it was."""
    kind, passes = _served.class_of(layer), config.compilation_config.pass_config
    fuses_reduction = passes.fuse_allreduce_rms or kind == _DEEPSEEK_V32
    if config.parallel_config.use_sequence_parallel_moe or (
        fuses_reduction and get_tensor_model_parallel_world_size() > 1
    ):
        raise Declined("vLLM combines these norms with the communication between ranks")
    if kind == _DEEPSEEK and config.model_config.dtype == torch.float16:
        raise Declined("in fp16, vLLM rescales this model's residual")
    if getattr(layer, "ada_rms_norm_t_cond", None) is not None:
        raise Declined("cutegen lacks its adaptive norm")
    fused = fuse(layer, config.model_config.dtype)
    plan(fused.call_with, 1)  # raises what a real call would
    layer.forward = fused
    if fused.moe is not None:
        fused.moe.norm = fused.second
    return fused


def _only_projection(attention: Any) -> Any:
    """Return the method of the linear layer that alone reads an attention module's input."""
    if _served.class_of(attention) in ATTENTION_CLASSES or isinstance(
        attention.forward, FusedAttention
    ):
        return attention.qkv_proj.quant_method
    fused = getattr(getattr(attention, "mla_attn", None), "forward", None)
    return attention.fused_qkv_a_proj.quant_method if getattr(fused, "q_norm", None) else None


class FusedLayer:
    """Takes the place of a decoder layer's `forward`."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.attention, self.vllms_forward = layer.self_attn, layer.forward
        # DeepSeek's latent attention has a third argument with no default.
        self.extra = (None,) if _served.class_of(layer) == _DEEPSEEK and not layer.use_mha else ()
        self.mlp = layer.mlp
        self.moe: FusedMoE | None = None
        if _served.class_of(self.mlp) in _MOE_BLOCKS:
            forward = self.mlp.experts.forward
            self.moe = forward if isinstance(forward, FusedMoE) else None
        self.first = FusedNorm(layer.input_layernorm, _only_projection(self.attention), dtype)
        self.second = FusedNorm(layer.post_attention_layernorm, self.moe or self.mlp.forward, dtype)
        quantizes = ["quantizers"] if self.first.options or self.second.options else []
        self.detail = ", ".join(
            ["norms", *quantizes, *(["the router's top-k"] if self.moe else [])]
        )
        self.signature = (
            self.first.signature,
            self.second.signature,
            self.moe and self.moe.signature,
        )

    def __call__(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        residual: Tensor | None,
        *others: Any,
        **named: Any,
    ) -> Any:
        if any(x is not None and x is not False for x in (*others, *named.values())):
            return self.vllms_forward(positions, hidden_states, residual, *others, **named)
        x, residual = self.first(hidden_states, residual)
        x = self.attention(positions, x, *self.extra)
        if self.moe is not None:
            return self.moe.after_norm(x, residual)
        x, residual = self.second(x, residual)
        return self.mlp(x), residual

    def call_with(self, tokens: int) -> None:
        x = self.first.input_with(tokens)
        self.first(x, x)
        if self.moe is None:
            self.second(x, x)
        else:
            self.moe.run_norm(self.second, x, x, None)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        return _served.over_token_counts(self.call_with, limits.tokens)
