"""Choosing the latent attention kernel and its grid. The numbers of keys are on the device."""

from collections.abc import Container
from dataclasses import dataclass

from cutegen._numbers import INT32_MAX, ceil_div
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.choice import Choice, Machine, first_among
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.spec import Spec
from cutegen.emitters.latent import schedules
from cutegen.emitters.latent.records import Record
from cutegen.emitters.latent.spec import LatentSpec

MOST_GROUPS = 8
MOST_DECODING_LISTS = 512  # a call with more takes a prefill kernel, if there is one
_LEAST_STEPS = 2
_WHOLE_STEPS = 4  # a merge takes about as long as so many steps
_POLLS = 128
# These values of `own_ranks` let the kernel give each request whole CTAs: in proportion to its
# length, or equal numbers if the lengths are similar.
_BY_LENGTH, _IF_SIMILAR = -1, -2


@dataclass(frozen=True, kw_only=True)
class LatentProblem:
    """A batch. With index lists, each token is a request."""

    dtype: DataType
    record: Record
    out: DataType
    heads: int
    has_lists: bool = False
    requests: int = 1
    tokens: int = 1  # of an average request, rounded down
    longest: int = 1  # the tokens of the longest request, as far as the host knows

    def __str__(self) -> str:
        return (
            f"latent_attention requests={self.requests} tokens={self.tokens} heads={self.heads} "
            f"{short_name(self.dtype)} on {self.record} to {short_name(self.out)}"
        )


def choose(
    problem: LatentProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    return first_among(ranked(problem, machine), among)


def ranked(problem: LatentProblem, machine: Machine) -> list[Choice]:
    """Return a launch for each kernel. A score is the number of times that a key is loaded.

    Under batch invariance only the head count decides, and no work item is split.
    """
    rows = problem.heads * (1 if machine.batch_invariant else problem.longest)
    choices = []
    options = problem.dtype, problem.record, problem.out, machine.debug
    is_prefill = problem.has_lists and problem.requests > MOST_DECODING_LISTS
    specs = schedules.specs(machine.arch, *options)
    # Among equal scores, the kernel that is made for this kind of call comes first.
    for spec in sorted(specs, key=lambda spec: spec.for_prefill != is_prefill):
        launch, block = _launch(spec, problem, machine), spec.rows
        floats = 0 if machine.batch_invariant else 2 * launch["ctas"] * block * spec.row_floats
        choices.append(Choice(spec, launch, ceil_div(rows, block), workspace_floats=floats))
    return sorted(choices, key=lambda choice: choice.score)


def _launch(spec: LatentSpec, problem: LatentProblem, machine: Machine) -> dict[str, int]:
    room = min(machine.sm_count, spec.counter_words)
    blocks = ceil_div(problem.tokens * problem.heads, spec.rows)
    # More groups read the keys less often, but a group idles where it has no row block.
    groups = max(
        count
        for count in range(1, min(MOST_GROUPS, room) + 1)
        if -blocks % count <= blocks // MOST_GROUPS
    )
    ranks, own_ranks = _ranks(problem, room // groups, ceil_div(blocks, groups))
    return {
        "ctas": groups * ranks,
        "cluster_ctas": 1,
        "groups": groups,
        "ranks": ranks,
        "item_cost": spec.item_cost,
        "least_steps": _LEAST_STEPS,
        "whole_steps": INT32_MAX if machine.batch_invariant else _WHOLE_STEPS,
        "own_ranks": own_ranks,
        "polls": _POLLS,
    }


def _ranks(problem: LatentProblem, room: int, items_each: int) -> tuple[int, int]:
    """Return the CTAs of a group, and the kernel's `own_ranks`."""
    items = problem.requests * items_each
    parts = room // items
    # Lengths vary widely, but lists have a common bound. Memory is saturated without the last SMs.
    is_even = items_each == 1 and (problem.has_lists or problem.requests == 1)
    if is_even and parts * items * 8 >= room * 7:
        return parts * items, parts
    if items_each == 1 and items <= min(room // 8, WARP_THREADS):
        return room, _BY_LENGTH
    ranks = parts * items if parts * items * 16 >= room * 15 else room
    return ranks, _IF_SIMILAR if items_each == 1 and parts else 0
