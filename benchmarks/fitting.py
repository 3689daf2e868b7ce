"""Judging a cost model against timed launches, and fitting its constants to them."""

import argparse
import contextlib
import dataclasses
import fnmatch
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import command
from benchmarks.case import HELD_OUT

Timings = dict[str, dict[str, float]]  # microseconds by problem, then by launch


class Model(NamedTuple):
    """Both functions take constants and a problem's name."""

    costs: Any  # a dataclass of floats, and of dicts of floats
    scores: Callable[[Any, str], dict[str, float]]
    choice: Callable[[Any, str], str]


@contextlib.contextmanager
def using(costs: Any, *schedules: dict[str, Any]) -> Iterator[None]:
    """Put trial constants into the sm90 tables of these schedules."""
    with contextlib.ExitStack() as stack:
        for tables in schedules:
            trial = dataclasses.replace(tables["sm90"], costs=costs)
            stack.enter_context(mock.patch.dict(tables, sm90=trial))
        yield


def _part(timings: Timings, held_out: bool) -> Timings:
    return {name: times for name, times in timings.items() if name.startswith(HELD_OUT) == held_out}


def judge(model: Model, costs: Any, timings: Timings) -> str:
    """How much slower the model's choice is than the fastest launch."""
    parts = {"fitted": _part(timings, False), "held out": _part(timings, True)}
    return "".join(f"\n  {k}: {_losses(model, costs, part)}" for k, part in parts.items() if part)


def _losses(model: Model, costs: Any, timings: Timings) -> str:
    chosen = {problem: model.choice(costs, problem) for problem in timings}
    losses = {
        problem: times[chosen[problem]] / min(times.values()) - 1
        for problem, times in timings.items()
        if chosen[problem] in times
    }
    count = f"{len(losses)} of {len(timings)} choices were timed"
    return f"{count}; {verdict(losses)}" if losses else count


def verdict(losses: dict[str, float]) -> str:
    worst, mean = max(losses, key=losses.__getitem__), statistics.mean(losses.values())
    return f"they lose {mean:.1%} on average and {losses[worst]:.1%} at {worst}"


def fit(model: Model, timings: Timings) -> Any:
    """Least squares on log times, weighted towards telling a problem's best launches apart.

    Held-out problems have no part in it.
    """
    import numpy
    from scipy.optimize import least_squares

    fields = dataclasses.asdict(model.costs).values()
    start = numpy.log([x for f in fields for x in (f.values() if isinstance(f, dict) else [f])])

    def costs_from(logs: Any) -> Any:
        values = map(float, numpy.exp(logs))
        filled = [
            {k: next(values) for k in f} if isinstance(f, dict) else next(values) for f in fields
        ]
        return type(model.costs)(*filled)

    def residuals(logs: Any) -> list[float]:
        costs, found = costs_from(logs), []
        for problem, times in _part(timings, held_out=False).items():
            scores = model.scores(costs, problem)
            timed = [name for name in times if name in scores]
            errors = numpy.array([math.log(scores[name] / times[name]) for name in timed])
            weights = numpy.array([(min(times.values()) / times[name]) ** 6 for name in timed])
            shared = numpy.average(errors, weights=weights)  # common to all, it changes no choice
            found += [*(weights * (errors - shared)), 0.3 * shared]
        return [*found, *(0.005 * (logs - start))]  # what the data leave open stays put

    return costs_from(least_squares(residuals, start, loss="soft_l1", f_scale=0.02, max_nfev=40).x)


def main(
    description: str, model: Model, problems: list[str], time: Callable[[str], dict[str, float]]
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "action",
        choices=["time", "fit"],
        help="time every plausible launch on a GPU, or fit new constants to such times anywhere",
    )
    parser.add_argument("file", type=Path, help="`time` keeps its other problems' times")
    parser.add_argument("--only", default="*", help="a pattern for the problems to time")
    options = parser.parse_args()
    timing = options.action == "time"
    try:
        timings = {} if timing and not options.file.exists() else _read(options.file, problems)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if timing:
        if not (names := fnmatch.filter(problems, options.only)):
            parser.error(f"no problem matches {options.only!r}; they are {' '.join(problems)}")
        command.need_gpu()
        for name in names:
            timings[name] = time(name)
            command.write_json(options.file, timings)
    elif not _part(timings, held_out=False):
        parser.error(f"{options.file} has no problem to fit to; held-out ones do not count")
    print("now:" + judge(model, model.costs, timings))
    if not timing:
        fitted = fit(model, timings)
        print("with new constants:" + judge(model, fitted, timings), fitted, sep="\n")


def _read(file: Path, problems: list[str]) -> Timings:
    def are_times(times: object) -> bool:
        values = list(times.values()) if isinstance(times, dict) else []
        return bool(values) and all(isinstance(x, int | float) and x > 0 for x in values)

    timings = command.read_json(file)
    if not isinstance(timings, dict):
        raise ValueError(f"{file} does not hold timings")
    for name, times in timings.items():
        if name not in problems or not are_times(times):
            raise ValueError(f"{file}: {name!r} is not one of this model's problems with its times")
    return timings
