"""Choosing the decode kernel, and the requests that it takes. Their lengths are on the device."""

import math
from collections.abc import Container
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine, first_among
from cutegen.core.spec import Spec
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.choose import columns
from cutegen.emitters.attention.decode import WARP_ROWS, DecodeSpec
from cutegen.emitters.attention.problem import AttentionProblem

_PREFILL_ROWS = 128
_MOST_LINES = 16
_ITEM_COST = 2  # in steps
_LEAST_STEP_KEYS = 32


def short_tokens(problem: AttentionProblem, machine: Machine) -> int:
    """A request with more queries goes to the prefill kernel.

    That kernel is the faster on each SM, but cannot split a request's keys. So decoding also takes
    longer requests from a batch so small that their tiles would leave most SMs idle.

    The two kernels round differently. Under batch invariance the prefill kernel therefore takes
    every request, so that a token's bits do not depend on the length of the chunk that it is in.
    """
    if machine.batch_invariant:
        return 0
    menu = machine.arch.attention
    tiles = machine.sm_count / menu.prefill_lead / (problem.sequences * problem.kv_heads)
    rows = max(menu.decode_rows, int(tiles) * _PREFILL_ROWS)
    return max(rows * problem.kv_heads // problem.heads, 1)


def countable_tokens(problem: AttentionProblem, keys: int) -> int:
    """The most queries for each request, whatever its keys, whose steps 31 bits can count."""
    steps = problem.sequences * problem.kv_heads * (ceil_div(keys, _LEAST_STEP_KEYS) + _ITEM_COST)
    return min(2**30 // steps * WARP_ROWS[0], 2**30) * problem.kv_heads // problem.heads


def choose(
    problem: AttentionProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    return first_among(ranked(problem, machine), among)


def ranked(problem: AttentionProblem, machine: Machine) -> list[Choice]:
    """The layouts that hold the heads, narrowest first. A score is their width over the heads'."""
    assert problem.cache is not None
    options = problem.dtype, problem.cache, problem.out, problem.features, machine.debug
    layouts = variants.covering_decode(machine.arch, problem.cache, problem.dim, problem.dim_v)
    rows = (problem.longest or problem.tokens) * problem.heads // problem.kv_heads
    heights = WARP_ROWS if rows <= WARP_ROWS[0] else WARP_ROWS[1:]
    specs = [variants.derive_decode(machine.arch, x, *options, y) for x in layouts for y in heights]
    width = problem.dim + problem.dim_v
    launch = _launch(problem, machine)
    return [Choice(s, launch, columns(s) / width, {}, _workspace_floats(s, problem)) for s in specs]


def _launch(problem: AttentionProblem, machine: Machine) -> dict[str, Any]:
    menu = machine.arch.attention
    # Memory is saturated without the last few SMs, and a round number of CTAs cuts fewer items.
    ctas = min(machine.sm_count // 16 * 16 or machine.sm_count, DecodeSpec.most_ctas)
    return {
        "ctas": ctas,
        "cluster_ctas": 1,
        "line_shift": math.gcd(problem.kv_heads, ctas, _MOST_LINES).bit_length() - 1,
        "whole_steps": menu.whole_steps,
        "item_cost": _ITEM_COST * (problem.sequences * problem.kv_heads > ctas),
    }


def _workspace_floats(spec: DecodeSpec, problem: AttentionProblem) -> int:
    rows = min(problem.tokens * problem.heads // problem.kv_heads, spec.item_rows)
    return rows * spec.slots * spec.row_floats
