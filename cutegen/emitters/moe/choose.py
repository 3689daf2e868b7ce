"""Choosing the MoE GEMM's kernel by the experts' expected token counts, which are on the device."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine, first_among, launch_for, tuned
from cutegen.core.dtypes import byte_size
from cutegen.core.spec import Spec
from cutegen.emitters.moe.expert_gemm import MOST_UNSORTED_ROWS, ExpertGemmSpec
from cutegen.emitters.moe.problem import ExpertProblem
from cutegen.emitters.moe.variants import specs

_RUN_BYTES = 96 << 10  # a run with so many bytes of weights hides the claim of the next
_RASTER_GROUP_TOKENS = 2048


def choose(
    problem: ExpertProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(problem: ExpertProblem, machine: Machine) -> list[Choice]:
    """Return every launch, cheapest first. All tile configs give the same bits."""
    choices = [
        scored(spec, problem, machine)
        for spec in specs(machine.arch, problem.variant, machine.debug)
        if spec.tile_m >= problem.block_rows
    ]
    return sorted(choices, key=lambda choice: choice.score)


def with_block_rows(
    problems: Sequence[ExpertProblem], machine: Machine, among: Container[Spec] | None
) -> list[ExpertProblem]:
    """Return a layer's GEMMs under the block size for sorting that suits them best together."""
    if problems[0].rows <= MOST_UNSORTED_ROWS:
        return list(problems)

    def score(blocked: list[ExpertProblem]) -> float:
        choices = [first_among(ranked(problem, machine), among) for problem in blocked]
        return sum(choice.score if choice else math.inf for choice in choices)

    sizes = [spec.tile_m for spec in specs(machine.arch, problems[0].variant)]
    return min(([replace(x, block_rows=size) for x in problems] for size in sizes), key=score)


def scored(spec: ExpertGemmSpec, problem: ExpertProblem, machine: Machine) -> Choice:
    mean = problem.rows / problem.global_experts
    ideal = 16 if mean <= 4 else 32 if mean <= 20 else 128
    score = abs(math.log2(spec.tile_m / ideal)) + (problem.block_rows not in (0, spec.tile_m))
    columns = ceil_div(problem.n, spec.tile_n)
    tile_bytes = spec.tile_n * problem.k * byte_size(spec.operand)
    runs = ceil_div(columns, ceil_div(_RUN_BYTES, tile_bytes))
    blocks = problem.rows // spec.tile_m + min(problem.experts, problem.rows)
    launch = {
        "ctas": min(machine.room(1 if spec.on_wgmma else spec.resident_ctas), blocks * runs),
        "cluster_ctas": 1,
        "run_tiles": ceil_div(columns, runs),
        "group_m": _RASTER_GROUP_TOKENS // spec.tile_m if mean > 0.7 * spec.tile_m else 1,
        "single_use": int(mean <= 0.7 * spec.tile_m),
        "weights_box": (1, spec.tile_n // 16, 2, 8) if spec.gated else (1, spec.tile_n),
    }
    return Choice(spec, launch_for(spec, launch), score)
