"""How a paged cache must lie in memory."""

from cutegen._errors import ArgumentError
from cutegen.core.tensors import TensorInfo, check_addressable


def check_in_place(k_cache: TensorInfo, v_cache: TensorInfo) -> None:
    """Refuse a cache that the kernels cannot take as it lies, since a cache is never copied."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not cache.has_aligned_rows():
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)} and starts at {cache.address:#x}; "
                "each head must be contiguous and start on a multiple of 16 bytes"
            )


def check_reach(k_cache: TensorInfo, v_cache: TensorInfo) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_addressable(name, cache.shape)
        if max(cache.rows(3).strides[:2]) * cache.element_bytes >= 1 << 32:
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)}; the strides of its pages and of its "
                "slots must each be under 4 GiB"
            )


def page_shift(cache: TensorInfo) -> int:
    return int(cache.shape[1]).bit_length() - 1
