"""cutegen.attention"""

from typing import Any

import torch
from torch import Tensor

from cutegen.emitters.attention.plan import plan_attention
from cutegen.ops import _attention_checks as rules
from cutegen.ops._define import Op


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Fused attention: softmax(q @ k.T * scale) @ v for each head.

    The last query of a sequence stands on its last key, and all masks given apply together.

    Args:
        q: [batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens; bfloat16, float16 or
            float8_e4m3fn. dim is a multiple of 8 up to 256.
        k: Likewise, with any length and a divisor of q's heads.
        v: As k, and may have a head dim of its own.
        cu_seqlens_q: [batch + 1] int32 or int64: where each sequence starts, then the last's end.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q: Not needed, since tiles are found on the device. A mask is checked against it.
        causal: Hide the keys past a query's position.
        window: (left, right): see this many keys on either side of it; -1 is unbounded.
        chunk: See only the keys in its own chunk of this many positions.
        mask: bool, True for visible; broadcasts to [batch, heads, max_q, max_kv].
        scale: Of the scores. The default is dim ** -0.5.
        softcap: Replace each score s with softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]. Each score loses slope * distance, after the cap.
        sinks: [heads]: one more score in each row, with no value.
        q_scale: Multiplies q: a number, or float32 that broadcasts to [batch, kv_heads].
        k_scale: Likewise for k.
        v_scale: Likewise for v.
        return_lse: Also return each row's natural log-sum-exp, in float32.
        out_dtype: The default is the type of `out`, or q's, or bfloat16 for FP8.
        out: Receives the result.

    Returns:
        The result, shaped like q with v's head dim; or that and the log-sum-exp. A row that sees no
        key is zero.
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = [x if isinstance(x, Tensor) else None for x in (q_scale, k_scale, v_scale)]
    if isinstance(mask, Tensor) and mask.dim() > 1:
        rules.longest(max_seqlen_q, mask, sides=1)
    results = OP(
        out, q, k, v, cu_seqlens_q, cu_seqlens_k, *scales, sinks, mask, alibi_slopes, *options
    )
    return results if return_lse else results[0]


OP = Op(
    "attention",
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_scale, "
    "Tensor? k_scale, Tensor? v_scale, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, "
    f"{rules.OPTIONS_SCHEMA}",
    outputs=["out", "lse"],
    check=rules.check_contiguous,
    plan=plan_attention,
    fixed=["sinks"],
    unplanned=rules.UNPLANNED,
    fp8=["q", "k", "v"],
)
