"""What a family's module gives the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

OURS = "cutegen"
HELD_OUT = "held-out/"  # ahead of a case's name
DSL = "dsl/"  # ahead of the name of a case that runs on the CuTe DSL kernels


@dataclass(frozen=True)
class Trial:
    """One set of a case's inputs, with each contender's call on it."""

    calls: dict[str, Callable[[], Tensor]]
    reference: Callable[[], Tensor]
    tolerance: float  # on the norm of the error, relative to the reference's
    flops: float
    moved_bytes: float  # each input read once, and the output written once
    unchecked: frozenset[str] = frozenset()  # baselines on other data, which must only be finite
    used_rows: Tensor | None = None  # a mask of the result's rows, where some are padding
    meaning: Callable[[Tensor], Tensor] | None = None  # turns indices into values to compare

    def result(self, contender: str) -> Tensor:
        """What the reference is compared with."""
        result = self.calls[contender]()
        if self.meaning:
            return self.meaning(result)
        return result if self.used_rows is None else result.flatten(0, -2)[self.used_rows]


Cases = dict[str, Callable[[], Trial]]
