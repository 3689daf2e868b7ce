"""Choosing attention's kernel. The lengths may be on the device, so it goes by their mean."""

import math
from collections.abc import Container
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine, first_among
from cutegen.core.dtypes import byte_size
from cutegen.core.spec import Spec
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.heads import HeadsSpec
from cutegen.emitters.attention.prefill import PrefillSpec
from cutegen.emitters.attention.problem import AttentionProblem


def choose(
    problem: AttentionProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    return first_among(ranked(problem, machine), among)


def ranked(problem: AttentionProblem, machine: Machine) -> list[Choice]:
    """The layouts that hold the heads, narrowest first. A score is time over a perfect fit's."""
    options = problem.dtype, problem.out, problem.features, machine.debug, problem.cache
    heads = problem.dtype, problem.dim, problem.dim_v, problem.cache
    choices = []
    for layout in variants.covering(machine.arch, *heads):
        spec = variants.derive(machine.arch, layout, *options)
        launch = _launch(spec, problem, machine)
        score = columns(spec) / (problem.dim + problem.dim_v)
        # Layouts differ in their key blocks, which changes the bits.
        if not machine.batch_invariant:
            levels = ceil_div(problem.tokens, problem.sequences * launch["tile_tokens"])
            tiles = problem.sequences * levels * problem.heads // launch["pack_heads"]
            rows = (tiles + machine.sm_count / 2) * spec.tile_rows  # SMs end half a tile apart
            speed = 1 if problem.features.masked else layout.cost
            score *= speed * rows / (problem.tokens * problem.heads)
        choices.append(Choice(spec, spec.wanted(launch), score))
    return sorted(choices, key=lambda choice: (columns(choice.spec), choice.score))


def columns(spec: Spec) -> int:
    assert isinstance(spec, HeadsSpec)
    return spec.dim + spec.dim_v


def pack_heads(group: int, tile_rows: int) -> int:
    """The most heads of a group that can share a tile, with at most 1 in 16 of its rows idle."""
    divisors = (count for count in range(1, min(group, tile_rows) + 1) if group % count == 0)
    return max(count for count in divisors if 16 * (tile_rows % count) <= tile_rows)


def _launch(spec: PrefillSpec, problem: AttentionProblem, machine: Machine) -> dict[str, Any]:
    group = problem.heads // problem.kv_heads
    pack = pack_heads(group, spec.tile_rows)
    tile_tokens = spec.tile_rows // pack
    most_tiles = min(problem.tokens // tile_tokens + problem.sequences, problem.tokens)
    key_bytes = (problem.dim + problem.dim_v) * byte_size(problem.cache or problem.dtype)
    box_keys = math.gcd(spec.block_keys, problem.page_size if spec.paged else 0)
    return {
        "ctas": min(
            most_tiles * problem.heads // pack, machine.room(getattr(spec, "resident_ctas", 1))
        ),
        "cluster_ctas": 1,
        "pack_heads": pack,
        "pack_inverse": ceil_div(1 << 16, pack),
        "packs_per_kv_head": group // pack,
        "tile_tokens": tile_tokens,
        "section_keys": machine.arch.attention.l2_bytes // key_bytes,
        "q_box": (1, tile_tokens, pack),
        "k_box": (1, box_keys, 1),
        "v_box": (1, box_keys, 1),
        "box_keys": box_keys,
        "aligned_blocks": int(machine.batch_invariant),
    }
