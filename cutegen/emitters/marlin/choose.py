"""Choosing a Marlin kernel, and the block size for sorting an expert layer's assignments."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from cutegen.core import dsl
from cutegen.core.choice import Choice, Machine, first_among, native_first, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.marlin import variants
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant, routed
from cutegen.emitters.marlin.spec import SCHEDULES


def choose(
    problem: MarlinProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(problem: MarlinProblem, machine: Machine) -> list[Choice]:
    """Return every launch that may be chosen, best first."""
    call = problem.dtype, problem.packing, problem.variant
    specs = variants.specs(machine.arch, *call, machine.debug, bool(machine.native))
    choices = [choice for spec in specs for choice in spec.launches(problem, machine)]
    return native_first(sorted(choices, key=lambda choice: choice.score), machine)


def layer_launches(
    gemms: Sequence[MarlinProblem], local_experts: int, machine: Machine
) -> Iterator[tuple[int, float, list[list[Choice]]]]:
    """Yield each block size, the time to sort into such blocks, and each GEMM's ranked launches.

    The first size is 0, which stands for direct routing. The others are the tiles' heights.
    """
    entries = variants.entries(machine.arch, variant=MarlinVariant("sorted"))
    schedules = list(dict.fromkeys(entry.schedule for entry in entries))
    heights = {
        schedule.fit_config(config, gemm.packing, gemm.variant).widths[-1]
        for gemm in gemms
        for schedule in schedules
        for config in schedule.configs_for(
            machine.arch, gemm.packing, gemm.variant._replace(routing="sorted")
        )
    }
    sort_us = SCHEDULES.table(schedules[0], machine.arch).costs.sort_us
    for size in (0, *sorted(heights)):
        launches = [ranked(routed(gemm, size, local_experts), machine) for gemm in gemms]
        yield size, sort_us if size else 0, launches


def layer_options(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None = None,
) -> dict[int, float]:
    """Return the score of a layer's gate/up and down GEMMs for each block size."""
    scores = {}
    for block_rows, sort_us, launches in layer_launches((up, down), local_experts, machine):
        best = [first_among(choices, among) for choices in launches]
        if all(best):
            scores[block_rows] = sort_us + sum(choice.score for choice in best if choice)
    return scores


class _Sorting(NamedTuple):
    block_rows: int
    score: float

    @property
    def label(self) -> str:
        return f"block_rows={self.block_rows}"


def choose_block_rows(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None,
    must_sort: bool,
) -> int:
    """Return the best block size for an expert layer, or 0 for direct routing.

    If no kernel in `among` can serve, the choice is made among all kernels of the machine's
    language. The cache may have them; otherwise a later error says what to build.
    """

    def options(among: Container[Spec] | None) -> list[_Sorting]:
        scores = layer_options(up, down, local_experts, machine, among)
        return [_Sorting(size, us) for size, us in scores.items() if size or not must_sort]

    in_language = dsl.Usable() if machine.language == "dsl" else None
    usable = options(among) or options(in_language) or options(None)
    default = min(usable, key=lambda option: option.score)
    layer = f"fused_moe local_experts={local_experts}{' sorted' if must_sort else ''}: {up}; {down}"
    found = machine.tuned_configs.pick(layer, default, lambda: options(None)) or default
    return (found if found.block_rows in dict(usable) else default).block_rows
