"""The fusions for Llama and Qwen2, whose modules vLLM takes from the Transformers library.

vLLM swaps its own linear layers, norms and attention into those modules. They still differ from
vLLM's in their arguments: hidden states have a leading batch of one, and hold the residual too.
"""

from typing import Any

import torch
from torch import Tensor

from cutegen.vllm import _private, _served
from cutegen.vllm._fused_attention import FusedAttention
from cutegen.vllm._fused_layer import FusedLayer
from cutegen.vllm._report import Declined

MODELS = _served.transformers_classes("Model")
LAYERS = _served.transformers_classes("DecoderLayer")
# The others change their frequencies with the longest sequence of a step.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def convert_attention(module: Any, rope: Any, config: Any) -> FusedAttention:
    """Make an attention module use `rope_append_kv`. If that raises, the module is as it was."""
    if not hasattr(module, "qkv_proj"):
        raise Declined("vLLM keeps its Q, K and V projections apart")
    if rope.rope_type not in _FIXED_ROPE_TYPES:
        raise Declined(f"cutegen lacks RoPE of the type {rope.rope_type}")
    TransformersAttention.require_served(module)
    if not hasattr(rope, "cos_sin_cache"):
        _tabulate(rope, config.model_config)
    return TransformersAttention(module, rope, config.model_config.dtype).install()


def _tabulate(rope: Any, model_config: Any) -> None:
    """Give a RoPE, which computes its cosines and sines in every step, a table like vLLM's."""
    length = max(model_config.max_model_len, rope.config.max_position_embeddings)
    positions = torch.arange(length, device=rope.inv_freq.device)[None]
    halves = (x[0].chunk(2, 1)[0] for x in rope(positions.to(model_config.dtype), positions))
    rope.register_buffer("cos_sin_cache", torch.cat(tuple(halves), 1), persistent=False)


class TransformersAttention(FusedAttention):
    def __call__(self, hidden_states: Any, *, position_ids: Tensor, **_: Any) -> Any:  # type: ignore[override]
        """The other arguments are Transformers' own mask, cache and angles. vLLM has its own."""
        return self.run(position_ids[0], hidden_states[0])[None], None


class TransformersLayer(FusedLayer):
    """Between two fused layers, the MLP's result and the residual travel as a pair."""

    def __init__(self, layer: Any, dtype: torch.dtype, following: Any) -> None:
        super().__init__(layer, dtype)
        self.layer, self.following = layer, following

    def __call__(self, hidden_states: Any, **arguments: Any) -> Any:  # type: ignore[override]
        pair = hidden_states if isinstance(hidden_states, tuple) else (hidden_states[0], None)
        x, residual = self.first(*pair)
        if isinstance(attention := self.attention.forward, TransformersAttention):
            x = attention.run(arguments["position_ids"][0], x)
        else:
            x = self.attention(hidden_states=x[None], **arguments)[0][0]
        x, residual = self.second(x, residual)
        x = self.mlp(x)
        is_followed = isinstance(getattr(self.following, "forward", None), TransformersLayer)
        if is_followed and not _private.has_hooks_between(self.layer, self.following):
            return x, residual
        return (x + residual)[None]
