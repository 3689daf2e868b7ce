"""cutegen.append_kv"""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.attention.plan_elementwise import plan_append
from cutegen.emitters.attention.problem import check_heads
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _caches
from cutegen.ops import _checks as check
from cutegen.ops._checks import FLOATS, INDICES
from cutegen.ops._define import Op
from cutegen.ops._signature import Outputs


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write new tokens' keys and values into a paged cache, divided by their scales.

    Args:
        k: [tokens, kv_heads, dim] or [batch, seq, kv_heads, dim]; bfloat16, float16 or float32.
        v: As k, and may have a head dim of its own.
        k_cache: [pages, page_size, kv_heads, dim] with any strides; bfloat16, float16,
            float8_e4m3fn or int8. The 8-bit types round to nearest and saturate.
        v_cache: As k_cache.
        slots: int32 or int64, one for each token: page * page_size + its place in the page. A token
            whose slot is -1, or otherwise outside the cache, is skipped.
        k_scale: A positive number, or float32 that broadcasts to [kv_heads]. `paged_attention`
            takes the same one.
        v_scale: Likewise for v.
    """
    factors = rules.factor("k_scale", k_scale, True), rules.factor("v_scale", v_scale, True)
    scales = [x if isinstance(x, Tensor) else None for x in (k_scale, v_scale)]
    _OP(k_cache, v_cache, k, v, slots, *scales, *factors)


def _check(call: Any) -> Outputs:
    k, v, k_cache, v_cache, slots = call.k, call.v, call.k_cache, call.v_cache, call.slots
    _caches.check_shapes(k_cache, v_cache)
    kv_heads = k_cache.shape[2]
    check_heads(kv_heads, kv_heads, k_cache.shape[3], v_cache.shape[3])
    check.dtype("k", k.dtype, FLOATS)
    check.dtype("v", v.dtype, [k.dtype])
    if k.dim() not in (3, 4):
        raise ArgumentError(
            f"k has shape {list(k.shape)}; it must be [tokens, kv_heads, dim] or "
            "[batch, seq, kv_heads, dim]"
        )
    for name, tensor, cache in (("k", k, k_cache), ("v", v, v_cache)):
        check.shape(name, tensor, (*k.shape[:-2], *cache.shape[2:]), "of its cache's heads and dim")
    check.dtype("slots", slots.dtype, INDICES)
    check.shape("slots", slots, k.shape[:-2], "one for each token")
    for name, scale in (("k_scale", call.k_scale), ("v_scale", call.v_scale)):
        if scale is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            check.broadcasts(name, scale, (kv_heads,), "[kv_heads]")
    return {}


_OP = Op(
    "append_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, Tensor? k_scale, "
    "Tensor? v_scale, float k_factor, float v_factor",
    outputs=[],
    check=_check,
    plan=plan_append,
    fixed=["k_cache", "v_cache", "k_scale", "v_scale"],
    fp8=["k_cache", "v_cache"],
)
