"""Choosing a GEMM kernel: score the launches of every schedule's configs, and keep the cheapest."""

import math
import re
from collections.abc import Container, Iterable
from functools import lru_cache

from cutegen.core.choice import Choice, Machine, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.problem import DenseVariant, GemmProblem
from cutegen.emitters.gemm.spec import GemmSpec

MAX_KERNELS = 8  # for one weight, over every M
# The token counts that a weight's kernels are picked for: powers of two and points between them.
_PROBES = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096,
           8192, 16384)  # fmt: skip


def choose(
    problem: GemmProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    """Return the tuned choice, or else the best of `among` or of the weight's shortlist.

    The result is None if no kernel in `among` can serve.
    """
    specs: Iterable[GemmSpec]
    if among is None:
        specs = shortlist(problem.n, problem.k, problem.epilogue, machine)
    else:
        specs = (s for s in _specs(problem.epilogue, machine) if s in among)
    default = next(iter(ranked(problem, machine, specs)), None)
    return tuned(problem, machine, default, lambda: ranked(problem, machine), among)


def kernels(
    n: int, k: int, epilogue: DenseVariant, machine: Machine, m: int | None = None
) -> list[Spec]:
    """Return every kernel that `choose` gives for one weight, at the given M or at any M."""
    own = re.escape(str(GemmProblem(1, n, k, epilogue))).replace("m=1", f"m={m}" if m else r"m=\d+")
    won = {
        x.split(" ")[0] for key, x in machine.tuned_configs.labels.items() if re.fullmatch(own, key)
    }
    tuned_specs = (spec for spec in _specs(epilogue, machine) if spec.name in won)
    usual = shortlist(n, k, epilogue, machine)
    return [
        *([ranked(GemmProblem(m, n, k, epilogue), machine, usual)[0].spec] if m else usual),
        *tuned_specs,
    ]


def ranked(
    problem: GemmProblem, machine: Machine, specs: Iterable[GemmSpec] | None = None
) -> list[Choice]:
    """Return every legal launch of `specs`, or of all the target's configs, cheapest first."""
    specs = _specs(problem.epilogue, machine) if specs is None else specs
    choices = [choice for spec in specs for choice in spec.launches(problem, machine)]
    return sorted(choices, key=lambda choice: choice.score)


@lru_cache(maxsize=1024)
def shortlist(n: int, k: int, epilogue: DenseVariant, machine: Machine) -> tuple[GemmSpec, ...]:
    """Return the few kernels that serve one weight at every M, which bounds JIT compilation.

    The list starts with every kernel that wins at some M. The kernel whose absence costs least is
    dropped until MAX_KERNELS remain.
    """
    specs = _specs(epilogue, machine)

    def log_time(spec: GemmSpec, problem: GemmProblem) -> float:
        scores = (choice.score for choice in spec.launches(problem, machine))
        return math.log(min(scores, default=math.inf))

    problems = [GemmProblem(m, n, k, epilogue) for m in _PROBES]
    times = [[log_time(spec, problem) for spec in specs] for problem in problems]
    kept = sorted({row.index(min(row)) for row in times})

    def total_without(dropped: int) -> float:
        return sum(min(row[i] for i in kept if i != dropped) for row in times)

    while len(kept) > MAX_KERNELS:
        kept.remove(min(kept, key=total_without))
    return tuple(specs[i] for i in kept)


def _specs(epilogue: DenseVariant, machine: Machine) -> list[GemmSpec]:
    return variants.specs(machine.arch, epilogue, machine.debug)
