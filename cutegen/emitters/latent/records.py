"""The formats of a latent cache: how one token's key lies in its record."""

from dataclasses import dataclass

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import TYPES_16_BIT, DataType, byte_size, short_name

VALUE_DIMS = {576: 512, 512: 512, 320: 256}  # by the key's width
_PLANE_BYTES = 8  # kPlaneBytes of struct LatentRecord


@dataclass(frozen=True, kw_only=True)
class Record:
    """A key of `dim` columns: first `coded` e4m3 codes, and then 16-bit columns.

    Offsets count bytes. Scales that start at `nbytes` lie in a plane behind the page's records.
    """

    name: str
    dim: int
    coded: int
    nbytes: int
    wide_dtype: DataType = DataType.bf16
    wide_offset: int = 0
    group: int = 0  # the codes that share a scale, or 0 if the record has no scales
    scale_dtype: DataType = DataType.f32  # u8 stands for UE8M0 exponents
    scale_offset: int = 0
    floors_scale: bool = False  # the quantizer's floor is on the scale, not on the group's maximum

    def __str__(self) -> str:
        return self.name

    @property
    def v_dim(self) -> int:
        return VALUE_DIMS[self.dim]

    @property
    def dtype(self) -> DataType:
        """The element type under which the kernels take the cache."""
        return DataType.e4m3 if self.coded else self.wide_dtype

    @property
    def has_scale_plane(self) -> bool:
        return self.scale_offset == self.nbytes

    @property
    def has_float_scales(self) -> bool:
        """Whether a scale need not be a power of two, so that 16 bits cannot hold a value."""
        return self.group > 0 and self.scale_dtype == DataType.f32

    @property
    def token_bytes(self) -> int:
        return self.nbytes + (_PLANE_BYTES if self.has_scale_plane else 0)

    @property
    def float_dtypes(self) -> tuple[DataType, ...]:
        """The 16-bit types that queries, appended keys and gathered keys may have."""
        return TYPES_16_BIT if self.coded and not self.group else (self.wide_dtype,)

    @property
    def query_dtypes(self) -> tuple[DataType, ...]:
        return (*self.float_dtypes, *([DataType.e4m3] if self.coded and not self.group else []))


PACKED = {
    "deepseek_v32": Record(
        name="v32",
        dim=576,
        coded=512,
        nbytes=656,
        wide_offset=528,
        group=128,
        scale_offset=512,
        floors_scale=True,
    ),
    "deepseek_v4": Record(
        name="v4",
        dim=512,
        coded=448,
        nbytes=576,
        wide_offset=448,
        group=64,
        scale_dtype=DataType.u8,
        scale_offset=576,
    ),
    "deepseek_v41": Record(
        name="v41",
        dim=512,
        coded=512,
        nbytes=528,
        group=32,
        scale_dtype=DataType.u8,
        scale_offset=512,
    ),
}


def plain(dtype: DataType, dim: int) -> Record:
    """Return the record of a cache whose columns all have one type."""
    is_fp8 = dtype == DataType.e4m3
    return Record(
        name=f"{short_name(dtype)}x{dim}",
        dim=dim,
        coded=dim if is_fp8 else 0,
        nbytes=dim * byte_size(dtype),
        wide_dtype=DataType.bf16 if is_fp8 else dtype,
    )


RECORDS = (
    *(plain(dtype, dim) for dtype in (*TYPES_16_BIT, DataType.e4m3) for dim in VALUE_DIMS),
    *PACKED.values(),
)


def record_of(name: str, cache_format: str | None, dtype: DataType, width: int) -> Record:
    """Return the record of the cache called `name`, whose last dimension is `width`."""
    if cache_format is None:
        if width not in VALUE_DIMS:
            raise ArgumentError(
                f"{name} has a last dimension of {width}; with no cache_format it must be one of "
                f"{tuple(VALUE_DIMS)}"
            )
        return plain(dtype, width)
    record = PACKED[cache_format]
    if width != record.token_bytes:
        raise ArgumentError(
            f"{name} has a last dimension of {width}; cache_format {cache_format!r} needs "
            f"{record.token_bytes}"
        )
    return record
