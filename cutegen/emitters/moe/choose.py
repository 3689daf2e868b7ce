"""Choosing the MoE GEMM's kernel by the experts' expected token counts, which are on the device."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.choice import (
    Choice,
    Machine,
    first_among,
    launch_for,
    native_first,
    together,
    tuned,
)
from cutegen.core.dtypes import byte_size
from cutegen.core.spec import Spec
from cutegen.emitters.mma_costs import BLOCK_SCALED_SPEEDUP
from cutegen.emitters.moe.configs import COSTS
from cutegen.emitters.moe.expert_gemm import MOST_UNSORTED_ROWS, WIDTH_STEP, ExpertGemmSpec
from cutegen.emitters.moe.problem import ExpertProblem
from cutegen.emitters.moe.variants import specs

_RUN_BYTES = 96 << 10  # a run with so many bytes of weights hides the claim of the next
_RASTER_GROUP_BLOCKS = 16
# A 16-bit launch with more bytes of weights for each SM leaves half of the SM to the next kernel.
# Any other gains more from the loads that a second CTA keeps in flight.
_LONG_BYTES = 3 << 20
_REREAD_MISSES = 0.15  # the share of weights that an expert's later blocks no longer find in L2
_OVERLAP = 4  # the bounds combine as a norm of this order


def choose(
    problem: ExpertProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(problem: ExpertProblem, machine: Machine) -> list[Choice]:
    """Return every allowed launch, best first. A schedule's tile configs give the same bits."""
    choices = [
        scored(spec, problem, machine)
        for spec in specs(machine.arch, problem.variant, machine.debug, bool(machine.native))
        if spec.tile_m >= problem.block_rows
    ]
    return native_first(sorted(choices, key=lambda choice: choice.score), machine)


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


def _expected_blocks(mean: float, height: int) -> tuple[float, float]:
    """Return an expert's chance to have any token, and its expected number of blocks.

    Under uniform routing, its token count is Poisson-distributed around `mean`.
    """
    active = -math.expm1(-mean)
    if mean > 4 * height:
        return active, mean / height + 0.5
    overflows = (math.erfc((j * height + 0.5 - mean) / math.sqrt(2 * mean)) for j in range(1, 7))
    return active, active + sum(overflows) / 2


def scored(spec: ExpertGemmSpec, problem: ExpertProblem, machine: Machine) -> Choice:
    """Score a kernel in microseconds. Memory, L2 and the SMs bound it, and overlap imperfectly."""
    costs, n, row_bytes = COSTS[spec.arch], problem.n, problem.k * byte_size(spec.operand)
    mean = problem.rows / problem.global_experts
    active, blocks = _expected_blocks(mean, problem.block_rows or spec.tile_m)
    tokens, tiles = mean / blocks, problem.experts * blocks * ceil_div(n, spec.tile_n)
    is_fast = spec.is_8_bit and (spec.is_integer or not spec.upcasts)
    multiply_us = 2 * spec.tile_n * (tokens + WIDTH_STEP / 2) * problem.k / costs.multiply_rate
    tile_bytes = (spec.tile_n + tokens) * row_bytes
    speedup = (2 if is_fast else 1) * (BLOCK_SCALED_SPEEDUP if spec.opt_in else 1)
    tile_us = max(multiply_us / speedup, tile_bytes / costs.sm_rate)
    weight_bytes = problem.experts * (active + _REREAD_MISSES * (blocks - active)) * n * row_bytes
    bounds = {
        "sm": tiles / machine.sm_count * tile_us,
        "l2": tiles * tile_bytes / costs.l2_rate,
        "memory": weight_bytes / costs.memory_rate,
    }
    # The last tiles leave most SMs idle.
    score = costs.start_us + together(bounds.values(), _OVERLAP) + tile_us / 2
    launch = _launch(spec, problem, machine, tiles, is_reread=blocks > 1.1 * active)
    return Choice(spec, launch_for(spec, launch), score, bounds | {"tail": tile_us / 2})


def _launch(
    spec: ExpertGemmSpec, problem: ExpertProblem, machine: Machine, tiles: float, is_reread: bool
) -> dict[str, Any]:
    tile_bytes = spec.tile_n * problem.k * byte_size(spec.operand)
    is_long = tiles * tile_bytes > _LONG_BYTES * machine.sm_count
    leaves_room = is_long and spec.on_wgmma and not spec.is_8_bit
    ctas = machine.room(1 if leaves_room else spec.resident_ctas)
    columns = ceil_div(problem.n, spec.tile_n)
    run_tiles = min(ceil_div(_RUN_BYTES, tile_bytes), max(int(tiles / (2 * ctas)), 1))
    runs = ceil_div(columns, run_tiles)
    height = problem.block_rows or spec.tile_m
    most_blocks = min(problem.rows // height + problem.experts, problem.rows)
    return {
        "ctas": min(ctas, most_blocks * runs),
        "cluster_ctas": 1,
        "run_tiles": ceil_div(columns, runs),
        "group_m": _RASTER_GROUP_BLOCKS if is_reread else 1,
        # TMA fetches 256 bytes of a row into L2. A shallower stage would lose the second half, and
        # a bf16 layer of Qwen3-30B at 1,024 tokens would take 488 us instead of 454 on an H100.
        "single_use": int(spec.atoms > 1 and not is_reread),
        "weights_box": (1, spec.tile_n // 16, 2, 8) if spec.gated else (1, spec.tile_n),
    }
