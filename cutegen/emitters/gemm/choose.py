"""Choosing a GEMM kernel: list the target's layouts, score them, keep the cheapest."""

import math
import re
from collections.abc import Container, Iterable
from functools import lru_cache

from cutegen.core.choice import Choice, Machine, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import cost, variants
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.emitters.gemm.spec import GemmSpec

MAX_KERNELS = 8  # for one weight, over every M
# The token counts that a weight's kernels are picked for: powers of two and points between them.
_PROBES = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096,
           8192, 16384)  # fmt: skip


def choose(
    problem: GemmProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    """The winner, or the best of the weight's shortlist or of `among`. None if none can serve."""
    specs: Iterable[GemmSpec]
    if among is None:
        specs = shortlist(problem.n, problem.k, problem.epilogue, machine)
    else:
        specs = (s for s in _specs(problem.epilogue, machine) if s in among)
    default = next(iter(ranked(problem, machine, specs)), None)
    return tuned(problem, machine, default, lambda: ranked(problem, machine), among)


def kernels(
    n: int, k: int, epilogue: Epilogue, machine: Machine, m: int | None = None
) -> list[Spec]:
    """All that `choose` gives for one weight, at one M or at any."""
    own = re.escape(str(GemmProblem(1, n, k, epilogue))).replace("m=1", f"m={m}" if m else r"m=\d+")
    won = {x.split(" ")[0] for key, x in machine.winners.labels.items() if re.fullmatch(own, key)}
    winners = (spec for spec in _specs(epilogue, machine) if spec.name in won)
    usual = shortlist(n, k, epilogue, machine)
    return [
        *([ranked(GemmProblem(m, n, k, epilogue), machine, usual)[0].spec] if m else usual),
        *winners,
    ]


def ranked(
    problem: GemmProblem, machine: Machine, specs: Iterable[GemmSpec] | None = None
) -> list[Choice]:
    """Every legal launch of `specs`, or of all the target's layouts, cheapest first."""
    specs = _specs(problem.epilogue, machine) if specs is None else specs
    sizes = cost.Sizes(problem.m, problem.n, problem.k)
    choices = [choice for spec in specs for choice in cost.launches(spec, sizes, machine)]
    return sorted(choices, key=lambda choice: choice.score)


@lru_cache(maxsize=1024)
def shortlist(n: int, k: int, epilogue: Epilogue, machine: Machine) -> tuple[GemmSpec, ...]:
    """The kernels that serve one weight at every M, so that compiling for it soon comes to an end.

    Starting from all that win somewhere, drop the one that is missed least until few enough remain.
    """
    specs = _specs(epilogue, machine)

    def log_time(spec: GemmSpec, m: int) -> float:
        scores = (choice.score for choice in cost.launches(spec, cost.Sizes(m, n, k), machine))
        return math.log(min(scores, default=math.inf))

    times = [[log_time(spec, m) for spec in specs] for m in _PROBES]
    kept = sorted({row.index(min(row)) for row in times})

    def total_without(dropped: int) -> float:
        return sum(min(row[i] for i in kept if i != dropped) for row in times)

    while len(kept) > MAX_KERNELS:
        kept.remove(min(kept, key=total_without))
    return tuple(specs[i] for i in kept)


def _specs(epilogue: Epilogue, machine: Machine) -> list[GemmSpec]:
    return variants.specs(machine.arch, epilogue, machine.debug)
