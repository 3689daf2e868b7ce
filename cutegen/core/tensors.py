"""What a plan knows of a tensor: how it lies in memory, but not what it holds."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.symbolic import code_of

ALIGNMENT = 16  # bytes, for TMA and for vector accesses
_LARGEST_SIZE = INT32_MAX - 1023  # coordinates are 32-bit and run to the end of the last tile


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """A view of one of a call's arguments, or of a buffer that its plan allocates."""

    buffer: str  # the name of that argument or buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DataType
    offset: int = 0  # in elements, from the start of the argument or buffer
    address: int | None = None  # of an argument; a buffer is aligned and overlaps nothing

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return byte_size(self.dtype)

    @property
    def extent_bytes(self) -> int:
        """The distance from the start of the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in self._dims)
        return (last + 1) * self.element_bytes

    @property
    def _dims(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> "TensorInfo":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def as_dtype(self, dtype: DataType) -> "TensorInfo":
        """Reinterpret the elements as another type of the same size."""
        assert byte_size(dtype) == self.element_bytes
        return replace(self, dtype=dtype)

    def columns(self, start: int, count: int) -> "TensorInfo":
        """Return a slice of the last dimension."""
        offset = self.offset + start * self.strides[-1] if start else self.offset
        return replace(self, shape=(*self.shape[:-1], count), offset=offset)

    def leading(self, rank: int) -> "TensorInfo":
        """Drop the trailing dimensions, which a kernel then addresses as contiguous."""
        return self.view(self.shape[:rank], self.strides[:rank])

    def unsqueezed(self, rank: int) -> "TensorInfo":
        """Add leading dimensions of size 1, up to `rank`."""
        added = rank - self.rank
        return self.view((1,) * added + self.shape, (0,) * added + self.strides)

    def broadcast(self, rank: int) -> "TensorInfo":
        """Return `unsqueezed(rank)` with a stride of 0 for each dimension of size 1."""
        return self.view(self.shape, [x * (size > 1) for size, x in self._dims]).unsqueezed(rank)

    def rows(self, rank: int) -> "TensorInfo":
        """Return the starts of the contiguous rows, as a tensor of `rank` dimensions."""
        return self.leading(self.rank - 1).broadcast(rank)

    def for_tma(self, rank: int) -> "TensorInfo":
        """Return the view for a tensor map. TMA checks even the strides of dimensions of size 1."""
        starts = self.rows(rank - 1)
        return self.view((*starts.shape, self.shape[-1]), (*starts.strides, 1))

    def merged_stride(self, start: int, stop: int) -> int | None:
        """Return the stride of these dimensions taken as one, or None if they have none."""
        dims = [(size, stride) for size, stride in self._dims[start:stop] if size > 1]
        for (_, outer), (size, stride) in itertools.pairwise(dims):
            if outer != size * stride:
                return None
        return dims[-1][1] if dims else 0

    def is_aligned(self, nbytes: int = ALIGNMENT) -> bool:
        return not self._start % nbytes

    @property
    def _start(self) -> int:
        offset_bytes = self.offset * self.element_bytes
        return offset_bytes if self.address is None else self.address + offset_bytes

    def has_aligned_rows(self) -> bool:
        """Whether each row, or head, is contiguous and starts on a multiple of 16 bytes."""
        if self.strides[-1] != 1:
            return False
        low_bits = 0
        for stride in self.rows(self.rank - 1).strides:
            low_bits = low_bits | stride
        return not (self._start % ALIGNMENT | low_bits % (ALIGNMENT // self.element_bytes))

    def overlaps(self, others: Iterable["TensorInfo | None"]) -> bool:
        """Whether this tensor's bytes reach into any other's. It takes a single guard."""
        found = False
        if self.address is not None:
            start, end = self._start, self._start + self.extent_bytes
            for other in others:
                if other is not None and other.address is not None:
                    found = found | (other._start < end) & (
                        start < other._start + other.extent_bytes
                    )
        return bool(found)

    def follows_in_rows(self, other: "TensorInfo") -> bool:
        """Whether each row lies between two of the other's, as the parts of a fused GEMM do."""
        own, theirs = (replace(x, shape=(1, *x.shape[1:])).extent_bytes for x in (self, other))
        pitch, distance = other.strides[0] * other.element_bytes, self._start - other._start
        is_parallel = self.strides[0] * self.element_bytes == pitch
        return bool(is_parallel & (theirs <= distance) & (distance + own <= pitch))

    def is_same_view(self, other: "TensorInfo") -> bool:
        if self.address is None or other.address is None:
            return self is other
        return bool(self._start == other._start) and self._dims == other._dims

    def __repr__(self) -> str:
        return f"{self.buffer}{code_of(self.shape)}"


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def check_addressable(name: str, sizes: Sequence[int]) -> None:
    if any(size > _LARGEST_SIZE for size in sizes):
        raise ArgumentError(
            f"{name} has shape {list(sizes)}; no dimension may exceed {_LARGEST_SIZE}"
        )
