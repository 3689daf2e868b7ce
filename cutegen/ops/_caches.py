"""What a paged cache must be."""

from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.attention.problem import check_page_size
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops._checks import BYTES, FLOATS, HALVES

TYPES = {**{dtype: FLOATS[dtype] for dtype in HALVES}, **BYTES}


def check_shapes(k_cache: Tensor, v_cache: Tensor) -> None:
    check.dtype("k_cache", k_cache.dtype, TYPES)
    check.dtype("v_cache", v_cache.dtype, [k_cache.dtype])
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.dim() != 4:
            raise ArgumentError(
                f"{name} has shape {list(cache.shape)}; it must be "
                "[pages, page_size, kv_heads, dim]"
            )
    expected = (*k_cache.shape[:3], v_cache.shape[3])
    check.shape("v_cache", v_cache, expected, "that of k_cache but for the head dim")
    check_page_size(int(k_cache.shape[1]))


def check_in_place(k_cache: Tensor, v_cache: Tensor) -> None:
    """A cache is never copied."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not layouts.in_place(cache):
            raise ArgumentError(
                f"{name} has strides {list(cache.stride())} and starts at {cache.data_ptr():#x}; "
                "each head must be contiguous and start on a multiple of 16 bytes"
            )


def check_reach(k_cache: Tensor, v_cache: Tensor) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check.addressable(name, cache.shape)
        if max(layouts.row_strides(cache, 3)[:2]) * cache.element_size() >= 1 << 32:
            raise ArgumentError(
                f"{name} has strides {list(cache.stride())}; one page must lie less than 4 GiB "
                "from the next, and so must one slot"
            )


def page_shift(cache: Tensor) -> int:
    return cache.shape[1].bit_length() - 1
