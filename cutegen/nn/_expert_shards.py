"""Reading one rank's part of an MoE layer, whose experts are stored one by one or in stacks."""

import functools
from collections.abc import Callable
from dataclasses import replace

from cutegen._errors import CheckpointError
from cutegen.emitters.marlin.packing import BLOCK
from cutegen.model.config import Section
from cutegen.nn import _stored_experts
from cutegen.nn._accounting import STACKS
from cutegen.nn._assembly import ExpertMatrices, Matrix
from cutegen.nn._ranks import Rank
from cutegen.nn._shards import StoredMatrix, gather
from cutegen.nn._tensors import Tensors
from cutegen.quant.stacks import every_other_row

Opener = Callable[[str], StoredMatrix]


def from_members(tensors: Tensors, name: str, own: Rank, opener: Opener) -> ExpertMatrices:
    names = _stored_experts.numbered(tensors, name)
    kept = own.part("experts", names.total)

    def read(projection: str, inner_dim: int) -> Matrix:
        @functools.lru_cache(1)
        def source(expert: int) -> StoredMatrix:
            stored = opener(_stored_experts.member(tensors, name, expert, projection))
            if stored.experts is not None:
                raise CheckpointError(f"{stored.where} is a stack; one expert's must be [N, K]")
            return stored

        parts = [range(source(kept.start).n), range(source(kept.start).k)]
        parts[inner_dim] = own.part("inner", len(parts[inner_dim]))
        return gather(source, kept, *parts)

    gate = read(names.gate, -2) if names.gate else None
    return ExpertMatrices(gate, read(names.up, -2), read(names.down, -1), names.total)


def from_stacks(
    tensors: Tensors, name: str, own: Rank, opener: Opener, text: Section
) -> ExpertMatrices:
    alternating = _stored_experts.check_stacks(tensors, name, text)
    both, down = (opener(f"{name}.{stack}") for stack in STACKS)
    shapes = [[x.n, x.k] if x.experts is None else [x.experts, x.n, x.k] for x in (both, down)]
    total, hidden, size = down.experts, range(down.n), down.k
    if total is None or shapes[0] != [total, 2 * size, len(hidden)]:
        raise CheckpointError(
            f"{tensors.folder}: {name} has stacks of shapes {shapes[0]} and {shapes[1]}; "
            "expected [E, 2 * I, H] and [E, H, I]"
        )
    kept, inner = own.part("experts", total), own.part("inner", size)

    def rows(start: int, stop: int) -> Matrix:
        return gather(lambda _: both, kept, range(start, stop), hidden)

    if alternating:
        gate, up = _alternate_rows(rows(2 * inner.start, 2 * inner.stop))
    else:
        gate, up = (rows(first + inner.start, first + inner.stop) for first in (0, size))
        if size % BLOCK:  # The up rows start inside a block of scales, which only Marlin allows.
            gate, up = (x._replace(scheme=replace(x.scheme, blocks=False)) for x in (gate, up))
    return ExpertMatrices(gate, up, gather(lambda _: down, kept, hidden, inner), total)


def _alternate_rows(both: Matrix) -> list[Matrix]:
    assert both.bias is not None
    return [
        Matrix(every_other_row(both.weight, x), both.bias[:, x::2], both.scheme) for x in (0, 1)
    ]
