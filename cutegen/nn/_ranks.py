"""Which part of a layer a tensor-parallel or expert-parallel rank has."""

from collections.abc import Sequence
from typing import NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int


class Rank(NamedTuple):
    split: str | None
    rank: int
    world_size: int

    @classmethod
    def checked(cls, split: str | None, splits: Sequence[str], rank: int, size: int) -> "Rank":
        rank, size = as_int("rank", rank, minimum=0), as_int("world_size", size, minimum=1)
        if split not in splits and (split is not None or size > 1):
            raise ArgumentError(
                f"split is {split!r}; it must be {splits[0]!r} or {splits[1]!r}, or None if "
                "world_size is 1"
            )
        if rank >= size:
            raise ArgumentError(f"rank is {rank}; it must be less than world_size = {size}")
        return cls(split, rank, size)

    def part(self, split: str, size: int) -> range:
        """Return this rank's indices. As in vLLM, the first ranks take the experts left over."""
        if split != self.split:
            return range(size)
        share, left_over = divmod(size, self.world_size)
        if left_over and split != "experts":
            sharded = "intermediate size" if split == "inner" else split
            raise ArgumentError(
                f"world_size is {self.world_size}; it must divide the layer's {sharded}, {size}"
            )
        if not share:
            raise ArgumentError(
                f"world_size is {self.world_size}; it must be at most the layer's {size} {split}"
            )
        start = self.rank * share + min(self.rank, left_over)
        return range(start, start + share + (self.rank < left_over))


ONLY_RANK = Rank(None, 0, 1)
