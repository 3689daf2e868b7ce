"""A latent attention (MLA) module of vLLM, with the small kernels around its attention fused."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs

import cutegen
from cutegen.generator import plan
from cutegen.vllm import _private, _served
from cutegen.vllm._fused_attention import require_table
from cutegen.vllm._fused_norm import FusedNorm, require_plain
from cutegen.vllm._latent import PAGE_STEP, CutegenLatentAttention
from cutegen.vllm._report import Declined
from cutegen.vllm._served import meta

_MOST_PROJECTED_TOKENS = 128  # with more, vLLM's batched GEMMs take the place of project_heads


def projects_heads(tokens: int) -> bool:
    """Whether a step takes `project_heads`. With batch invariance, all steps must round alike."""
    return tokens <= _MOST_PROJECTED_TOKENS or bool(envs.VLLM_BATCH_INVARIANT)


class HeadWeights:
    """The two GEMMs of a latent attention layer's absorbed form, on `project_heads`."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self.layer, self.dtype = layer, dtype
        # The transposed views become the op's weights, and vLLM's bmm takes either order.
        for weight in (layer.W_UK_T, layer.W_UV):
            if weight.stride(1) != 1:
                weight.data = weight.data.mT.contiguous().mT
        self.signature = _served.outline([layer.W_UK_T, layer.W_UV])

    def absorbed(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent columns and the RoPE columns of [tokens, heads, dim] queries."""
        layer = self.layer
        nope, rope = q.split_with_sizes([layer.qk_nope_head_dim, layer.qk_rope_head_dim], dim=2)
        latent = cutegen.project_heads(nope, layer.W_UK_T.data.mT)
        return latent.view(len(q), layer.num_heads, -1), rope

    def project_values(self, latent: Tensor, out: Tensor | None = None) -> None:
        cutegen.project_heads(latent, self.layer.W_UV.data.mT, out=out)

    def queries_with(self, tokens: int) -> Tensor:
        width = self.layer.qk_nope_head_dim + self.layer.qk_rope_head_dim
        return meta(tokens, self.layer.num_heads, width, dtype=self.dtype)

    def call_with(self, tokens: int) -> None:
        self.project_values(self.absorbed(self.queries_with(tokens))[0])


def convert(module: Any, dtype: torch.dtype) -> "FusedLatent":
    """Make vLLM's MLA wrapper use the fused ops. If that raises, it works as before."""
    layer = module.mla_attn
    if type(layer.impl) is not CutegenLatentAttention or module.is_sparse:
        raise Declined("its attention stays with vLLM")
    if module.g_proj is not None or module.rotary_emb is None or module.rotary_emb.is_neox_style:
        raise Declined("it gates its output, or has no RoPE on adjacent columns")
    require_table(module.rotary_emb)
    require_plain(module.kv_a_layernorm, dtype)
    fused = FusedLatent(module, dtype)
    plan(fused.call_with, 1)  # raises what a real call would
    module.forward, layer.cutegen_attend = fused, fused.attend
    return fused


class FusedLatent:
    """Takes the place of the wrapper's `forward`."""

    detail = "latent norms, RoPE, the cache append and the heads' GEMMs"

    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        self.module, self.layer, self.dtype = module, module.mla_attn, dtype
        self.vllms_forward, self.q_norm = module.forward, None
        if module.q_lora_rank is not None:
            self.q_norm = FusedNorm(module.q_a_layernorm, module.q_b_proj.quant_method, dtype)
        self.heads = HeadWeights(self.layer, dtype)
        table = _served.outline([module.rotary_emb.cos_sin_cache])
        norm = self.q_norm and self.q_norm.signature
        self.signature = self.heads.signature, table, norm, self.layer.kv_cache_dtype

    def __call__(
        self,
        positions: Tensor,
        hidden_states: Any,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Any:
        module = self.module
        if llama_4_scaling is not None or skip_o_proj:
            return self.vllms_forward(positions, hidden_states, llama_4_scaling, skip_o_proj)
        if self.q_norm is None:
            kv, q = module.kv_a_proj_with_mqa(hidden_states)[0], module.q_proj(hidden_states)[0]
        else:
            kv = module.fused_qkv_a_proj(hidden_states)[0]  # the key follows Q's latent columns
            q = module.q_b_proj(self.q_norm(kv[:, : module.q_lora_rank])[0])[0]
        output = q.new_empty(q.shape[0], module.num_heads * module.v_head_dim)
        name = _private.attention_name(self.layer)
        torch.ops.vllm.cutegen_attention(q, kv, positions, output, name)
        return module.o_proj(output)[0]

    def attend(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor, step: Any) -> None:
        batch, layer, kv_cache, slots = step
        if batch is not None and len(q) != batch.num_actual_tokens:
            q, kv, positions, output = (
                x[: batch.num_actual_tokens] for x in (q, kv, positions, output)
            )
        q, key = q.view(len(q), layer.num_heads, -1), kv[:, -layer.head_size :]
        if batch is not None:  # the profile run has no cache
            key = self._append(q, key, positions, kv_cache, slots[: len(q)])
            if projects_heads(len(q)) and batch.prefill is None:
                latent, _ = layer.impl.forward_mqa(self.heads.absorbed(q), kv_cache, batch, layer)
                self.heads.project_values(latent, out=output)
                return
        latent, rope = key[:, : layer.kv_lora_rank], key[:, None, layer.kv_lora_rank :]
        layer.forward_impl(q, latent, rope, kv_cache, batch, output=output)

    def _append(
        self, q: Tensor, key: Tensor, positions: Tensor, kv_cache: Tensor, slots: Tensor
    ) -> Tensor:
        """Rotate the queries in place, write the cache, and return the finished keys."""
        layer, norm = self.layer, self.module.kv_a_layernorm
        cache, options = layer.impl.readable(kv_cache, _private.attention_scales(layer)[1])
        q_rope = q[..., layer.qk_nope_head_dim :]
        return cutegen.rope_append_latent(
            q_rope,
            key[:, : layer.kv_lora_rank],
            key[:, layer.kv_lora_rank :],
            positions,
            self.module.rotary_emb.cos_sin_cache,
            cache,
            slots,
            norm_weight=norm.weight.data,
            eps=norm.variance_epsilon,
            out=q_rope,
            **options,
        )[1]

    def call_with(self, tokens: int) -> None:
        layer, indices = self.layer, meta(tokens, dtype=torch.int64)
        if self.q_norm is not None:
            self.q_norm(self.q_norm.input_with(tokens))
        q, key = self.heads.queries_with(tokens), meta(tokens, layer.head_size, dtype=self.dtype)
        cache_dtype = torch.uint8 if layer.impl.is_fp8 else self.dtype
        self._append(
            q, key, indices, meta(2, PAGE_STEP, layer.head_size, dtype=cache_dtype), indices
        )
        self.heads.call_with(tokens)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """vLLM's profile run misses the finished keys."""
        key_bytes = limits.tokens * self.layer.head_size * self.dtype.itemsize
        return _served.Needs(plan(self.call_with, 1).kernels, key_bytes)
