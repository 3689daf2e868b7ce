"""Choosing a Marlin kernel, and how an expert layer sorts its routes."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from cutegen.archs.marlin import MarlinCosts
from cutegen.core.choice import Choice, Machine, first_among, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.marlin import cost, variants
from cutegen.emitters.marlin.problem import MarlinProblem, routed


def choose(
    problem: MarlinProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(
    problem: MarlinProblem, machine: Machine, costs: MarlinCosts | None = None
) -> list[Choice]:
    """Every legal launch, cheapest first."""
    specs = variants.specs(machine.arch, problem.dtype, problem.packing, problem.use, machine.debug)
    model = costs or machine.arch.marlin.costs
    choices = [choice for spec in specs for choice in cost.launches(spec, problem, machine, model)]
    return sorted(choices, key=lambda choice: choice.score)


def layer_launches(
    halves: Sequence[MarlinProblem],
    local_experts: int,
    machine: Machine,
    costs: MarlinCosts | None = None,
) -> Iterator[tuple[int, float, list[list[Choice]]]]:
    """Each size of block, the time to sort into it, and each GEMM's ranked launches.

    The sizes are the heights of the layer's tiles, after 0, which stands for direct routing.
    """
    layouts = (x for half in halves for x in variants.layouts(machine.arch, half.packing, half.use))
    sort_us = (costs or machine.arch.marlin.costs).sort_us
    for size in (0, *sorted({layout.widths[-1] for layout in layouts})):
        launches = [ranked(routed(half, size, local_experts), machine, costs) for half in halves]
        yield size, sort_us if size else 0, launches


def layer_options(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None = None,
) -> dict[int, float]:
    """The score of a layer's two GEMMs for each size of block."""
    scores = {}
    for block_rows, sort_us, launches in layer_launches((up, down), local_experts, machine):
        halves = [first_among(choices, among) for choices in launches]
        if all(halves):
            scores[block_rows] = sort_us + sum(half.score for half in halves if half)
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
    """If `among` cannot serve, the cache may; if not, a later error says what to build."""

    def options(among: Container[Spec] | None) -> list[_Sorting]:
        scores = layer_options(up, down, local_experts, machine, among)
        return [_Sorting(size, us) for size, us in scores.items() if size or not must_sort]

    usable = options(among) or options(None)
    default = min(usable, key=lambda option: option.score)
    layer = f"fused_moe local_experts={local_experts}{' sorted' * must_sort}: {up}; {down}"
    found = machine.winners.pick(layer, default, lambda: options(None)) or default
    return (found if found.block_rows in dict(usable) else default).block_rows
