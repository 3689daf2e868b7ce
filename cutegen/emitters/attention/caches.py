"""How a paged cache must lie in memory, and how the kernels divide by its page size."""

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen.core.arguments import Int32
from cutegen.core.tensors import TensorInfo, check_addressable

KEY_BITS = 30  # kKeyBits of struct PageSize
PAGE_SIZE_ARGUMENTS = (
    Int32("page_size", "the slots in a page"),
    Int32("page_inverse", "ceil(2^page_shift / page_size)"),
    Int32("page_shift", f"{KEY_BITS} + ceil(log2(page_size))"),
)


def check_in_place(k_cache: TensorInfo, v_cache: TensorInfo) -> None:
    """Refuse a cache that the kernels cannot take as it lies, since a cache is never copied."""
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if not cache.has_aligned_rows():
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)} and starts at {cache.address:#x}; "
                "each head must be contiguous and start on a multiple of 16 bytes"
            )


def reaches_slots(cache: TensorInfo) -> bool:
    """Return whether the stride between keys fits in the 32 bits that a paged kernel has for it."""
    return bool(cache.rows(3).strides[1] * cache.element_bytes < 1 << 32)


def check_reach(k_cache: TensorInfo, v_cache: TensorInfo) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_addressable(name, cache.shape)
        if max(cache.rows(3).strides[:2]) * cache.element_bytes >= 1 << 32:
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)}; the strides of its pages and of its "
                "slots must each be under 4 GiB"
            )


def page_divisor(page_size: int) -> dict[str, int]:
    """Return the values of PAGE_SIZE_ARGUMENTS, with which a kernel divides by multiplying.

    Rounding the inverse up adds less than `key / 2^shift` to a quotient. For a key below
    `2^KEY_BITS` that is under `1 / page_size`, so the quotient's integer part is exact.
    """
    shift = KEY_BITS + (page_size - 1).bit_length()
    inverse = ceil_div(1 << shift, page_size)
    return {"page_size": page_size, "page_inverse": inverse, "page_shift": shift}
