"""The `gemm-sweep` family: seeded random shapes, which show the FP8 GEMM's worst choices."""

import math
import random
from functools import partial

from benchmarks import gemm
from benchmarks.case import Cases

SHAPES = 60
_MOST_FLOPS = 1e12


def shapes(seed: int, count: int) -> list[tuple[int, int, int]]:
    """Return M, N and K, each uniform in its logarithm. Half of the shapes have M above 128."""
    draw = random.Random(seed)

    def size(least: int, most: int, multiple: int) -> int:
        return multiple * round(math.exp(draw.uniform(math.log(least), math.log(most))) / multiple)

    found: list[tuple[int, int, int]] = []
    while len(found) < count:
        m = size(128, 8192, 1) if len(found) % 2 else size(2, 128, 1)
        shape = m, size(512, 32768, draw.choice((64, 128, 256))), size(512, 20480, 128)
        if 2 * math.prod(shape) <= _MOST_FLOPS:
            found.append(shape)
    return found


def cases() -> Cases:
    sizes = sorted(shapes(seed=0, count=SHAPES))
    return {f"gemm-sweep/m{m}-n{n}-k{k}": partial(gemm.trial, m, n, k) for m, n, k in sizes}
