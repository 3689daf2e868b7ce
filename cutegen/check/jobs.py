"""Finding the kernels that a case can take, and steering its call to each of them.

Every family's chooser takes the kernels to choose among. So the check needs no knowledge of
families: it notes which kernels a chooser asks about, and then allows them one at a time.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutegen import _settings, archs
from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.check.trial import Case, Trial
from cutegen.core.choice import Choice, Chooser
from cutegen.core.picker import Picker
from cutegen.core.spec import Spec
from cutegen.jit import kernels
from cutegen.ops import _define
from cutegen.ops._observe import Observer


class Step(NamedTuple):
    """One run of a job."""

    debug: bool
    is_large: bool

    def __str__(self) -> str:
        size = "large" if self.is_large else "small"
        return f"{'debug' if self.debug else 'release'} build, {size} call"


# The debug build goes first, because its bounded waits name the barrier that a hang waits on.
STEPS = tuple(Step(debug, is_large) for debug in (True, False) for is_large in (False, True))


@dataclass(frozen=True)
class _Where:
    """The specs for which a test holds."""

    holds: Callable[[Spec], object]

    def __contains__(self, spec: object) -> bool:
        return isinstance(spec, Spec) and bool(self.holds(spec))


@dataclass(frozen=True)
class Route:
    """Which kernels a call is to take. With no kernels and no schedule, it takes its own."""

    arch: str
    language: str = "cpp"
    native: bool = False
    kernels: frozenset[str] = frozenset()
    schedule: str | None = None  # for a launch that none of `kernels` can serve

    def steer(self, choose: Chooser) -> Choice | None:
        named = choose(_Where(lambda spec: spec.name.replace("_debug", "") in self.kernels))
        return named or choose(_Where(lambda spec: spec.schedule_name == self.schedule))

    def settings(self, debug: bool) -> contextlib.AbstractContextManager[None]:
        return _settings.override(
            arch=self.arch, language=self.language, native=self.native, debug=debug
        )


@dataclass(frozen=True)
class Job:
    """One case on one route.

    Attributes:
        launched: The kernels of each of `STEPS`.
        is_choice: The large call takes these kernels by itself, under the route's `native`.
        is_timed: The route has its schedule's best kernel for the large call.
    """

    title: str
    route: Route
    launched: tuple[tuple[Spec, ...], ...]
    is_choice: bool = False
    is_timed: bool = True

    @property
    def specs(self) -> list[Spec]:
        return list(dict.fromkeys(spec for specs in self.launched for spec in specs))

    @property
    def schedules(self) -> list[str]:
        """The schedules that it vouches for. On an opt-in route, those are the opt-in ones."""
        own = (spec for spec in self.specs if bool(spec.opt_in) == self.route.native)
        return list(dict.fromkeys(spec.schedule_name for spec in own))

    @property
    def timed_schedules(self) -> list[str]:
        return [spec.schedule_name for spec in self.launched[-1] if self.is_timed]

    @property
    def is_default_choice(self) -> bool:
        return self.is_choice and not self.route.native


class _Surveyor(Picker):
    """Picks as a route says, and notes every kernel that could have been picked."""

    def __init__(self, route: Route, candidates: dict[Spec, None]) -> None:
        super().__init__(kernels.machine(0, _settings.current()), always_exact=True)
        self._route, self._candidates = route, candidates

    def pick(self, problem: object, choose: Chooser) -> Choice:
        chooser = self._in_language(problem, choose)
        chooser(_Where(self._candidates.setdefault))
        return self._route.steer(chooser) or super().pick(problem, choose)


def _planned(trial: Trial, route: Route, debug: bool = False) -> tuple[list[Spec], list[Spec]]:
    """Return the kernels that the call would launch, and all that it could."""
    candidates: dict[Spec, None] = {}
    observer = Observer(lambda chip: _Surveyor(route, candidates))
    with _define.observed_by(observer), route.settings(debug):
        trial.call()
    return list(observer.specs.values()), list(candidates)


def survey(case: Case, plain: Route, device: str) -> list[Job]:
    """Return a case's jobs on the default kernels, and then on the opt-in ones. None is run."""
    if case.for_opt_in and not archs.get(plain.arch).opt_in:
        return []
    trials = [case.trial(is_large, device) for is_large in (False, True)]
    try:
        jobs = [*_jobs(case, trials, plain), *_jobs(case, trials, replace(plain, native=True))]
    except (ArgumentError, UnsupportedError):
        if plain.language == "cpp" and not case.for_opt_in:
            raise
        return []  # the call is another target's, or the DSL does not cover it
    if case.for_opt_in and not any(job.route.native for job in jobs):
        return []
    return [job for job in jobs if any(x.language == plain.language for x in job.specs)]


def _jobs(case: Case, trials: Sequence[Trial], free: Route) -> list[Job]:
    """Return the jobs of the call's own choice, of each other schedule and of each opt-in kernel.

    A pass lets the ops choose any tile config of an opt-in schedule, so all of those run.
    """
    small, large = trials

    def job(route: Route, is_choice: bool = False, is_timed: bool = True) -> Job:
        launched = (_planned(trials[step.is_large], route, step.debug)[0] for step in STEPS)
        return Job(case.title, route, tuple(map(tuple, launched)), is_choice, is_timed)

    def keeping_to(route: Route, specs: Sequence[Spec]) -> Route:
        # The small call then runs the same kernels, which spares compiling others.
        return replace(route, kernels=frozenset(spec.name for spec in specs))

    chosen, candidates = _planned(large, free)
    is_own = not free.native or any(spec.opt_in for spec in chosen)
    jobs = [job(keeping_to(free, chosen), is_choice=True)] if is_own else []
    if case.only_choice:
        return jobs
    own = [x for x in candidates + _planned(small, free)[1] if bool(x.opt_in) == free.native]
    for schedule in dict.fromkeys(spec.schedule_name for spec in own):
        if not any(schedule in other.timed_schedules for other in jobs):
            route = replace(free, schedule=schedule)
            best = [x for x in _planned(large, route)[0] if x.schedule_name == schedule]
            jobs.append(job(keeping_to(route, best), is_timed=bool(best)))
    for spec in own if free.native else ():
        if not any(spec in other.specs for other in jobs):
            route = replace(free, schedule=spec.schedule_name)
            jobs.append(job(keeping_to(route, [spec]), is_timed=False))
    return jobs


def needed(jobs: Sequence[Job]) -> list[Job]:
    """Drop the jobs that steer to a default schedule which some other job reaches anyway."""
    reached = {name for job in jobs if job.is_choice for name in job.timed_schedules}
    kept = []
    for job in jobs:
        if job.is_choice or job.route.native or job.route.schedule not in reached:
            kept.append(job)
            reached.update(job.timed_schedules)
    return kept


@contextlib.contextmanager
def following(route: Route, debug: bool = False) -> Iterator[None]:
    """Make the ops take a route's kernels."""
    with route.settings(debug), kernels.steering(route.steer):
        yield
