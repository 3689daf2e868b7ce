"""Reading one rank's part of an MoE layer, whose experts are stored one by one or in stacks."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from cutegen._errors import CheckpointError
from cutegen.emitters.marlin.packing import BLOCK
from cutegen.model.config import Section
from cutegen.nn import _stored_experts
from cutegen.nn._accounting import STACKS
from cutegen.nn._assembly import ExpertMatrices, FloatMatrix, Matrix
from cutegen.nn._ranks import Rank
from cutegen.nn._tensors import Tensors
from cutegen.quant.stacks import every_other_row


class Reader(NamedTuple):
    """The way to read quantized experts, or those in floats."""

    open: Callable[[str], Any]  # gives a StoredMatrix or StoredFloats, by the layer's name
    gather: Callable[[Callable[[int], Any], range, range, range], Matrix | FloatMatrix]


def from_members(tensors: Tensors, name: str, own: Rank, reader: Reader) -> ExpertMatrices:
    names = _stored_experts.numbered(tensors, name)
    kept = own.part("experts", names.total)

    def members(*projections: str | None) -> list[str]:
        given = filter(None, projections)
        return [_stored_experts.member(tensors, name, x, each) for each in given for x in kept]

    def read(projection: str, inner_dim: int) -> Matrix | FloatMatrix:
        @functools.lru_cache(1)
        def source(expert: int) -> Any:
            stored = reader.open(_stored_experts.member(tensors, name, expert, projection))
            if stored.experts is not None:
                raise CheckpointError(f"{stored.where} is a stack; one expert's must be [N, K]")
            return stored

        parts = [range(source(kept.start).n), range(source(kept.start).k)]
        parts[inner_dim] = own.part("inner", len(parts[inner_dim]))
        return reader.gather(source, kept, parts[0], parts[1])

    gate = read(names.gate, -2) if names.gate else None
    layers = members(names.gate, names.up), members(names.down)
    return ExpertMatrices(gate, read(names.up, -2), read(names.down, -1), names.total, layers)


def from_stacks(
    tensors: Tensors, name: str, own: Rank, reader: Reader, text: Section
) -> ExpertMatrices:
    alternating = _stored_experts.check_stacks(tensors, name, text)
    names = [f"{name}.{stack}" for stack in STACKS]
    both, down = map(reader.open, names)
    shapes = [[x.n, x.k] if x.experts is None else [x.experts, x.n, x.k] for x in (both, down)]
    total, hidden, size = down.experts, range(down.n), down.k
    if total is None or shapes[0] != [total, 2 * size, len(hidden)]:
        raise CheckpointError(
            f"{tensors.folder}: {name} has stacks of shapes {shapes[0]} and {shapes[1]}; "
            "expected [E, 2 * I, H] and [E, H, I]"
        )
    kept, inner = own.part("experts", total), own.part("inner", size)

    def rows(start: int, stop: int) -> Any:
        return reader.gather(lambda _: both, kept, range(start, stop), hidden)

    if alternating:
        gate, up = _alternate_rows(rows(2 * inner.start, 2 * inner.stop))
    else:
        gate, up = (rows(first + inner.start, first + inner.stop) for first in (0, size))
        if size % BLOCK:  # The up rows start inside a block of scales, which only Marlin allows.
            gate, up = (x._replace(scheme=replace(x.scheme, blocks=False)) for x in (gate, up))
    down = reader.gather(lambda _: down, kept, hidden, inner)
    return ExpertMatrices(gate, up, down, total, (names[:1], names[1:]))


def _alternate_rows(both: Matrix | FloatMatrix) -> list[Any]:
    assert both.bias is not None
    if isinstance(both, FloatMatrix):
        return [FloatMatrix(both.weight[:, x::2], both.bias[:, x::2]) for x in (0, 1)]
    return [
        Matrix(every_other_row(both.weight, x), both.bias[:, x::2], both.scheme) for x in (0, 1)
    ]
