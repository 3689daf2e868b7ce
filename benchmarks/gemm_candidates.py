"""Keeping the GEMM's cost model honest: `python -m benchmarks.gemm_candidates time|fit FILE`"""

from functools import partial

import torch

import cutegen
from benchmarks import command, fitting, gemm, gemm_sweep, held_out
from benchmarks.case import HELD_OUT
from cutegen.archs import SM90
from cutegen.core.choice import Choice, Machine
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.choose import choose, ranked, shortlist
from cutegen.emitters.gemm.configs import WgmmaCosts
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.jit import kernels
from cutegen.tune import timing

_BOARD = [(m, n, k) for n, k in gemm.WEIGHTS for m in gemm.TOKENS]
PROBLEMS = [f"{m},{n},{k}" for m, n, k in _BOARD + gemm_sweep.shapes(seed=1, count=300)]
PROBLEMS += [f"{HELD_OUT}{m},{n},{k}" for n, k in held_out.WEIGHTS for m in held_out.TOKENS]
_TABLES = configs.PERSISTENT, configs.LAST_WAVE, configs.SPLIT_K
_MACHINE = Machine(SM90, SM90.sm_count)


def _sizes(name: str) -> tuple[int, int, int]:
    m, n, k = map(int, name.removeprefix(HELD_OUT).split(","))
    return m, n, k


def time_launches(name: str) -> dict[str, float]:
    m, n, k = _sizes(name)
    make = partial(gemm.Operands.random, m, n, k)
    sets = timing.rotation(make(), make, gemm.moved_bytes(m, n, k))
    outs = torch.empty(len(sets), m, n, dtype=torch.bfloat16, device="cuda")
    choices = ranked(GemmProblem(m, n, k), _MACHINE)

    def run(choice: Choice) -> None:
        with kernels.forcing(lambda problem, machine: choice):
            for operands, out in zip(sets, outs, strict=True):
                cutegen.blockwise_gemm(*operands, out=out)

    near = [choice for choice in choices if choice.score < 1.6 * choices[0].score]
    for choice in near:  # compiles it, ahead of the capture
        run(choice)
    rivals = {str(choice): [partial(run, choice)] for choice in near}
    times = timing.race(rivals, warm_rounds=2, rounds=7)
    return {label: us / len(sets) for label, us in times.items()}


def scores(costs: WgmmaCosts, name: str) -> dict[str, float]:
    with fitting.using(costs, *_TABLES):
        choices = ranked(GemmProblem(*_sizes(name)), _MACHINE)
    return {str(choice): choice.score for choice in choices}


def chosen(costs: WgmmaCosts, name: str) -> str:
    shortlist.cache_clear()  # a weight's shortlist depends on the constants
    try:
        with fitting.using(costs, *_TABLES):
            return str(choose(GemmProblem(*_sizes(name)), _MACHINE))
    finally:
        shortlist.cache_clear()


if __name__ == "__main__":
    model = fitting.Model(configs.PERSISTENT["sm90"].costs, scores, chosen)
    command.run(partial(fitting.main, __doc__, model, PROBLEMS, time_launches))
