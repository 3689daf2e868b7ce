"""Choosing the prefill kernel by the mean length, since the lengths may be on the device."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine, first_among, launch_for, native_first
from cutegen.core.dtypes import byte_size
from cutegen.core.spec import Spec
from cutegen.emitters.attention import variants
from cutegen.emitters.attention.heads import HeadsSpec
from cutegen.emitters.attention.prefill import PREFILL, PrefillSpec
from cutegen.emitters.attention.problem import BYTE_VALUE_COLUMNS, WARP_COLUMNS, AttentionProblem


def launches(problem: AttentionProblem, machine: Machine) -> dict[int, AttentionProblem]:
    """Divide V's columns into ranges that a kernel can hold, keyed by their first column.

    Each range takes a launch, which repeats the QK GEMM and the softmax.
    """
    step = BYTE_VALUE_COLUMNS if byte_size(problem.cache or problem.dtype) == 1 else WARP_COLUMNS
    if problem.dim > WARP_COLUMNS:  # otherwise padding K costs as much as a second launch
        listed = variants.entries(machine.arch, problem.dtype, problem.cache)
        step = max(x.config.dim_v for x in listed if _can_run(x, problem, machine))
    return {
        first: replace(problem, dim_v=min(step, problem.dim_v - first))
        for first in range(0, problem.dim_v, step)
    }


def choose(
    problem: AttentionProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    return first_among(_preferred(problem, machine), among)


def ranked(problem: AttentionProblem, machine: Machine) -> list[Choice]:
    """Return a launch for each config that holds the heads, narrowest first.

    Those of the opt-in schedules that the machine allows come ahead of the others. A score is the
    time relative to a config of the same kind that fits the problem perfectly.
    """
    return list(_preferred(problem, machine))


def _preferred(problem: AttentionProblem, machine: Machine) -> Iterable[Choice]:
    heads = machine.arch, problem.dtype, problem.dim, problem.dim_v, problem.cache
    default = _by_width(variants.covering(*heads), problem, machine)
    if not machine.native:
        return default
    native = _by_width(variants.covering_native(*heads), problem, machine)
    return native_first([*native, *default], machine)


def _can_run(entry: variants.PrefillEntry, problem: AttentionProblem, machine: Machine) -> bool:
    schedule = entry.schedule
    if machine.language == "dsl" and schedule.cluster_ctas > 1:  # that schedule has no DSL twin
        return False
    if problem.features.masked and not schedule.takes_masks:
        return False
    return schedule.cluster_ctas == 1 or machine.runs_cluster(schedule.cluster_ctas)


def _by_width(
    listed: Iterable[variants.PrefillEntry], problem: AttentionProblem, machine: Machine
) -> Iterator[Choice]:
    """Yield the ranked launches. A wider config is scored only if the caller reads on."""
    usable = (x for x in listed if _can_run(x, problem, machine))
    for _, entries in itertools.groupby(usable, lambda x: x.config.dim + x.config.dim_v):
        yield from sorted(_scored(entries, problem, machine), key=lambda choice: choice.score)


def _scored(
    entries: Iterable[variants.PrefillEntry], problem: AttentionProblem, machine: Machine
) -> Iterator[Choice]:
    arch, dtype, cache = machine.arch, problem.dtype, problem.cache
    for entry in entries:
        spec = variants.derive(
            arch, entry, dtype, problem.out, problem.features, machine.debug, cache
        )
        launch = _launch(spec, problem, machine)
        score = columns(spec) / (problem.dim + problem.dim_v)
        # Configs differ in their key blocks, which changes the bits.
        if not machine.batch_invariant:
            levels = ceil_div(problem.tokens, problem.sequences * launch["tile_tokens"])
            tiles = problem.sequences * levels * problem.heads // launch["pack_heads"]
            cta_tiles = tiles * spec.cluster_ctas
            rows = (cta_tiles + machine.sm_count / 2) * spec.tile_rows  # SMs end half a tile apart
            time = 1 if problem.features.masked else entry.config.relative_time
            score *= time * rows / (problem.tokens * problem.heads)
        yield Choice(spec, launch_for(spec, launch), score)


def columns(spec: Spec) -> int:
    """Return the sum of a kernel's two head dims."""
    assert isinstance(spec, HeadsSpec)
    return spec.dim + spec.dim_v


@lru_cache
def pack_heads(group: int, tile_rows: int) -> int:
    """Return how many query heads GQA packing puts in a tile, idling at most 1/16 of its rows."""
    divisors = (count for count in range(1, min(group, tile_rows) + 1) if group % count == 0)
    return max(count for count in divisors if 16 * (tile_rows % count) <= tile_rows)


def _launch(spec: PrefillSpec, problem: AttentionProblem, machine: Machine) -> dict[str, Any]:
    group = problem.heads // problem.kv_heads
    pack = pack_heads(group, spec.tile_rows)
    cluster, cta_tokens = spec.cluster_ctas, spec.tile_rows // pack
    tile_tokens = cluster * cta_tokens
    most_clusters = machine.room(spec.roles.resident_ctas) // cluster
    most_tiles = min(problem.tokens // tile_tokens + problem.sequences, problem.tokens)
    key_bytes = (problem.dim + problem.dim_v) * byte_size(problem.cache or problem.dtype)
    # A box has a power of two of keys, because the scheduler finds a box's start with a bit mask.
    box_keys = math.gcd(
        spec.block_keys, problem.page_size & -problem.page_size if spec.paged else 0
    )
    return {
        "ctas": cluster * min(most_tiles * problem.heads // pack, most_clusters),
        "cluster_ctas": cluster,
        "pack_heads": pack,
        "pack_inverse": ceil_div(1 << 16, pack),
        "packs_per_kv_head": group // pack,
        "tile_tokens": tile_tokens,
        "section_keys": PREFILL.table(type(spec), machine.arch).l2_bytes // key_bytes,
        "q_box": (1, cta_tokens, pack),
        "k_box": (1, box_keys, 1),
        "v_box": (1, box_keys, 1),
        "box_keys": box_keys,
        "aligned_blocks": int(machine.batch_invariant),
    }
