"""Finding a call's tuned configs.

The search settles the call's choices one after the other, since an MoE layer's first choice decides
what its GEMMs' problems are.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen import archs
from cutegen._errors import TuningError
from cutegen.core.choice import Choice
from cutegen.core.tuned import C, Candidate, TunedConfigs
from cutegen.jit import build, kernels, tuning
from cutegen.tune import timing
from cutegen.tune.workloads import Trial

_LEAST_GAIN = 1.01  # over the cost model's choice; less is noise


class _Survey(TunedConfigs):
    """Records each problem's candidates, with the cost model's choice first."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        super().__init__(labels)
        self.seen: dict[str, list[Candidate]] = {}

    def mentions(self, size: int | None) -> bool:
        return True  # so that no size is rounded up to its bucket

    def pick(
        self, problem: object, default: C | None, every: Callable[[], Sequence[C]]
    ) -> C | None:
        ranked = [*([default] if default else []), *sorted(every(), key=lambda x: x.score)]
        self.seen[str(problem)] = list({x.label: x for x in ranked}.values())
        return super().pick(problem, default, every)


def _run(tuned_configs: TunedConfigs, calls: Sequence[Callable[[], Tensor]]) -> Tensor:
    """Returns the last result."""
    kernels.choose_afresh()
    try:
        with tuning.trying(tuned_configs):
            for call in calls[:-1]:
                call()
            return calls[-1]()
    finally:
        kernels.choose_afresh()


def _check(trial: Trial, tuned_configs: TunedConfigs, problem: str) -> None:
    _run(tuned_configs, trial.calls[:1]).fill_(torch.nan)  # the next result will have this memory
    error = (_run(tuned_configs, trial.calls[:1]) - trial.expected).norm(dim=1)
    if not (error <= trial.tolerance * trial.expected.norm(dim=1)).all():
        raise TuningError(
            f"{tuned_configs.labels[problem]} gives a wrong result for {problem}, so nothing was "
            "stored for it; please report this"
        )


def tuned_configs_of(
    trial: Trial, most: int, chip: archs.Chip
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each of the call's problems with its entry. It times up to `most` candidates for each."""
    settled: dict[str, str] = {}
    while True:
        _run(survey := _Survey(settled), trial.calls[:1])
        if (problem := next((x for x in survey.seen if x not in settled), None)) is None:
            return
        candidates = survey.seen[problem][:most]
        build.compile_all(list({x.spec for x in candidates if isinstance(x, Choice)}), chip)
        rivals = {x.label: TunedConfigs(settled | {problem: x.label}) for x in candidates}
        for tuned_configs in rivals.values():
            _check(trial, tuned_configs, problem)
        calls = {
            label: [partial(_run, tuned_configs, trial.calls)]
            for label, tuned_configs in rivals.items()
        }
        times = {k: us / len(trial.calls) for k, us in timing.race(calls, 2, 9).items()}
        torch.cuda.empty_cache()  # the next capture could not reclaim these graphs' memory
        untuned = candidates[0].label
        best = min(times, key=lambda label: times[label] * (1 if label == untuned else _LEAST_GAIN))
        settled[problem] = best
        figures = {"us": round(times[best], 2), "untuned_us": round(times[untuned], 2)}
        yield problem, {"choice": best, **figures}
