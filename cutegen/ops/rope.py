"""cutegen.rope_append_kv and cutegen.rope_append_latent"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.fusion.rope import WIDEST_HEAD, plan_rope_append, plan_rope_append_latent
from cutegen.ops import _caches, latent_cache
from cutegen.ops import _checks as check
from cutegen.ops import _rows as rows
from cutegen.ops._checks import INDICES
from cutegen.ops._define import Op
from cutegen.ops._latent_checks import torch_types
from cutegen.ops._signature import Output, Outputs


def rope_append_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Apply the Q and K norms and RoPE, and append K and V to a paged cache, in one launch.

    The arithmetic is in float32, and each result is rounded once. The caches are written as by
    `append_kv`, whose rules for them, for `slots` and for the scales hold here too.

    Args:
        q: [tokens, heads, dim] in bfloat16 or float16. Head dims are multiples of 8 up to 256.
        k: [tokens, kv_heads, dim] in the dtype of `q`.
        v: [tokens, kv_heads, dim_v] in the dtype of `q`.
        positions: int32 or int64 [tokens]. A token whose position is outside the table is not
            rotated.
        cos_sin: [positions, rope_dim] in the dtype of `q` or float32, as vLLM's `cos_sin_cache`:
            `rope_dim / 2` cosines and then as many sines. RoPE applies to a head's first
            `rope_dim` columns, a multiple of 16.
        k_cache: [pages, page_size, kv_heads, dim] in the dtype of `q`, float8_e4m3fn or int8.
        v_cache: The value cache, with k_cache's dtype and v's head dim.
        slots: [tokens] in int32 or int64. A token whose slot is -1 still gets its query.
        q_norm: [dim] in the dtype of `q`: the weight of an RMSNorm on each head, before RoPE.
        k_norm: The weight of the same norm on the keys.
        eps: What both norms add to the mean square.
        interleaved: Pair adjacent columns, as GPT-J does. By default column `i` is paired with
            `i + rope_dim / 2`, as in Llama.
        k_scale: The keys' divisor: a positive number, or float32 that broadcasts to [kv_heads].
        v_scale: The values' divisor.
        out: A tensor like `q`, to receive the queries. It may be `q`.

    Returns:
        The rotated queries.

    Raises:
        ArgumentError: A shape, dtype, device or scale breaks these rules, or a cache is not
            aligned.

    Examples:
        >>> q, k, v = torch.randn(3, 12, 128, device="cuda").bfloat16().split([8, 2, 2], dim=1)
        >>> k_cache, v_cache = q.new_zeros(2, 4, 16, 2, 128)
        >>> angles = torch.arange(99.0, device="cuda").outer(torch.rand(64, device="cuda"))
        >>> cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        >>> positions = slots = torch.arange(3, device="cuda")
        >>> q = cutegen.rope_append_kv(q, k, v, positions, cos_sin, k_cache, v_cache, slots)
    """
    check.flag("interleaved", interleaved)
    tensors = q, k, v, positions, cos_sin, slots, q_norm, k_norm
    scales = check.tensors_among(k_scale, v_scale)
    factors = check.factor("k_scale", k_scale, True), check.factor("v_scale", v_scale, True)
    numbers = *factors, check.number("eps", eps)
    return cast(Tensor, _KV(out, k_cache, v_cache, *tensors, *scales, *numbers, interleaved)[0])


def rope_append_latent(
    q: Tensor,
    latent: Tensor,
    rope: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    cache_format: str | None = None,
    kv_scale: float | Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Normalize a latent (MLA) key, apply RoPE to it and the queries, and append it, in one launch.

    RoPE pairs adjacent columns, as in DeepSeek's models. The cache gets the bytes that
    `append_latent` would write for the returned key, under the same rules.

    Args:
        q: [tokens, heads, rope_dim] in bfloat16 or float16: the queries' RoPE columns.
        latent: [tokens, latent_dim] in the dtype of `q`, with `latent_dim` a multiple of 8.
        rope: [tokens, rope_dim]: the key's other columns, with `rope_dim` a multiple of 16.
        positions: int32 or int64 [tokens]. A token whose position is outside the table is not
            rotated.
        cos_sin: [positions, rope_dim] in the dtype of `q` or float32: `rope_dim / 2` cosines and
            then as many sines.
        cache: [pages, page_size, width], for keys of `latent_dim + rope_dim` columns.
        slots: [tokens] in int32 or int64. A token whose slot is -1 still gets its results.
        norm_weight: [latent_dim] in the dtype of `q`: the weight of an RMSNorm on `latent`.
        eps: What that norm adds to the mean square.
        cache_format: The cache's packed format, or None.
        kv_scale: A plain cache's divisor: a positive number, or one float32 element.
        out: A tensor like `q`, to receive the queries. It may be `q`.

    Returns:
        The rotated queries, and the [tokens, latent_dim + rope_dim] keys, which a prefill expands.

    Raises:
        ArgumentError: A shape, dtype, device or scale breaks these rules, or the cache is not
            aligned.

    Examples:
        >>> q = torch.randn(3, 16, 64, device="cuda", dtype=torch.bfloat16)
        >>> latent, rope = q.new_ones(3, 576).split([512, 64], dim=1)
        >>> cos_sin, cache = q.new_ones(99, 64), q.new_zeros(4, 64, 576)
        >>> positions = slots = torch.arange(3, device="cuda")
        >>> q, keys = cutegen.rope_append_latent(q, latent, rope, positions, cos_sin, cache, slots)
    """
    inputs = q, latent, rope, positions, cos_sin, norm_weight, check.number("eps", eps), slots
    options = latent_cache.cache_options(kv_scale, cache_format)
    return cast("tuple[Tensor, Tensor]", _LATENT(out, cache, *inputs, *options))


def _check_queries(call: Any) -> Output:
    q = call.q
    rows.check_queries(q)
    rows.check_table(call.positions, call.cos_sin, q)
    check.dtype("slots", call.slots.dtype, INDICES)
    check.shape("slots", call.slots, q.shape[:1], "[tokens]")
    check.output(call.out, q, q.shape, "[tokens, heads, dim]")
    return Output(tuple(q.shape), q.dtype)


def _check_kv(call: Any) -> Outputs:
    q, k_cache, out = call.q, call.k_cache, _check_queries(call)
    _caches.check_shapes(k_cache, call.v_cache)
    _caches.check_dtype_for_queries("k_cache", k_cache.dtype, "q", q.dtype)
    check.matches("q", q, (*q.shape[:2], k_cache.shape[3]), "q must have k_cache's head dim")
    for name, cache in (("k", k_cache), ("v", call.v_cache)):
        rows.check_columns(f"{name}_cache", cache, WIDEST_HEAD)
        reason = "k and v must have q's tokens, and their caches' KV heads and head dims"
        check.dtype(name, getattr(call, name).dtype, [q.dtype])
        check.matches(name, getattr(call, name), (q.shape[0], *cache.shape[2:]), reason)
        if (scale := getattr(call, f"{name}_scale")) is not None:
            check.dtype(f"{name}_scale", scale.dtype, [torch.float32])
            check.broadcasts(f"{name}_scale", scale, (cache.shape[2],), "[kv_heads]")
    rows.check_norm("q_norm", call.q_norm, q, call.eps)
    rows.check_norm("k_norm", call.k_norm, q, call.eps)
    return {"out": out}


def _check_latent(call: Any) -> Outputs:
    q, out, record = call.q, _check_queries(call), latent_cache.check_cache(call)
    tokens, rope_dim = q.shape[0], call.cos_sin.shape[1]
    check.dtype("q", q.dtype, torch_types(record.float_dtypes))
    check.shape("q", q, (*q.shape[:2], rope_dim), "[tokens, heads, rope_dim]")
    if rope_dim >= record.dim:
        raise ArgumentError(f"cos_sin has {rope_dim} columns; the whole key has {record.dim}")
    reason = f"latent and rope together hold the key's {record.dim} columns"
    for name, columns in (("rope", rope_dim), ("latent", record.dim - rope_dim)):
        check.dtype(name, getattr(call, name).dtype, [q.dtype])
        check.matches(name, getattr(call, name), (tokens, columns), reason)
    rows.check_norm("norm_weight", call.norm_weight, call.latent, call.eps)
    return {"out": out, "key": Output((tokens, record.dim), q.dtype)}


_KV = Op(
    "rope_append_kv",
    "Tensor(b!) k_cache, Tensor(c!) v_cache, Tensor q, Tensor k, Tensor v, Tensor positions, "
    "Tensor cos_sin, Tensor slots, Tensor? q_norm, Tensor? k_norm, Tensor? k_scale, "
    "Tensor? v_scale, float k_factor, float v_factor, float eps, bool interleaved",
    outputs=["out"],
    check=_check_kv,
    plan=plan_rope_append,
    fixed=["k_cache", "v_cache", "cos_sin", "q_norm", "k_norm", "k_scale", "v_scale"],
    fp8=["k_cache", "v_cache"],
)
_LATENT = Op(
    "rope_append_latent",
    "Tensor(b!) cache, Tensor q, Tensor latent, Tensor rope, Tensor positions, Tensor cos_sin, "
    f"Tensor? norm_weight, float eps, {latent_cache.CACHE_SCHEMA}",
    outputs=["out", "key"],
    check=_check_latent,
    plan=plan_rope_append_latent,
    fixed=["cache", "cos_sin", "norm_weight", "kv_scale"],
    fp8=["cache"],
    packed={"cache": "cache_format"},
)
