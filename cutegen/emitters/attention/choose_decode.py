"""Choosing the decode kernel, and which requests it takes. Their lengths are on the device."""

import math
from collections.abc import Container
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine, first_among
from cutegen.core.spec import Spec
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.choose import columns
from cutegen.emitters.attention.decode import DECODE, WARP_ROWS, DecodeSpec, warp_heights
from cutegen.emitters.attention.problem import WARP_COLUMNS, AttentionProblem

_PREFILL_ROWS = 128
_MOST_HEAD_GROUPS = 16
_ITEM_COST = 2  # in KV stages
_LEAST_STEP_KEYS = 32
_LEAST_WIDE_STEP_KEYS = 16  # above WARP_COLUMNS columns


def short_tokens(problem: AttentionProblem, machine: Machine) -> int:
    """Return the largest `q_len` that the decode kernel takes. Longer requests go to prefill.

    The prefill kernel is faster on each SM, but has no split-KV. So decode also takes longer
    requests when the batch is so small that their prefill tiles would leave most SMs idle.

    The two kernels round differently. Under batch invariance the prefill kernel therefore takes
    every request, so that a token's bits do not depend on the length of the chunk that it is in.
    """
    if machine.batch_invariant:
        return 0
    _, table = DECODE.on(machine.arch)[0]
    tiles = machine.sm_count / table.prefill_speedup / (problem.sequences * problem.kv_heads)
    rows = max(table.decode_rows, int(tiles) * _PREFILL_ROWS)
    return max(rows * problem.kv_heads // problem.heads, 1)


def countable_tokens(problem: AttentionProblem, keys: int) -> int:
    """Return the largest `q_len` for which the decode scheduler's step count fits in int32."""
    wide = max(problem.dim, problem.dim_v) > WARP_COLUMNS
    item_steps = ceil_div(keys, _LEAST_WIDE_STEP_KEYS if wide else _LEAST_STEP_KEYS) + _ITEM_COST
    steps = problem.sequences * problem.kv_heads * item_steps
    return min(2**30 // steps * WARP_ROWS[0], 2**30) * problem.kv_heads // problem.heads


def countable_requests(rows: int, keys: int) -> int:
    """Return how many requests on one KV head have a step count that fits in int32."""
    return 2**30 // ceil_div(rows, WARP_ROWS[0]) // (keys // _LEAST_STEP_KEYS + 1 + _ITEM_COST)


def choose(
    problem: AttentionProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    return first_among(ranked(problem, machine), among)


def ranked(problem: AttentionProblem, machine: Machine) -> list[Choice]:
    """Return a launch for each config that holds the heads, narrowest first.

    A score is the config's head dims divided by the problem's.
    """
    assert problem.cache is not None
    options = problem.dtype, problem.cache, problem.out, problem.features, machine.debug
    entries = variants.covering_decode(machine.arch, problem.cache, problem.dim, problem.dim_v)
    rows = (problem.longest or problem.tokens) * problem.heads // problem.kv_heads
    heights = slice(None) if rows <= WARP_ROWS[0] else slice(-1, None)
    specs = [
        variants.derive_decode(machine.arch, entry, *options, height)
        for entry in entries
        for height in warp_heights(entry.config.dim, entry.config.dim_v)[heights]
    ]
    width = problem.dim + problem.dim_v
    return [
        Choice(
            spec,
            _launch(spec, problem, machine),
            score=columns(spec) / width,
            workspace_floats=_workspace_floats(spec, problem),
        )
        for spec in specs
    ]


def _launch(spec: DecodeSpec, problem: AttentionProblem, machine: Machine) -> dict[str, Any]:
    # Memory is saturated without the last few SMs, and a round number of CTAs splits fewer items.
    ctas = min(machine.sm_count // 16 * 16 or machine.sm_count, spec.most_ctas)
    return {
        "ctas": ctas,
        "cluster_ctas": 1,
        "head_group_shift": math.gcd(problem.kv_heads, ctas, _MOST_HEAD_GROUPS).bit_length() - 1,
        "whole_steps": DECODE.table(type(spec), machine.arch).whole_steps,
        "item_cost": _ITEM_COST if problem.sequences * problem.kv_heads > ctas else 0,
    }


def _workspace_floats(spec: DecodeSpec, problem: AttentionProblem) -> int:
    rows = min(problem.tokens * problem.heads // problem.kv_heads, spec.item_rows)
    return rows * spec.slots * spec.row_floats
