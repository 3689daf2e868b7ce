"""What every family's `choose` takes and gives."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cutegen.archs import Arch
from cutegen.core.spec import Spec
from cutegen.core.tuned import UNTUNED, Winners

PORTABLE_CLUSTER = 8  # CTAs; every whole GPU that has clusters runs those of this size
_GRID = "ctas", "cluster_ctas", "least_blocks", "tile_rows"


@dataclass(frozen=True)
class Machine:
    arch: Arch
    sm_count: int
    shared: bool = False  # other work has the remaining SMs, so a grid may not exceed sm_count
    batch_invariant: bool = False
    debug: bool = False
    winners: Winners = field(default=UNTUNED, compare=False)
    largest_cluster: int = PORTABLE_CLUSTER  # in CTAs; a green context may hold only smaller ones

    def room(self, resident_ctas: int) -> int:
        """The most CTAs that a launch should have."""
        return self.sm_count * (1 if self.shared else resident_ctas)

    def runs_cluster(self, ctas: int) -> bool:
        return ctas <= min(self.largest_cluster, self.sm_count)


@dataclass(frozen=True)
class Choice:
    """A kernel and how to launch it on one problem."""

    spec: Spec
    launch: Mapping[str, Any]  # the binding's grid and scheduling arguments
    score: float = 0.0  # the cost model's microseconds
    terms: Mapping[str, float] = field(default_factory=dict)  # what the score is made of
    workspace_floats: int = 0

    @property
    def label(self) -> str:
        grid = (f"{k}={self.launch[k]}" for k in _GRID if k in self.launch)
        return " ".join([self.spec.name, *grid])

    def __str__(self) -> str:
        return " ".join([self.spec.name, *(f"{k}={v}" for k, v in self.launch.items())])


# Given the kernels that it must keep to, or None for any, a chooser returns the best of them.
Chooser = Callable[[Container[Spec] | None], Choice | None]


def first_among(choices: Iterable[Choice], among: Container[Spec] | None) -> Choice | None:
    return next((choice for choice in choices if among is None or choice.spec in among), None)


def tuned(
    problem: object,
    machine: Machine,
    default: Choice | None,
    every: Callable[[], Sequence[Choice]],
    among: Container[Spec] | None,
) -> Choice | None:
    """The problem's winner, if it has one that may be used, or else the cost model's `default`."""
    found = machine.winners.pick(problem, default, every)
    return found if found and (among is None or found.spec in among) else default


def together(times: Iterable[float], overlap: float) -> float:
    """How long things take that overlap imperfectly: their sum at 1, their maximum at infinity."""
    return math.pow(sum(us**overlap for us in times), 1 / overlap)


def only(spec: Spec, ctas: int) -> Chooser:
    """For an op that has one kernel."""
    choice = Choice(spec, {"ctas": ctas, "cluster_ctas": 1})
    return lambda among: first_among([choice], among)
