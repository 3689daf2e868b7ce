"""What a worker does on the GPU: surveying a case, running one step of a job, and timing it."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cutegen.check import jobs
from cutegen.check.cases import CASES
from cutegen.check.jobs import Job, Route, Step
from cutegen.check.trial import Results, Trial, parts, worst_error
from cutegen.tune import timing

_DEVICE = "cuda"
_COPIES = 8  # of the inputs, so that a memory-bound call does not find its own in L2


@lru_cache(maxsize=2)
def _prepared(title: str, is_large: bool) -> tuple[Trial, Results]:
    trial = CASES[title].trial(is_large, _DEVICE)
    return trial, trial.expected()


def survey(title: str, route: Route) -> list[Job]:
    return jobs.survey(CASES[title], route, _DEVICE)


def verify(title: str, route: Route, step: Step) -> tuple[float, float]:
    """Return the worse error of two calls, and its bound."""
    trial, expected = _prepared(title, step.is_large)
    with jobs.following(route, step.debug):
        return max(_error(trial, expected) for _ in range(2)), trial.bound


def _error(trial: Trial, expected: Results) -> float:
    results = trial.call()
    torch.cuda.synchronize()
    error = worst_error(trial.decode(results), expected)
    for result in parts(results):
        _spoil(result)
    return error


def _spoil(result: Tensor) -> None:
    """Overwrite a result. The next call gets its memory, and must not pass by writing nothing."""
    result.fill_(torch.nan if result.is_floating_point() else 99)


def time(title: str, routes: Sequence[Route]) -> list[float]:
    """Return the microseconds of the large call on each route. The routes take turns."""
    calls = [copy.deepcopy(_prepared(title, True)[0].call) for _ in range(_COPIES)]
    rivals = {str(route): [partial(_call_all, route, calls)] for route in routes}
    for (run,) in rivals.values():
        run()  # a kernel cannot be loaded during a capture
    times = timing.race(rivals, warm_rounds=2, rounds=9)
    torch.cuda.empty_cache()  # the next capture could not reclaim these graphs' memory
    return [times[str(route)] / _COPIES for route in routes]


def _call_all(route: Route, calls: Sequence[Callable[[], Any]]) -> None:
    with jobs.following(route):
        for call in calls:
            call()
