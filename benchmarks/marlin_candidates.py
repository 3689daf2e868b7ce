"""Keeping Marlin's cost model honest: `python -m benchmarks.marlin_candidates time|fit FILE`

An expert layer is timed whole, since its down GEMM starts while the gate/up GEMM still runs.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from unittest import mock

from benchmarks import command, fitting, held_out, moe
from benchmarks.case import HELD_OUT, OURS
from cutegen.archs import SM90
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin import choose, configs, variants
from cutegen.emitters.marlin.configs import WgmmaMarlinCosts
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.jit import kernels
from cutegen.tune import timing

TOKENS = (1, 2, 4, 8, 16, 48, 128, 384, 1024, 3000)
MODELS = moe.MODELS | {"olmoe": moe.Model(64, 8, 2048, 1024), "qwen3-235b": held_out.MODEL}
PROBLEMS = [
    *(f"{model},{tokens}" for model in list(MODELS)[:-1] for tokens in TOKENS),
    *(f"{size},{tokens}" for size in (4096, 8192) for tokens in TOKENS[:1] + TOKENS[4:]),
    *(f"{HELD_OUT}qwen3-235b,{tokens}" for tokens in held_out.TOKENS),
]  # a number stands for one square weight
_MACHINE = Machine(SM90, SM90.sm_count)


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
    if weights.isdigit():
        choices = choose.ranked(problem(tokens, int(weights), int(weights)), _MACHINE)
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


def scores(costs: WgmmaMarlinCosts, name: str) -> dict[str, float]:
    with fitting.using(costs, configs.WGMMA):
        return {str(plan): plan.score for plan in _plans(name)}


def cheapest(costs: WgmmaMarlinCosts, name: str) -> str:
    with fitting.using(costs, configs.WGMMA):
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
    if weights.isdigit():
        make = partial(moe.dense_trial, tokens, int(weights))
    else:
        make = partial(moe.trial, MODELS[weights], tokens, with_baselines=False)
    trials = timing.rotation(first := make(), make, first.moved_bytes)
    calls = [trial.calls[OURS] for trial in trials]
    plans = _plausible(_plans(name))
    for plan in plans:
        _follow(plan, calls[:1])
    times = timing.race({str(plan): [partial(_follow, plan, calls)] for plan in plans}, 1, 3)
    return {label: us / len(calls) for label, us in times.items()}


if __name__ == "__main__":
    model = fitting.Model(configs.WGMMA["sm90"].costs, scores, cheapest)
    command.run(partial(fitting.main, __doc__, model, PROBLEMS, time_plans))
