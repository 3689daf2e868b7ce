"""Choosing a GEMM kernel: score the launches of every schedule's configs, and keep the cheapest."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache

from cutegen.core.choice import Choice, Machine, native_first, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.problem import DenseVariant, GemmProblem
from cutegen.emitters.gemm.spec import GemmSpec

FEW_KERNELS = 8  # one weight gets so many for every M, unless that would lose too much
MOST_LOSS = 1.03  # the modeled time of a weight's kernels over that of the best, at any M
# The token counts that a weight's kernels are picked for: every count of tiles up to 8,192 tokens.
_PROBES = (1, *range(8, 65, 8), *range(80, 257, 16), *range(384, 8193, 128), 12288, 16384)


def choose(
    problem: GemmProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    """Return the tuned choice, or else the best of `among` or of the weight's shortlist.

    The result is None if no kernel in `among` can serve.
    """
    specs: Iterable[GemmSpec]
    if among is None:
        specs = shortlist(problem.n, problem.k, problem.variant, machine)
    else:
        specs = (s for s in _specs(problem.variant, machine) if s in among)
    default = next(iter(ranked(problem, machine, specs)), None)
    return tuned(problem, machine, default, lambda: ranked(problem, machine), among)


def kernels(
    n: int, k: int, variant: DenseVariant, machine: Machine, m: int | None = None
) -> list[Spec]:
    """Return every kernel that `choose` gives for one weight, at the given M or at any M."""
    own = re.escape(str(GemmProblem(1, n, k, variant))).replace("m=1", f"m={m}" if m else r"m=\d+")
    won = {
        x.split(" ")[0] for key, x in machine.tuned_configs.labels.items() if re.fullmatch(own, key)
    }
    tuned_specs = (spec for spec in _specs(variant, machine) if spec.name in won)
    usual = shortlist(n, k, variant, machine)
    return [
        *([ranked(GemmProblem(m, n, k, variant), machine, usual)[0].spec] if m else usual),
        *tuned_specs,
    ]


def ranked(
    problem: GemmProblem, machine: Machine, specs: Iterable[GemmSpec] | None = None
) -> list[Choice]:
    """Return every legal launch of `specs`, or of all the target's configs, best first."""
    specs = _specs(problem.variant, machine) if specs is None else specs
    choices = [choice for spec in specs for choice in spec.launches(problem, machine)]
    return native_first(sorted(choices, key=lambda choice: choice.score), machine)


@lru_cache(maxsize=1024)
def shortlist(n: int, k: int, variant: DenseVariant, machine: Machine) -> tuple[GemmSpec, ...]:
    """Return the few kernels that serve one weight at every M, which bounds JIT compilation.

    The default and the opt-in kernels each have a list, since either kind may have to serve alone.
    """
    specs = _specs(variant, machine)
    kinds = [x for x in specs if not x.opt_in], [x for x in specs if x.opt_in]
    return tuple(spec for kind in kinds for spec in _few_of(kind, n, k, variant, machine))


def _few_of(
    specs: list[GemmSpec], n: int, k: int, variant: DenseVariant, machine: Machine
) -> list[GemmSpec]:
    """Return those of `specs` that a weight keeps.

    The list starts with every kernel that wins at some M. The kernel whose absence loses least at
    the worst M, and then in total, is dropped until FEW_KERNELS remain or MOST_LOSS is reached.
    """
    if len(specs) <= FEW_KERNELS:
        return specs

    def losses_at(m: int) -> list[float]:
        problem = GemmProblem(m, n, k, variant)
        times = [min(choice.score for choice in x.launches(problem, machine)) for x in specs]
        least = min(times)
        return [us / least for us in times]

    losses = [losses_at(m) for m in _PROBES]
    kept = sorted({row.index(1.0) for row in losses})

    def loss_without(dropped: int) -> tuple[float, float]:
        each = [min(row[i] for i in kept if i != dropped) for row in losses]
        return max(each), sum(each)

    while len(kept) > FEW_KERNELS:
        dropped = min(kept, key=loss_without)
        if loss_without(dropped)[0] > MOST_LOSS:
            break
        kept.remove(dropped)
    return [specs[i] for i in kept]


def _specs(variant: DenseVariant, machine: Machine) -> list[GemmSpec]:
    return variants.specs(machine.arch, variant, machine.debug, bool(machine.native))
