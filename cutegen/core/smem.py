"""The shared-memory plan. The kernel's struct and the launch's size both come from it."""

from collections.abc import Iterable
from dataclasses import dataclass

from cutegen._errors import ArgumentError
from cutegen._numbers import round_up
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.tile import Buffer
from cutegen.core.tmem import TmemAddress

Region = Buffer | Pipeline | Barriers | TmemAddress


class SharedMemoryError(ArgumentError):
    """A kernel does not fit its target."""


@dataclass(frozen=True)
class SharedPlan:
    placed: tuple[tuple[int, Region], ...]  # by offset

    @classmethod
    def of(cls, regions: Iterable[Region]) -> "SharedPlan":
        """Place the most strictly aligned regions first, which leaves no gaps."""
        placed, end = [], 0
        for region in sorted(regions, key=lambda region: -region.alignment):
            offset = round_up(end, region.alignment)
            placed.append((offset, region))
            end = offset + region.nbytes
        return cls(tuple(placed))

    @property
    def nbytes(self) -> int:
        return max((offset + region.nbytes for offset, region in self.placed), default=0)

    def require_within(self, budget: int, owner: str) -> None:
        if self.nbytes > budget:
            terms = " + ".join(f"{region.nbytes:,} ({region.name})" for _, region in self.placed)
            raise SharedMemoryError(
                f"shared memory is {terms} = {self.nbytes:,} bytes, but {owner} allows {budget:,}"
            )

    def describe(self) -> list[str]:
        return [
            f"{offset:>7} {region.nbytes:>7}  {region.name:<11} {_shape(region)}{region.purpose}"
            for offset, region in self.placed
        ]


def _shape(region: Region) -> str:
    if not isinstance(region, Buffer):
        return ""
    tile = region.tile
    swizzle = f", {tile.swizzle_bytes} B swizzle" if tile.swizzled else ""
    return f"{region.count} x [{tile.rows}, {tile.columns}] {tile.dtype.name}{swizzle}: "
