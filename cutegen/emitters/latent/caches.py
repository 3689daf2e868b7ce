"""How a latent cache must lie in memory, and the kernel arguments that describe it."""

from typing import Any

from cutegen._errors import ArgumentError
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.tensors import ALIGNMENT, TensorInfo
from cutegen.emitters.attention.caches import KEY_BITS, PAGE_SIZE_ARGUMENTS, page_divisor
from cutegen.emitters.latent.records import Record


def declare(record: Record, prefix: str = "", written: bool = False) -> tuple[Argument, ...]:
    """Return the kernel arguments of one cache."""
    about = "[page, slot]; a record is contiguous"
    return (
        Strided(f"{prefix}cache", record.dtype, 2, about, written=written),
        Int32(f"{prefix}pages", "the pages in the cache"),
        *(Int32(prefix + x.name, x.about) for x in PAGE_SIZE_ARGUMENTS),
    )


def arguments(cache: TensorInfo, record: Record, prefix: str = "") -> dict[str, Any]:
    """Return the values of `declare`'s arguments, or refuse a cache that would need a copy."""
    name, (pages, page_size, _) = f"{prefix}cache", cache.shape
    if pages * page_size >= 1 << KEY_BITS:
        raise ArgumentError(
            f"{name} has shape {list(cache.shape)}; it must have fewer than 2^{KEY_BITS} slots"
        )
    records = cache.as_dtype(record.dtype)
    if record.has_scale_plane:
        if page_size > 1 and cache.strides[1] != record.token_bytes:
            raise ArgumentError(
                f"{name} has strides {list(cache.strides)}; each page must be contiguous, because "
                "its scales lie behind all of its records"
            )
        records = records.view(cache.shape, (cache.strides[0], record.nbytes, cache.strides[2]))
    if pages and not records.has_aligned_rows():
        raise ArgumentError(
            f"{name} has strides {list(cache.strides)} and starts at {cache.address:#x}; each "
            f"record must be contiguous and start on a multiple of {ALIGNMENT} bytes"
        )
    values = {"cache": records.rows(2), "pages": pages, **page_divisor(int(page_size))}
    return {prefix + key: value for key, value in values.items()}
