"""The shapes and dtypes that a KV cache may have."""

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.attention.plan import LONGEST
from cutegen.emitters.attention.problem import check_page_size
from cutegen.ops import _checks as check
from cutegen.ops._checks import E4M3, FLOATS, TYPES_8_BIT, TYPES_16_BIT

TYPES = {**{dtype: FLOATS[dtype] for dtype in TYPES_16_BIT}, **TYPES_8_BIT}


def check_dtype_for_queries(
    name: str, dtype: torch.dtype, query_name: str, query_dtype: torch.dtype
) -> None:
    """Refuse a cache dtype that the kernels do not pair with such queries."""
    if query_dtype != E4M3:
        check.dtype(name, dtype, [query_dtype, *TYPES_8_BIT])
    elif dtype != E4M3:
        raise ArgumentTypeError(
            f"{query_name} is {E4M3} and {name} is {dtype}; FP8 queries need an FP8 cache"
        )


def check_shapes(k_cache: Tensor, v_cache: Tensor, paged: bool = True) -> None:
    form = "[pages, page_size, kv_heads, dim]" if paged else "[batch, slots, kv_heads, dim]"
    check.dtype("k_cache", k_cache.dtype, TYPES)
    check.dtype("v_cache", v_cache.dtype, [k_cache.dtype])
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.dim() != 4:
            raise ArgumentError(f"{name} has shape {list(cache.shape)}; it must be {form}")
    expected = (*k_cache.shape[:3], v_cache.shape[3])
    reason = "v_cache must match k_cache in all but the last dimension"
    check.matches("v_cache", v_cache, expected, reason)
    if paged:
        check_page_size(int(k_cache.shape[1]))
    elif k_cache.shape[1] > LONGEST:
        raise ArgumentError(
            f"k_cache has shape {list(k_cache.shape)}; a request may have {LONGEST} slots at most"
        )
