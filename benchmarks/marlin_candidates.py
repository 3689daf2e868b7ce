"""Keeping Marlin's cost model honest: `python -m benchmarks.marlin_candidates time|fit FILE`

An expert layer is timed whole, since its down GEMM starts while the gate/up GEMM still runs.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from unittest import mock

from benchmarks import command, fitting, held_out, moe
from benchmarks.case import HELD_OUT, OURS
from cutegen.archs import SM90
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin import choose, configs, variants
from cutegen.emitters.marlin.configs import TmaMarlinCosts, WgmmaMarlinCosts
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.jit import kernels
from cutegen.tune import timing

TOKENS = (1, 2, 4, 8, 16, 48, 128, 384, 1024, 3000)
MODELS = moe.MODELS | {"olmoe": moe.Model(64, 8, 2048, 1024), "qwen3-235b": held_out.MODEL}
WEIGHTS = "6144x4096 4096x14336 28672x4096 8192x8192 2048x2048 1280x5120 7168x1024 3584x18944"
DENSE_TOKENS = (1, 24, 48, 96, 160, 256, 450, 1024, 2500)
PROBLEMS = [
    *(f"{model},{tokens}" for model in list(MODELS)[:-1] for tokens in TOKENS),
    *(f"{weight},{tokens}" for weight in WEIGHTS.split() for tokens in DENSE_TOKENS),
    *(f"{HELD_OUT}qwen3-235b,{tokens}" for tokens in held_out.TOKENS),
    *(
        f"{HELD_OUT}{weight},{tokens}"
        for weight in ("10240x5120", "5120x8192", "5120x25600")
        for tokens in (7, 70, 200, 700, 3000)
    ),
]  # a dense weight is named NxK
_MACHINE = Machine(SM90, SM90.sm_count)


@dataclasses.dataclass
class Costs:
    """The gathering schedule's constants for routed and dense rows, and the TMA schedule's."""

    routed: dict[str, float]
    dense: dict[str, float]
    tma: dict[str, float]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            fitting.using(WgmmaMarlinCosts(**self.routed), configs.WGMMA),
            fitting.using(WgmmaMarlinCosts(**self.dense), configs.DENSE_WGMMA),
            fitting.using(TmaMarlinCosts(**self.tma), configs.TMA),
        ):
            yield


class _Plan(NamedTuple):
    block_rows: int
    choices: Sequence[Choice]  # one for each GEMM
    score: float

    def __str__(self) -> str:
        return " + ".join([f"block={self.block_rows}", *(choice.label for choice in self.choices)])


def _parts(name: str) -> tuple[str, int]:
    weights, tokens = name.removeprefix(HELD_OUT).split(",")
    return weights, int(tokens)


def _plans(name: str) -> list[_Plan]:
    """Return every way to run the problem, cheapest first."""
    weights, tokens = _parts(name)
    problem = partial(MarlinProblem, dtype=DataType.bf16, packing=variants.INT4)
    if weights not in MODELS:
        n, k = map(int, weights.split("x"))
        choices = choose.ranked(problem(tokens, n, k), _MACHINE)
        return [_Plan(0, [choice], choice.score) for choice in choices]
    experts, top_k, hidden, inner = MODELS[weights]
    half = partial(problem, tokens * top_k, experts=experts)
    halves = (
        half(2 * inner, hidden, variant=MarlinVariant(activation="silu", gated=True)),
        half(hidden, inner),
    )
    plans = [
        _Plan(size, pair, sort_us + sum(choice.score for choice in pair))
        for size, sort_us, launches in choose.layer_launches(halves, experts, _MACHINE)
        for pair in itertools.product(*launches)
    ]
    return sorted(plans, key=lambda plan: plan.score)


def scores(costs: Costs, name: str) -> dict[str, float]:
    with costs.in_use():
        return {str(plan): plan.score for plan in _plans(name)}


def cheapest(costs: Costs, name: str) -> str:
    with costs.in_use():
        return str(_plans(name)[0])


def _follow(plan: _Plan, calls: Sequence[Callable[[], object]]) -> None:
    def chosen(problem: object, machine: Machine) -> Choice | None:
        if not isinstance(problem, MarlinProblem):
            return None
        return plan.choices[0 if problem.variant.activation else -1]

    with (
        kernels.forcing(chosen),
        mock.patch.object(choose, "choose_block_rows", lambda *_: plan.block_rows),
    ):
        for call in calls:
            call()


def _plausible(plans: list[_Plan]) -> list[_Plan]:
    """The cheapest with each launch of each GEMM, and the cheapest of all."""
    near = [plan for plan in plans if plan.score < 1.4 * plans[0].score]
    by_launch = {(x.block_rows, choice.label): x for x in reversed(near) for choice in x.choices}
    return list({str(plan): plan for plan in (*near[:6], *by_launch.values())}.values())


def time_plans(name: str) -> dict[str, float]:
    weights, tokens = _parts(name)
    if weights not in MODELS:
        n, k = map(int, weights.split("x"))
        make = partial(moe.dense_trial, tokens, n, k)
    else:
        make = partial(moe.trial, MODELS[weights], tokens, with_baselines=False)
    trials = timing.rotation(first := make(), make, first.moved_bytes)
    calls = [trial.calls[OURS] for trial in trials]
    plans = _plausible(_plans(name))
    for plan in plans:
        _follow(plan, calls[:1])
    times = timing.race({str(plan): [partial(_follow, plan, calls)] for plan in plans}, 1, 3)
    return {label: us / len(calls) for label, us in times.items()}


_TABLES = configs.WGMMA, configs.DENSE_WGMMA, configs.TMA
MODEL = fitting.Model(
    Costs(*(dataclasses.asdict(tables["sm90"].costs) for tables in _TABLES)), scores, cheapest
)

if __name__ == "__main__":
    command.run(partial(fitting.main, __doc__, MODEL, PROBLEMS, time_plans))
