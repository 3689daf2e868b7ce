"""One run of the check: from the targets to the report and the record."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cutegen import archs
from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.check import report, runner
from cutegen.check.cases import CASES
from cutegen.check.jobs import Job, Route
from cutegen.check.runner import Outcome
from cutegen.check.worker import Worker
from cutegen.core.spec import Spec
from cutegen.jit import checked, kernels
from cutegen.runtime import driver

# Takes a label and a number of steps, and gives the function to call after each step.
Progress = Callable[[str, int], contextlib.AbstractContextManager[Callable[[], object]]]


@dataclass(frozen=True, kw_only=True)
class Session:
    """The card, and the command's options."""

    card: driver.Device
    language: str
    patterns: Sequence[str]
    timeout: float
    processes: int | None
    file: Path | None  # the record
    progress: Progress

    def run(self, targets: Sequence[archs.Arch], write: Callable[[list[str]], None]) -> bool:
        """Check the targets, give `write` the report in parts, and return whether all passed."""
        chip = archs.of_capability(self.card.capability)
        own_build = checked.this_build(chip, self.language)
        failures = 0
        with contextlib.closing(Worker(self.timeout)) as worker:
            wanted = self._wanted(worker, targets)
            due = {arch: [x for x in jobs if _can_run(x)] for arch, jobs in wanted.items()}
            if not any(due.values()):
                raise UnsupportedError(f"{self.card.name} can run none of the matching schedules")
            specs = list({x: None for jobs in due.values() for job in jobs for x in job.specs})
            with self.progress("compiling", len(specs)) as advance:
                refused = runner.compiled(specs, chip, self.processes, advance)
            write(report.heading(self.card, own_build, self.language))
            for arch, jobs in due.items():
                outcomes = self._outcomes(worker, arch, jobs, refused, own_build)
                entries = self._entries(outcomes, own_build)
                unfit = (job for job in wanted[arch] if job not in jobs)
                write(report.section(arch, outcomes, entries, self._reasons(unfit)))
                self._record(arch, entries)
                failures += sum(bool(outcome.failure) for outcome in outcomes)
        write(report.ending(failures, is_recorded=self.file is not None))
        return not failures

    def _wanted(self, worker: Worker, targets: Sequence[archs.Arch]) -> dict[str, list[Job]]:
        """Return the jobs of each target that has a matching schedule."""
        with self.progress("planning", len(targets) * len(CASES)) as advance:
            routes = (Route(arch.name, self.language) for arch in targets)
            every = {route.arch: runner.surveyed(worker, route, advance) for route in routes}
        names = sorted({x for jobs in every.values() for job in jobs for x in job.schedules})
        for pattern in self.patterns:
            if not any(runner.is_wanted(name, [pattern]) for name in names):
                raise ArgumentError(f"no schedule matches {pattern!r}; they are {', '.join(names)}")
        found = {arch: runner.selected(jobs, self.patterns) for arch, jobs in every.items()}
        return {arch: jobs for arch, jobs in found.items() if jobs}

    def _outcomes(
        self,
        worker: Worker,
        arch: str,
        jobs: Sequence[Job],
        refused: Mapping[Spec, str],
        own_build: checked.Build,
    ) -> list[Outcome]:
        outcomes = []
        with self.progress(f"running {arch}", len(jobs)) as advance:
            for outcome in runner.outcomes(worker, jobs, refused):
                if outcome.failure:  # at once, since the run may not reach its end
                    self._record(arch, self._entries([outcome], own_build))
                outcomes.append(outcome)
                advance()
        return outcomes

    def _entries(
        self, outcomes: Sequence[Outcome], own_build: checked.Build
    ) -> dict[str, checked.Entry]:
        """Return the record's entries. A schedule that was not asked for can fail, but not pass."""
        date = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
        entries: dict[str, checked.Entry] = {}
        for name in dict.fromkeys(x for outcome in outcomes for x in outcome.job.schedules):
            passed, speedups = runner.verdict(name, outcomes)
            if not passed or runner.is_wanted(name, self.patterns):
                entry = {"passed": passed, "speedups": speedups, "build": own_build, "date": date}
                entries[name] = entry
        return entries

    def _record(self, arch: str, entries: Mapping[str, checked.Entry]) -> None:
        if self.file and entries:
            checked.store(self.file, self.card.name, arch, entries)

    def _reasons(self, unfit: Iterable[Job]) -> dict[str, str]:
        return {
            spec.schedule_name: f"{self.card.name} lacks {spec.opt_in.value}"
            for job in unfit
            for spec in job.specs
            if spec.opt_in
        }


def _can_run(job: Job) -> bool:
    try:
        for spec in job.specs:
            kernels.require_opt_in_feature(spec, 0)
    except UnsupportedError:
        return False
    return True
