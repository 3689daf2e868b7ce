"""An attention module of vLLM, with its Q and K norms, RoPE and cache append in one kernel.

All that reads the step's batch is inside one torch op. vLLM splits its piecewise graphs there, as
it does at its own attention op.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import (
    DeepseekScalingRotaryEmbedding,
)
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

import cutegen
from cutegen.generator import plan
from cutegen.vllm import _private, _served
from cutegen.vllm._attention import CutegenAttention
from cutegen.vllm._fused_norm import require_plain
from cutegen.vllm._report import Declined
from cutegen.vllm._served import meta

OP = "vllm::cutegen_attention"
# Each runs qkv_proj, any q_norm and k_norm, rotary_emb, attn and o_proj.
CLASSES = _served.model_classes(
    "llama.LlamaAttention",
    "mistral.MistralAttention",
    "qwen3.Qwen3Attention",
    "qwen3_moe.Qwen3MoeAttention",
)


def require_table(rope: Any) -> None:
    """Require a RoPE that only looks its positions up in `cos_sin_cache`."""
    kind, methods = type(rope), ("forward", "forward_native", "forward_cuda")
    is_plain = all(getattr(kind, x, None) is getattr(RotaryEmbedding, x) for x in methods)
    if not is_plain and kind is not DeepseekScalingRotaryEmbedding:
        raise Declined(f"cutegen lacks {kind.__name__}")


def convert(module: Any, dtype: torch.dtype) -> "FusedAttention":
    """Make an attention module use `rope_append_kv`. If that raises, the module is as it was."""
    FusedAttention.require_served(module)
    require_table(module.rotary_emb)
    return FusedAttention(module, module.rotary_emb, dtype).install()


def _project(linear: Any, x: Any) -> Tensor:
    y: Tensor = linear(x)[0] if linear.return_bias else linear(x)
    return y


class FusedAttention:
    """Takes the place of an attention module's `forward`."""

    def __init__(self, module: Any, rope: Any, dtype: torch.dtype) -> None:
        self.module, self.layer, self.rope, self.dtype = module, module.attn, rope, dtype
        has_norms = hasattr(module, "q_norm") and getattr(module, "qk_norm", True)
        self.norms = {"q_norm": module.q_norm, "k_norm": module.k_norm} if has_norms else {}
        for norm in self.norms.values():
            require_plain(norm, dtype)
        if len(epsilons := {x.variance_epsilon for x in self.norms.values()}) > 1:
            raise Declined("its Q and K norms have different epsilons")
        self.options: dict[str, Any] = {"interleaved": not getattr(rope, "is_neox_style", True)}
        self.options |= {"eps": epsilons.pop()} if has_norms else {}
        self.heads = [self.layer.num_heads, self.layer.num_kv_heads, self.layer.num_kv_heads]
        self.detail = f"{'Q and K norms, ' if has_norms else ''}RoPE and the cache append"
        table = rope.cos_sin_cache
        self.signature = self.layer.head_size, self.layer.kv_cache_torch_dtype, table.dtype

    @staticmethod
    def require_served(module: Any) -> None:
        if not isinstance(module.attn.impl, CutegenAttention):
            raise Declined("its attention stays with vLLM")
        if module.attn.kv_sharing_target_layer_name or getattr(module, "do_llama_4_scaling", False):
            raise Declined("it shares another layer's cache, or scales Q by position")

    def install(self) -> "FusedAttention":
        plan(self.call_with, 1)  # raises what a real call would
        self.module.forward, self.layer.cutegen_attend = self, self.attend
        return self

    def __call__(self, positions: Tensor, hidden_states: Any) -> Tensor:
        return self.run(positions, hidden_states)

    def run(self, positions: Tensor, hidden_states: Any) -> Tensor:
        qkv = _project(self.module.qkv_proj, hidden_states)
        output = qkv.new_empty(qkv.shape[0], self.heads[0] * self.layer.head_size)
        name = _private.attention_name(self.layer)
        torch.ops.vllm.cutegen_attention(qkv, None, positions, output, name)
        return _project(self.module.o_proj, output)

    def attend(self, qkv: Tensor, _: None, positions: Tensor, output: Tensor, step: Any) -> None:
        batch, layer, kv_cache, slots = step
        if batch is None:  # the profile run has no cache
            output.zero_()
            return
        q = self._append(qkv, positions, kv_cache, slots)
        heads = output.view(len(output), self.heads[0], -1)
        layer.impl.forward(layer, q, None, None, kv_cache, batch, heads)

    def _append(self, qkv: Tensor, positions: Tensor, kv_cache: Tensor, slots: Tensor) -> Tensor:
        if len(qkv) != len(slots):  # either may be padded for a CUDA graph
            qkv, positions, slots = (
                x[: min(len(qkv), len(slots))] for x in (qkv, positions, slots)
            )
        impl = self.layer.impl
        _, k_scale, v_scale = impl.scales(self.layer)
        q, k, v = qkv.view(len(qkv), -1, impl.head_size).split_with_sizes(self.heads, dim=1)
        k_cache, v_cache = impl.caches(kv_cache)
        return cutegen.rope_append_kv(
            q,
            k,
            v,
            positions,
            self.rope.cos_sin_cache,
            k_cache,
            v_cache,
            slots,
            k_scale=k_scale,
            v_scale=v_scale,
            **{name: norm.weight.data for name, norm in self.norms.items()},
            **self.options,
        )

    def call_with(self, tokens: int) -> None:
        dim, indices = self.layer.head_size, meta(tokens, dtype=torch.int64)
        cache = meta(2, self.heads[1], 16, 2 * dim, dtype=self.layer.kv_cache_torch_dtype)
        self._append(meta(tokens, sum(self.heads) * dim, dtype=self.dtype), indices, cache, indices)

    def needs(self, limits: _served.Limits) -> _served.Needs:
        """vLLM's profile run misses the rotated queries."""
        query_bytes = limits.tokens * self.heads[0] * self.layer.head_size * self.dtype.itemsize
        return _served.Needs(plan(self.call_with, 1).kernels, query_bytes)


@eager_break_during_capture  # type: ignore[untyped-decorator]
@maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
def _attention_op(
    q: Tensor, kv: Tensor | None, positions: Tensor, output: Tensor, layer_name: LayerNameType
) -> None:
    """With no `kv`, `q` holds K and V too. Otherwise its RoPE columns are rotated in place."""
    step = get_attention_context(_private.resolved_name(layer_name))
    attend: Callable[..., None] = step[1].cutegen_attend
    attend(q, kv, positions, output, step)


direct_register_custom_op(
    "cutegen_attention", _attention_op, mutates_args=["q", "output"], fake_impl=lambda *_: None
)
