"""The attention module of DeepSeek-V3.2 and GLM-5, with its decoding steps on the fused ops.

The model's own kernel still normalizes and rotates the keys and writes both caches, which it does
in one dependent launch. Around it, `project_heads` takes the place of two batched GEMMs, and one
quantizer serves both projections of Q's latent columns.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer

from cutegen.generator import plan
from cutegen.vllm import _private, _served, _sparse
from cutegen.vllm._fused_latent import HeadWeights, projects_heads
from cutegen.vllm._linear import CutegenFp8Linear
from cutegen.vllm._report import Declined


def convert(layer: Any, dtype: torch.dtype) -> "FusedSparse":
    """Make a sparse attention module use the fused ops. If that raises, it works as before."""
    if type(layer.impl) is not _sparse.CutegenSparseAttention:
        raise Declined("its attention stays with vLLM")
    if layer.sequence_parallel_moe:
        raise Declined("vLLM gathers its projections from all ranks")
    fused = FusedSparse(layer, dtype)
    plan(fused.heads.call_with, 1)  # raises what a real call would
    layer.forward = fused
    return fused


def _shared_quantizer(layer: Any) -> Callable[[Tensor], Any] | None:
    """Return a quantizer that suits attention's projection of Q and the indexer's, if one does."""
    if layer.indexer is None:
        return None
    own, other = layer.q_b_proj.quant_method, layer.indexer.wq_b.quant_method
    are_blockwise = isinstance(own, CutegenFp8Linear) and isinstance(other, CutegenFp8Linear)
    return own.quantized if are_blockwise and own.input_options == other.input_options else None


class FusedSparse:
    """Takes the place of the module's `forward`."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.layer, self.vllms_forward = layer, layer.forward
        self.heads = HeadWeights(layer, dtype)
        self.signature = self.heads.signature
        self.quantize = _shared_quantizer(layer)
        self.detail = "the heads' GEMMs"
        if self.quantize is not None:
            self.detail += " and the quantizer of the queries"

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Any:
        layer, tokens = self.layer, len(positions)
        is_profile_run = get_forward_context().attn_metadata is None
        if is_profile_run or len(hidden_states) != tokens or not projects_heads(tokens):
            return self.vllms_forward(positions, hidden_states)
        indexer = None if layer.skip_topk else layer.indexer  # a draft sets that for each step
        projected = layer.fused_qkv_a_proj(hidden_states)[0]
        index_key = weights = index_q = None
        if indexer is not None:
            both = indexer.wk_weights_proj(hidden_states)[0]
            index_key, weights = both[:, : indexer.head_dim], both[:, indexer.head_dim :]
        latent_q = _private.append_sparse_keys(layer, positions, projected, index_key)
        if self.quantize is not None:
            latent_q = self.quantize(latent_q)

        q = layer.q_b_proj(latent_q)[0].view(tokens, layer.num_heads, -1)
        absorbed, q_rope = self.heads.absorbed(q)
        if indexer is not None:
            index_q = indexer.wq_b(latent_q)[0].view(tokens, indexer.n_head, -1)
        queries = _private.rope_sparse_queries(layer, positions, absorbed, q_rope, index_q, weights)
        index_q, weights, q_rope = queries
        output = q.new_empty(tokens, layer.num_heads * layer.v_head_dim)
        index = (None, None) if indexer is None else (index_q, weights)
        _attend(absorbed, q_rope, *index, output, layer.layer_name)
        return layer.o_proj(output)[0]

    def needs(self, limits: _served.Limits) -> _served.Needs:
        return _served.Needs(plan(self.heads.call_with, 1).kernels, 0)


@eager_break_during_capture  # type: ignore[untyped-decorator]
@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _attend(
    absorbed: Tensor,
    q_rope: Tensor,
    index_q: Tensor | None,
    weights: Tensor | None,
    output: Tensor,
    layer_name: str,
) -> None:
    """Do all that reads the step's batch. Its queries are too short for the expanded form."""
    batch, layer, kv_cache, _ = get_attention_context(layer_name)
    if batch is None or batch.num_actual_tokens == 0:
        output.zero_()
        return
    if index_q is not None and weights is not None:
        index_cache = layer.indexer.k_cache.kv_cache
        _sparse.choose_keys(index_q, weights, index_cache, batch.keys, layer.topk_indices_buffer)
    used = slice(batch.num_actual_tokens)  # the other rows are a CUDA graph's padding
    latent, _ = layer.impl.forward_mqa((absorbed[used], q_rope[used]), kv_cache, batch, layer)
    layer.forward.heads.project_values(latent, out=output[used])
