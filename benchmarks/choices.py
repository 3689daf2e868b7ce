"""Judging the choosers that have no fitted constants: `python -m benchmarks.choices`

It times every candidate of each held-out case beside the one that was chosen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from unittest import mock

import torch

from benchmarks import command, fitting, held_out
from benchmarks.case import HELD_OUT, OURS, Trial
from cutegen.core.choice import Choice
from cutegen.emitters.attention import choose, choose_decode
from cutegen.emitters.gemm import choose_grouped
from cutegen.jit import kernels
from cutegen.tune import timing

CHOOSERS = {"grouped": choose_grouped, "prefill": choose, "decode": choose_decode}


def _run(chooser: ModuleType, place: int, calls: Sequence[Callable[[], object]]) -> list[Choice]:
    """Make the calls take the candidate at this place of the ranking, and return all of them."""
    rank, seen = chooser.ranked, list[Choice]()

    def ranked(*arguments: object) -> list[Choice]:
        seen[:] = rank(*arguments)
        return seen[place:]

    kernels.choose_afresh()
    with mock.patch.object(chooser, "ranked", ranked):
        for call in calls:
            call()
    kernels.choose_afresh()
    return seen


def loss(chooser: ModuleType, make: Callable[[], Trial]) -> float:
    """How much slower the choice is than the fastest candidate."""
    trials = timing.rotation(first := make(), make, first.moved_bytes)
    calls = [trial.calls[OURS] for trial in trials]
    places = range(len(_run(chooser, 0, calls[:1])))
    for place in places:
        _run(chooser, place, calls[:1])
    times = timing.race({str(x): [partial(_run, chooser, x, calls)] for x in places}, 2, 9)
    return times["0"] / min(times.values()) - 1


def main() -> None:
    command.need_gpu()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for family, chooser in CHOOSERS.items():
        cases = {k: x for k, x in held_out.cases().items() if k.startswith(f"{HELD_OUT}{family}/")}
        losses = {name: loss(chooser, make) for name, make in cases.items()}
        print(f"{family}: {fitting.verdict(losses)}")


if __name__ == "__main__":
    command.run(main)
