"""Choosing a grouped GEMM kernel by the groups' mean size, since their sizes are on the device."""

from collections.abc import Container

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WGMMA_M
from cutegen.core.choice import Choice, Machine, first_among, launch_for, native_first, tuned
from cutegen.core.spec import Spec
from cutegen.emitters.gemm.grouped import GroupedSpec
from cutegen.emitters.gemm.grouped_variants import specs
from cutegen.emitters.gemm.problem import GroupedProblem
from cutegen.emitters.gemm.spec import BLOCK, RASTER_GROUP_TOKENS, WARP_ROWS
from cutegen.emitters.gemm.tcgen05 import Tcgen05GroupedSpec


def choose(
    problem: GroupedProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    choices = ranked(problem, machine)
    return tuned(problem, machine, first_among(choices, among), lambda: choices, among)


def ranked(problem: GroupedProblem, machine: Machine) -> list[Choice]:
    """Return every launch, best first. All of a schedule's tile configs give the same bits.

    A score is in microseconds on tcgen05, and otherwise in units of the time that one N sub-tile of
    128 weight rows takes.
    """
    choices: list[Choice] = []
    for spec in specs(machine.arch, problem.variant, machine.debug, bool(machine.native)):
        if isinstance(spec, Tcgen05GroupedSpec):
            choices += spec.grouped_launches(problem, machine)
        else:
            sizes = (1, 2) if _may_pair(spec, problem, machine) else (1,)
            choices += (_scored(spec, problem, machine, cluster_ctas) for cluster_ctas in sizes)
    return native_first(sorted(choices, key=lambda choice: choice.score), machine)


def _may_pair(spec: GroupedSpec, problem: GroupedProblem, machine: Machine) -> bool:
    """Whether clusters of two CTAs can run. GroupOrder needs an even number of tile columns."""
    columns = ceil_div(problem.n, spec.tile_n)
    return spec.pipeline.multicast and columns % 2 == 0 and machine.runs_cluster(2)


def _pair_speed(rows: float) -> float:
    """Return the speedup from multicasting weights to a pair of CTAs.

    Multicast pays when a group has few rows of tiles. Otherwise it only keeps CTAs waiting.
    """
    return 1.05 if 0.75 * BLOCK < rows < 3 * BLOCK else 0.99


def _scored(
    spec: GroupedSpec, problem: GroupedProblem, machine: Machine, cluster_ctas: int
) -> Choice:
    active = max(min(problem.groups, problem.rows), 1)
    rows, columns = problem.rows / active, ceil_div(problem.n, spec.tile_n)
    tiles = active * columns * max(ceil_div(round(rows), spec.tile_m), 1)
    sub_tiles, room = spec.tile_n // BLOCK, machine.room(spec.roles.resident_ctas)
    # A wide tile loads its activations less often.
    speed = 1 + 0.1 * (sub_tiles - 1) * min(rows / 32, 1)
    speed *= _pair_speed(rows) if cluster_ctas > 1 else 1
    most = (problem.most_rows // spec.tile_m + min(problem.groups, problem.most_rows)) * columns
    launch = {
        "ctas": max(min(room, most) // cluster_ctas, 1) * cluster_ctas,
        "cluster_ctas": cluster_ctas,
        "group_m": RASTER_GROUP_TOKENS // spec.tile_m,
        "single_use": int(rows <= 2),
        "a_box": (1, spec.tile_m),
        "a_part_box": (1, WARP_ROWS),
        "b_box": (1, spec.tile_n // cluster_ctas),
        "out_map_box": (1, WGMMA_M),
        "out_part_box": (1, WARP_ROWS),
    }
    return Choice(
        spec, launch_for(spec, launch), (tiles / machine.sm_count + 0.5) * sub_tiles / speed
    )
