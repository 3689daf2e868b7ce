"""The machine that every family's `choose` takes, and the choice that it returns."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cutegen.archs import Arch
from cutegen.core.spec import Spec
from cutegen.core.tuned import UNTUNED, TunedConfigs

PORTABLE_CLUSTER = 8  # CTAs; every whole GPU that has clusters runs those of this size
_GRID = "ctas", "cluster_ctas", "least_blocks", "k_splits", "tile_rows"


@dataclass(frozen=True)
class Machine:
    """The GPU that a kernel is chosen for, and the settings that affect the choice."""

    arch: Arch
    sm_count: int
    shared: bool = False  # other work has the remaining SMs, so a grid may not exceed sm_count
    batch_invariant: bool = False
    debug: bool = False
    tuned_configs: TunedConfigs = field(default=UNTUNED, compare=False)
    largest_cluster: int = PORTABLE_CLUSTER  # in CTAs; a green context may hold only smaller ones
    language: str = "cpp"
    # The opt-in schedules that may be chosen: all, none, or those with these `schedule_name`s.
    native: bool | frozenset[str] = False
    constant_weights: bool = False  # kernels may load their weights before their PDL wait

    def allows(self, spec: Spec) -> bool:
        """Whether the kernel may be chosen. All but those of opt-in schedules always may."""
        if spec.opt_in is None:
            return True
        return self.native if isinstance(self.native, bool) else spec.schedule_name in self.native

    def room(self, resident_ctas: int) -> int:
        """Return the most CTAs that a launch should have, if `resident_ctas` fit on an SM."""
        return self.sm_count * (1 if self.shared else resident_ctas)

    def runs_cluster(self, ctas: int) -> bool:
        return ctas <= min(self.largest_cluster, self.sm_count)


@dataclass(frozen=True)
class Choice:
    """A kernel and how to launch it on one problem."""

    spec: Spec
    launch: Mapping[str, Any]  # the binding's grid and scheduling arguments
    score: float = 0.0  # the cost model's microseconds
    terms: Mapping[str, float] = field(default_factory=dict)  # the score's components
    workspace_floats: int = 0

    @property
    def label(self) -> str:
        grid = (f"{k}={self.launch[k]}" for k in _GRID if k in self.launch)
        return " ".join([self.spec.name, *grid])

    def __str__(self) -> str:
        return " ".join([self.spec.name, *(f"{k}={v}" for k, v in self.launch.items())])


# A chooser returns the best launch among the given kernels, or among all if it is given None.
Chooser = Callable[[Container[Spec] | None], Choice | None]


def launch_for(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the grid, and those scheduling values that this spec's kernel takes as arguments.

    A cost model computes the values of all its schedules, but a choice's label shows only its own.
    """
    names = spec.launch_parameters
    return {k: v for k, v in values.items() if k in names}


def native_first(choices: Iterable[Choice], machine: Machine) -> list[Choice]:
    """Return the launches that may be chosen, in order of preference.

    `choices` has the opt-in schedules' launches best first, and the others best first. The scores
    of the two kinds are never compared, since only one kind's costs come from measurements. If the
    best opt-in launch is not allowed, the call falls back to the default kernels, and not to an
    opt-in schedule that was made for other sizes.
    """
    listed = list(choices)
    native = [x for x in listed if x.spec.opt_in]
    if not native:
        return listed
    allowed = [x for x in native if machine.allows(x.spec)]
    default = [x for x in listed if not x.spec.opt_in]
    return allowed + default if machine.allows(native[0].spec) else default


def first_among(choices: Iterable[Choice], among: Container[Spec] | None) -> Choice | None:
    return next((choice for choice in choices if among is None or choice.spec in among), None)


def tuned(
    problem: object,
    machine: Machine,
    default: Choice | None,
    every: Callable[[], Sequence[Choice]],
    among: Container[Spec] | None,
) -> Choice | None:
    """Return the problem's tuned choice if `among` allows it, or else the cost model's default."""
    found = machine.tuned_configs.pick(problem, default, every)
    if machine.native is True and found and default and default.spec.opt_in:
        found = found if found.spec.opt_in else None  # the explicit setting outranks tuning
    return found if found and (among is None or found.spec in among) else default


def together(times: Iterable[float], overlap: float) -> float:
    """Combine times that overlap imperfectly: their sum at `overlap` 1, the maximum at infinity."""
    return math.pow(sum([us**overlap for us in times]), 1 / overlap)


def only(spec: Spec, ctas: int) -> Chooser:
    """Return the chooser of an op that has only one kernel."""
    choice = Choice(spec, {"ctas": ctas, "cluster_ctas": 1})
    return lambda among: first_among([choice], among)
