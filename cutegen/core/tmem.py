"""The tensor-memory plan. The kernel's addresses and its allocation both come from it."""

from collections.abc import Iterable
from dataclasses import dataclass

from cutegen._errors import ArgumentError

TMEM_LANES = 128
TMEM_COLUMNS = 512  # of 32 bits, in each SM
_LEAST_ALLOCATION = 32


class TensorMemoryError(ArgumentError):
    """A kernel does not fit in tensor memory."""


@dataclass(frozen=True)
class TmemBuffer:
    """`count` copies of a tile that spans all lanes and `columns` 32-bit columns."""

    name: str
    columns: int
    count: int
    purpose: str
    # Names an earlier buffer. Each copy then reuses that buffer's copy, from column `offset` on.
    over: str | None = None
    offset: int = 0


@dataclass(frozen=True)
class TmemAddress:
    """The word of shared memory to which the allocator writes. A kernel lists it as a region."""

    name = "tmem"
    purpose = "the address of the allocation in tensor memory"
    nbytes = 4
    alignment = 4


@dataclass(frozen=True)
class PlacedTmemBuffer:
    buffer: TmemBuffer
    first: int  # the first copy's first column
    stride: int  # the columns from one copy to the next

    @property
    def end(self) -> int:
        return self.first + self.stride * (self.buffer.count - 1) + self.buffer.columns


@dataclass(frozen=True)
class TmemPlan:
    placed: tuple[PlacedTmemBuffer, ...]
    ctas: int = 1  # 2 if a CTA pair allocates together; each CTA then has all these columns

    @classmethod
    def of(cls, buffers: Iterable[TmemBuffer], ctas: int = 1) -> "TmemPlan":
        """Place the buffers in their order."""
        placed: dict[str, PlacedTmemBuffer] = {}
        end = 0
        for buffer in buffers:
            if buffer.over is None:
                placed[buffer.name] = PlacedTmemBuffer(buffer, end, buffer.columns)
                end = placed[buffer.name].end
            else:
                placed[buffer.name] = _overlaid(buffer, placed[buffer.over])
        return cls(tuple(placed.values()), ctas)

    @property
    def columns(self) -> int:
        return max((x.end for x in self.placed), default=0)

    @property
    def allocated_columns(self) -> int:
        """The size of the allocation, which must be a power of two."""
        return max(1 << (self.columns - 1).bit_length(), _LEAST_ALLOCATION) if self.placed else 0

    def require_fits(self) -> None:
        if self.columns > TMEM_COLUMNS:
            own = (x.buffer for x in self.placed if x.buffer.over is None)
            terms = " + ".join(f"{x.count} x {x.columns} ({x.name})" for x in own)
            raise TensorMemoryError(
                f"tensor memory is {terms} = {self.columns} columns, but an SM has {TMEM_COLUMNS}"
            )

    @property
    def heading(self) -> str:
        owner = " in each CTA of a pair" if self.ctas > 1 else ""
        return (
            f"Tensor memory: {self.allocated_columns} of {TMEM_COLUMNS} columns{owner} "
            "(first column, columns, name)"
        )

    def describe(self) -> list[str]:
        lines = []
        for x in self.placed:
            buffer = x.buffer
            over = f", over {buffer.over}" if buffer.over else ""
            shape = f"{buffer.count} x [{TMEM_LANES}, {buffer.columns}]{over}"
            size = buffer.count * buffer.columns
            lines.append(f"{x.first:>7} {size:>7}  {buffer.name:<11} {shape}: {buffer.purpose}")
        return lines


def _overlaid(buffer: TmemBuffer, host: PlacedTmemBuffer) -> PlacedTmemBuffer:
    under = host.buffer
    if buffer.count > under.count or buffer.offset + buffer.columns > under.columns:
        raise TensorMemoryError(
            f"{buffer.name} has {buffer.count} x {buffer.columns} columns from column "
            f"{buffer.offset}, but lies over {under.name}, which has "
            f"{under.count} x {under.columns}"
        )
    return PlacedTmemBuffer(buffer, host.first + buffer.offset, host.stride)
