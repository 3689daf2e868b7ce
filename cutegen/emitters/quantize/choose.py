"""Choosing the blockwise quantizer's kernel. It is bound by memory, so only alignment matters."""

from collections.abc import Container
from dataclasses import dataclass

from cutegen._numbers import ceil_div
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.spec import Spec
from cutegen.emitters.quantize.blockwise import BLOCK_COLUMNS, QuantizeSpec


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
