"""Checking one target: surveying the cases, compiling their kernels, and running each job."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cutegen import archs
from cutegen._errors import CompileError, CutegenError
from cutegen.check import jobs, measure
from cutegen.check.cases import CASES
from cutegen.check.jobs import STEPS, Job, Route
from cutegen.check.worker import TaskError, Worker
from cutegen.core.spec import Spec
from cutegen.jit import build

_MOST_LOG_LINES = 6


@dataclass
class Outcome:
    """What became of a job."""

    job: Job
    failure: str | None = None
    error: float | None = None  # the worst of all steps that gave a result
    bound: float | None = None
    us: float | None = None
    default_us: float | None = None  # beside an opt-in job, the same call on the default kernels

    @property
    def speedup(self) -> float | None:
        return self.default_us / self.us if self.default_us and self.us else None


def surveyed(worker: Worker, plain: Route, on_done: Callable[[], object]) -> list[Job]:
    """Return the jobs of all cases. A case's default choice comes before its opt-in jobs."""
    found: list[Job] = []
    for title in CASES:
        try:
            found += worker.run(measure.survey, title, plain)
        except TaskError as error:
            raise CutegenError(f"could not prepare the inputs of {title}: {error}") from None
        on_done()
    return jobs.needed(found)


def is_wanted(schedule: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(schedule, pattern) for pattern in patterns)


def selected(every: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    """Return the jobs of the matching schedules, and those that they are timed against."""
    own = [job for job in every if any(is_wanted(x, patterns) for x in job.schedules)]
    rivals = {job.title for job in own if job.route.native}
    return [x for x in every if x in own or (x.is_default_choice and x.title in rivals)]


def compiled(
    specs: Sequence[Spec], chip: archs.Chip, processes: int | None, on_done: Callable[[], object]
) -> dict[Spec, str]:
    """Compile into the cache, and return the compiler's message for each kernel that it refuses."""
    refused: dict[Spec, str] = {}
    while True:
        remaining = [spec for spec in specs if spec not in refused]
        try:
            build.compile_all(remaining, chip, processes, on_done)
        except CompileError as error:
            lines = str(error).splitlines()
            named = set(re.findall(r"\w+", lines[0]))
            if not (culprits := [spec for spec in remaining if spec.name in named]):
                raise
            refused[culprits[0]] = "\n".join(lines[:_MOST_LOG_LINES])
        else:
            return refused


def outcomes(worker: Worker, due: Sequence[Job], refused: Mapping[Spec, str]) -> Iterator[Outcome]:
    """Run and time each job."""
    sound_defaults: dict[str, Route] = {}  # by title
    for job in due:
        outcome = Outcome(job, next((refused[x] for x in job.specs if x in refused), None))
        outcome.failure = outcome.failure or _verify(worker, outcome)
        if job.is_timed and not outcome.failure:
            rival = sound_defaults.get(job.title) if job.route.native else None
            outcome.failure = _time(worker, outcome, rival)
        if job.is_default_choice and not outcome.failure:
            sound_defaults[job.title] = job.route
        yield outcome


def _verify(worker: Worker, outcome: Outcome) -> str | None:
    job = outcome.job
    for step, specs in zip(STEPS, job.launched, strict=True):
        place = f"{step}, on {', '.join(spec.name for spec in specs)}"
        try:
            error, outcome.bound = worker.run(measure.verify, job.title, job.route, step)
        except TaskError as failure:
            return f"{place}\n{failure}"
        outcome.error = max(error, outcome.error or 0)
        if error > outcome.bound:
            worker.close()
            return f"{place}\nwrong result: a row's error is {error:.2g}, above {outcome.bound:g}"
    return None


def _time(worker: Worker, outcome: Outcome, rival: Route | None) -> str | None:
    routes = [outcome.job.route, *([rival] if rival else [])]
    try:
        outcome.us, *others = worker.run(measure.time, outcome.job.title, routes)
    except TaskError as failure:
        return f"while it was timed\n{failure}"
    outcome.default_us = others[0] if others else None
    return None


def verdict(schedule: str, every: Sequence[Outcome]) -> tuple[bool, dict[str, float]]:
    """Return whether a schedule passed, and if it is an opt-in one its speedup by call.

    The calls are those that choose the schedule, or if none does, all that it was timed on.
    """
    own = [x for x in every if schedule in x.job.schedules]
    if any(x.failure for x in own):
        return False, {}
    timed = [x for x in own if schedule in x.job.timed_schedules]
    deciding = [x for x in timed if x.job.is_choice] or timed
    speedups = {x.job.title: float(f"{x.speedup:.4g}") for x in deciding if x.speedup}
    return True, speedups if all(x.speedup for x in deciding) else {}
