"""What the fused kernels share: how they store their rows, and when they load their weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutegen._errors import ArgumentError
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.plan import NULL, Planner
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tensors import TensorInfo
from cutegen.core.tile import Buffer, Tile

RUN = 8  # the adjacent columns that a thread moves with one access
PIECE_TOKENS = 8  # the N side of one mma.sync
WORKER_WARPS = 8
WORKERS = WORKER_WARPS * WARP_THREADS
RUN_COUNTS = (1, 2, 4, 8, 16)  # of each worker, where a CTA holds a whole row
MOST_COLUMNS = RUN_COUNTS[-1] * WORKERS * RUN
CONSTANT_WEIGHTS = Int32("constant_weights", "whether the weights may load before the PDL wait")


class Form(NamedTuple):
    """How a kernel stores its result. `out` is None for the input's own 16-bit dtype."""

    out: DataType | None = None
    blockwise: bool = False


PLAIN, BLOCKS = Form(), Form(DataType.e4m3, blockwise=True)
ROW_SCALED = (Form(DataType.e4m3), Form(DataType.s8))
FORMS = (PLAIN, BLOCKS, *ROW_SCALED)


@dataclass(frozen=True, kw_only=True)
class RowSpec(Spec):
    """A kernel that rounds its result to `dtype`, and may then quantize it to `out`."""

    workers = WORKERS

    dtype: DataType
    out: DataType | None = None
    blockwise: bool = False  # a scale covers 128 columns, and not the whole row

    @property
    def is_quantized(self) -> bool:
        return self.out is not None

    @property
    def has_row_scales(self) -> bool:
        return self.is_quantized and not self.blockwise

    def _output_arguments(self) -> list[Argument]:
        about = "[tokens]; columns are contiguous"
        found: list[Argument] = [Strided("out", self.out or self.dtype, 1, about, written=True)]
        if self.is_quantized:
            shape = "[tokens, ceil(columns / 128)]" if self.blockwise else "[tokens, 1]"
            found.append(Strided("scale", DataType.f32, 2, shape, written=True))
        if self.blockwise:
            found.append(Int32("power_of_two", "whether scales are rounded up to powers of two"))
        if self.has_row_scales:
            found.append(Strided("static_scale", DataType.f32, 1, "[1], or null"))
        return found

    def _validate(self) -> None:
        self._require_among(dtype=TYPES_16_BIT)
        require(
            Form(self.out, self.blockwise) in FORMS,
            f"out is {self.out}; it must be None, e4m3, or without block scales int8",
        )

    def _name_words(self) -> list[str]:
        form = ["to", short_name(self.out) + "blocks" * self.blockwise] if self.out else []
        return [short_name(self.dtype), *form]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.u32, 1, WORKER_WARPS)
        largest = Buffer("largest", tile, 1, "each warp's largest magnitude")
        return [largest] if self.has_row_scales else []


@dataclass(frozen=True, eq=False)
class Result:
    """A call's result, with its scales if it is quantized."""

    values: TensorInfo
    scale: TensorInfo | None = None
    blockwise: bool = False
    power_of_two: bool = False
    static_scale: TensorInfo | None = None

    @property
    def form(self) -> Form:
        return PLAIN if self.scale is None else Form(self.values.dtype, self.blockwise)

    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {"out": self.values.leading(1), "scale": self.scale}
        if self.blockwise:
            found["power_of_two"] = int(self.power_of_two)
        elif self.scale is not None:
            given = self.static_scale
            found["static_scale"] = NULL if given is None else given.view((1,), (0,))
        return found

    @contextmanager
    def written(
        self, planner: Planner, inputs: Sequence[TensorInfo | None], in_place: TensorInfo | None
    ) -> Iterator["Result"]:
        with writing(planner, self.values, (*inputs, self.static_scale), in_place) as values:
            yield replace(self, values=values)


@contextmanager
def writing(
    planner: Planner,
    out: TensorInfo,
    inputs: Sequence[TensorInfo | None],
    in_place: TensorInfo | None = None,
) -> Iterator[TensorInfo]:
    """Give a tensor with aligned rows for the result, which is `out` itself where that is safe.

    `in_place` is an input of which each element is read by the thread that replaces it.
    """
    is_same = in_place is not None and in_place.dtype == out.dtype and out.is_same_view(in_place)
    result = out
    if not out.has_aligned_rows() or out.overlaps([*inputs, None if is_same else in_place]):
        result = planner.aligned_like(out)
    yield result
    if result is not out:
        planner.copy(out, result)


def run_counts(columns: int) -> list[int]:
    """Return the runs for each worker with which a CTA can hold a row, fewest first."""
    if columns > MOST_COLUMNS:
        raise ArgumentError(f"a row has {columns} columns; it may have at most {MOST_COLUMNS}")
    return [runs for runs in RUN_COUNTS if runs * WORKERS * RUN >= columns]


def row_starts(planner: Planner, tensor: TensorInfo | None) -> Any:
    """Return the starts of a tensor's rows, which are copied if they are not aligned."""
    if tensor is None or tensor.numel == 0:
        return NULL
    return planner.with_aligned_rows(tensor).leading(tensor.rank - 1)


def weight_rows(name: str, weight: TensorInfo | None) -> Any:
    """Return the starts of a weight's rows, or for a vector its own start. It is never copied."""
    if weight is None:
        return NULL
    if not weight.has_aligned_rows():
        raise ArgumentError(
            f"{name} has strides {list(weight.strides)} and starts at address {weight.address:#x}; "
            "its rows must be contiguous and start on multiples of 16 bytes, and weights are never "
            "copied"
        )
    return weight.leading(max(weight.rank - 1, 1))


def early_weights(planner: Planner) -> dict[str, int]:
    return {CONSTANT_WEIGHTS.name: int(planner.machine.constant_weights)}
