"""cutegen.append_kv"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen._settings import Settings
from cutegen.core.choice import only
from cutegen.emitters.attention.append import AppendSpec
from cutegen.emitters.attention.problem import check_heads
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _caches
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._checks import ALIGNMENT, FLOATS, INDICES


class _Tensors(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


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
    tensors = _Tensors._make((k, v, k_cache, v_cache, slots, *scales))
    if library.needs_dispatcher(tensors[:5], tensors[5:]):
        check.tensors(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
        check.dtype("k_cache", k_cache.dtype, _caches.TYPES)
        _OP(k_cache, v_cache, k, v, slots, *scales, *factors)
    else:
        _run(tensors, factors)
        library.mark_written(k_cache)
        library.mark_written(v_cache)


def _check(tensors: _Tensors, tracing: bool = False) -> None:
    k, v, k_cache, v_cache, slots = tensors[:5]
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
    for name, scale in (("k_scale", tensors.k_scale), ("v_scale", tensors.v_scale)):
        if scale is not None:
            check.dtype(name, scale.dtype, [torch.float32])
            check.broadcasts(name, scale, (kv_heads,), "[kv_heads]")
    check.one_gpu(**tensors._asdict(), tracing=tracing)


def _bind(settings: Settings, tensors: _Tensors, factors: tuple[float, float]) -> Any:
    """Returns None if k or v must be copied first, or if there is nothing to write."""
    _check(tensors)
    k, v, k_cache, v_cache, slots, k_scale, v_scale = tensors
    rows, device = k.shape[:-1].numel(), k.get_device()
    check.addressable("the heads of k", (rows,))
    check.writable("k_cache", k_cache)
    check.writable("v_cache", v_cache)
    if not (rows and k_cache.numel() and all(map(layouts.in_vectors, tensors[:4]))):
        return None
    arch = kernels.machine(device, settings).arch
    spec = AppendSpec(arch=arch.name, dtype=FLOATS[k.dtype], cache=_caches.TYPES[k_cache.dtype])
    vectors = k.shape[-1] // spec.vector, v.shape[-1] // spec.vector
    named = zip(tensors._fields, (k, v, k_cache, v_cache), strict=False)
    geometry = {
        **{f"{name}_strides": layouts.row_strides(x, x.dim() - 1) for name, x in named},
        "slots_strides": layouts.broadcast_strides(slots, 2),
        "k_scale_strides": layouts.broadcast_strides(k_scale, 1),
        "v_scale_strides": layouts.broadcast_strides(v_scale, 1),
        "k_factor": factors[0], "v_factor": factors[1], "wide_slots": slots.dtype == torch.int64,
        "pages": len(k_cache), "page_shift": _caches.page_shift(k_cache),
        "rows": rows, "tokens": k.shape[-3], "kv_heads": k.shape[-2],
        "key_vectors": vectors[0], "value_vectors": vectors[1],
    }  # fmt: skip
    ctas = ceil_div(rows, spec.roles.threads // sum(vectors))
    return kernels.bind(spec.op, only(spec, ctas), device, geometry)


_PLANS = library.Plans(_bind)


def _run(tensors: _Tensors, factors: tuple[float, float]) -> None:
    binding = _PLANS.get(
        (factors, *map(library.describe, tensors)), tensors.k.get_device(), tensors, factors
    )
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if binding and not (addresses[0] | addresses[1] | addresses[2] | addresses[3]) % ALIGNMENT:
        binding.launch(library.current_stream(tensors.k.get_device()), *addresses)
    elif tensors.k.numel() and tensors.k_cache.numel():
        _caches.check_in_place(tensors.k_cache, tensors.v_cache)
        _run(tensors._replace(k=layouts.usable(tensors.k), v=layouts.usable(tensors.v)), factors)


def _tensors(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, *others: Any) -> _Tensors:
    return _Tensors._make((k, v, check.as_e4m3(k_cache), check.as_e4m3(v_cache), *others[:3]))


_OP = library.register(
    "append_kv(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, "
    "Tensor? k_scale, Tensor? v_scale, float k_factor, float v_factor) -> ()",
    lambda *arguments: _run(_tensors(*arguments), arguments[-2:]),
    lambda *arguments: _check(_tensors(*arguments), tracing=True),
)
