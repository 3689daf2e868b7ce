"""Choosing a Marlin kernel, and how an expert layer sorts its routes."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from cutegen.archs.marlin import MarlinCosts
from cutegen.emitters.choice import Choice, Machine, first_among, tuned
from cutegen.emitters.marlin import cost, variants
from cutegen.emitters.marlin.problem import MarlinProblem, routed
from cutegen.emitters.spec import Spec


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


def block_sizes(halves: Iterable[MarlinProblem], machine: Machine) -> list[int]:
    """The heights of a layer's tiles, after 0, which stands for direct routing."""
    layouts = (x for half in halves for x in variants.layouts(machine.arch, half.packing, half.use))
    return [0, *sorted({layout.widths[-1] for layout in layouts})]


def layer_options(
    up: MarlinProblem,
    down: MarlinProblem,
    local_experts: int,
    machine: Machine,
    among: Container[Spec] | None = None,
) -> dict[int, float]:
    """The score of a layer's two GEMMs for each size of block."""
    menu, scores = machine.arch.marlin, {}
    for block_rows in block_sizes((up, down), machine):
        problems = (routed(half, block_rows, local_experts) for half in (up, down))
        halves = [first_among(ranked(problem, machine), among) for problem in problems]
        if all(halves):
            sort_us = menu.costs.sort_us if block_rows else 0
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
