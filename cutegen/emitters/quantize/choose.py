"""Choosing the quantiser's kernel. It streams memory, so only alignment matters."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass

from cutegen._numbers import ceil_div
from cutegen.archs import Arch
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import FLOATS, HALVES, DataType, short_name
from cutegen.core.spec import Spec, may_name
from cutegen.emitters.quantize.blockwise import BLOCK_COLUMNS, BLOCK_ROWS, QuantizeSpec


@dataclass(frozen=True)
class QuantizeProblem:
    batch: int
    rows: int
    columns: int
    source: DataType
    block_rows: int
    power_of_two: bool = False
    aligned: bool = True

    def __str__(self) -> str:
        shape = f"[{self.batch}, {self.rows}, {self.columns}]"
        return f"quantize_fp8 {shape} {short_name(self.source)} block={self.block_rows}x128"


def choose(
    problem: QuantizeProblem, machine: Machine, among: Container[Spec] | None = None
) -> Choice | None:
    for aligned in (True, False) if problem.aligned else (False,):
        spec = QuantizeSpec(
            arch=machine.arch.name,
            source=problem.source,
            block_rows=problem.block_rows,
            power_of_two=problem.power_of_two,
            aligned=aligned,
        )
        if among is None or spec in among:
            tiles = ceil_div(problem.rows, spec.tile_rows) * ceil_div(
                problem.columns, BLOCK_COLUMNS
            )
            return Choice(spec, {"ctas": problem.batch * tiles, "cluster_ctas": 1})
    return None


def variants(arch: Arch, pattern: str = "*") -> Iterator[QuantizeSpec]:
    """Every kernel that `choose` can return."""
    if not may_name(pattern, QuantizeSpec.op):
        return
    options = itertools.product(FLOATS.values(), BLOCK_ROWS, (False, True), (True, False))
    for source, rows, power_of_two, aligned in options:
        yield QuantizeSpec(
            arch=arch.name,
            source=source,
            block_rows=rows,
            power_of_two=power_of_two,
            aligned=aligned,
        )
    for source, power_of_two, weighted in itertools.product(HALVES, (False, True), (False, True)):
        yield QuantizeSpec(
            arch=arch.name,
            source=source,
            block_rows=1,
            power_of_two=power_of_two,
            routed=True,
            weighted=weighted,
        )


def catalog(arch: Arch) -> list[QuantizeSpec]:
    """Each type and block with plain options, and each other option on bf16."""
    return [
        spec
        for spec in variants(arch)
        if spec.power_of_two + (not spec.aligned) + spec.weighted <= (spec.source == DataType.bf16)
    ]


def samples(arch: Arch) -> list[QuantizeSpec]:
    return [QuantizeSpec(arch=arch.name, source=DataType.bf16, block_rows=n) for n in BLOCK_ROWS]
