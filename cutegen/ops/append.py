"""cutegen.append_kv"""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.attention.plan_elementwise import plan_append
from cutegen.emitters.attention.problem import check_heads
from cutegen.ops import _caches
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, INDICES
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
    paged: bool = True,
) -> None:
    """Write new tokens' keys and values into a KV cache, divided by their scales.

    The caches are written in place, and are never copied. An 8-bit cache is rounded to nearest and
    saturates. int8 has no NaN, and stores one as 0.

    Keys and values in float8_e4m3fn count as quantized already. Their bits are copied unchanged to
    a cache of that dtype, and their scales go to `paged_attention` only.

    Args:
        k: [tokens, kv_heads, dim] or [batch, seq, kv_heads, dim], in bfloat16, float16, float32 or
            float8_e4m3fn. Head dims are multiples of 8 up to 512.
        v: The values, with k's dtype and shape, except that the head dim may differ.
        k_cache: [pages, page_size, kv_heads, dim], in bfloat16, float16, float8_e4m3fn or int8.
            `page_size` is 1, 2, 4, 8 or a multiple of 16. Any strides will do that keep each head
            contiguous and on a multiple of 16 bytes.
        v_cache: The value cache, with k_cache's dtype and shape, except that it has v's head dim.
        slots: [tokens] or [batch, seq], in int32 or int64: `page * page_size + offset` for each
            token, as in vLLM's `slot_mapping`. A token whose slot is -1, or otherwise outside the
            cache, is skipped. No two tokens may share a slot.
        k_scale: The keys' divisor: a positive number, or a float32 tensor that broadcasts to
            [kv_heads]. Give the same one to `paged_attention`. The default is 1, and FP8 keys
            allow no other.
        v_scale: The values' divisor, in the same forms as `k_scale`.
        paged: False takes the caches of `kvcache_attention`, in which each request is one page of
            any size.

    Raises:
        ArgumentError: A shape, dtype, device or scale breaks these rules, or a cache is not
            aligned.

    Examples:
        >>> k, v = torch.randn(2, 3, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> k_cache, v_cache = torch.zeros(2, 4, 16, 8, 128, device="cuda", dtype=torch.bfloat16)
        >>> slots = torch.tensor([32, 33, -1], device="cuda")  # Page 2 gets the first two tokens.
        >>> cutegen.append_kv(k, v, k_cache, v_cache, slots)
    """
    factors = check.factor("k_scale", k_scale, True), check.factor("v_scale", v_scale, True)
    scales = check.tensors_among(k_scale, v_scale)
    if paged is not True:
        check.flag("paged", paged)
    _OP(k_cache, v_cache, k, v, slots, *scales, *factors, paged)


def _check(call: Any) -> Outputs:
    k, v, k_cache, v_cache, slots = call.k, call.v, call.k_cache, call.v_cache, call.slots
    _caches.check_shapes(k_cache, v_cache, call.paged)
    kv_heads = k_cache.shape[2]
    check_heads(kv_heads, kv_heads, k_cache.shape[3], v_cache.shape[3])
    check.dtype("k", k.dtype, [*FLOATS, E4M3])
    check.dtype("v", v.dtype, [k.dtype])
    if k.dtype == E4M3:
        _check_quantized(call)
    if k.dim() not in (3, 4):
        raise ArgumentError(
            f"k has shape {list(k.shape)}; it must be [tokens, kv_heads, dim] or "
            "[batch, seq, kv_heads, dim]"
        )
    for name, tensor, cache in (("k", k, k_cache), ("v", v, v_cache)):
        reason = "k and v must have the same tokens, and their caches' KV heads and head dims"
        check.matches(name, tensor, (*k.shape[:-2], *cache.shape[2:]), reason)
    check.dtype("slots", slots.dtype, INDICES)
    check.matches("slots", slots, k.shape[:-2], "each token of k has one slot")
    for name, scale in (("k_scale", call.k_scale), ("v_scale", call.v_scale)):
        if scale is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            check.broadcasts(name, scale, (kv_heads,), "[kv_heads]")
    return {}


def _check_quantized(call: Any) -> None:
    """Refuse a scale for FP8 input, since it could mean a divisor or the scale already applied."""
    if call.k_cache.dtype != E4M3:
        raise ArgumentTypeError(
            f"k is {E4M3} and k_cache is {call.k_cache.dtype}; FP8 input needs an FP8 cache"
        )
    for name, scale, factor in (
        ("k_scale", call.k_scale, call.k_factor),
        ("v_scale", call.v_scale, call.v_factor),
    ):
        if scale is not None or factor != 1:
            raise ArgumentError(
                f"{name} is {factor if scale is None else 'a tensor'}; FP8 keys and values are "
                "copied unchanged, so give their scales only to paged_attention"
            )


_OP = Op(
    "append_kv",
    "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, Tensor? k_scale, "
    "Tensor? v_scale, float k_factor, float v_factor, bool paged=True",
    outputs=[],
    check=_check,
    plan=plan_append,
    fixed=["k_cache", "v_cache", "k_scale", "v_scale"],
    unplanned=["paged"],
    fp8=["k_cache", "v_cache", "k", "v"],
)
