"""A plan: the buffers, launches and copies that make up one call of an op. It needs no torch."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX, round_up
from cutegen.core import choice as choices
from cutegen.core.arguments import AtomMap, Float32, Int32, Strided, TensorMap, tensor_of
from cutegen.core.choice import Choice
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.picker import Decision, Pick, Picker, Table
from cutegen.core.spec import Spec
from cutegen.core.symbolic import Trace, value_of
from cutegen.core.tensors import ALIGNMENT, TensorInfo, dense_strides

BUFFER_ALIGNMENT = 512  # bytes, as torch's allocator has
_FLOAT32_MAX = 3.4028234e38


class Null:
    """Stands for a tensor that a kernel declares but can do without."""


class Counters:
    """Stands for the stream's tile counters, which the executor keeps."""


NULL, COUNTERS = Null(), Counters()


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel with all its arguments, by the names that its spec declares."""

    spec: Spec
    tensors: Mapping[str, TensorInfo | Null | Counters]
    values: Mapping[str, Any]  # the grid, the scalars and the TMA boxes
    overlaps_previous: bool = False  # it may use its counters before its predecessor has finished

    def __post_init__(self) -> None:
        tensors, values = argument_names(self.spec)
        for declared, given in ((tensors, self.tensors), (values, self.values)):
            if missing := sorted(declared - given.keys()):
                raise TypeError(f"the plan gives {self.spec.name} no {', '.join(missing)}")
            if unknown := sorted(given.keys() - declared):
                raise TypeError(f"{self.spec.name} has no argument {', '.join(unknown)}")
        for argument in self.spec.arguments:
            if isinstance(argument, Int32 | Float32):
                _check_scalar(argument, self.values[argument.name])
            elif isinstance(tensor := self.tensors[tensor_of(argument)], TensorInfo):
                _check_tensor(self.spec, argument, tensor)


@dataclass(frozen=True, eq=False)
class Elementwise:
    """Work that is left to torch: conversions, and the results of empty problems."""

    operation: Literal["copy", "fill", "add", "logaddexp"]
    target: TensorInfo
    sources: tuple[TensorInfo | float, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    temporaries: tuple[TensorInfo, ...]  # dense buffers that live for the call
    steps: tuple[Launch | Elementwise, ...]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @property
    def workspace_bytes(self) -> int:
        return sum(map(padded_bytes, self.temporaries))


def padded_bytes(temporary: TensorInfo) -> int:
    return round_up(temporary.numel * temporary.element_bytes, BUFFER_ALIGNMENT)


def argument_names(spec: Spec) -> tuple[set[str], set[str]]:
    """Return the names of the tensors, and of the other values, that a launch of `spec` needs."""
    tensors, values = set(), {"ctas", "cluster_ctas"}
    for argument in spec.arguments:
        if isinstance(argument, Int32 | Float32):
            values.add(argument.name)
        else:
            tensors.add(tensor_of(argument))
        if isinstance(argument, AtomMap):
            values.add(f"{argument.name}_box")
    return tensors, values


def _check_scalar(argument: Int32 | Float32, value: Any) -> None:
    """The ops bound their sizes, so an integer needs no guard here. A float does."""
    if isinstance(argument, Float32):
        if not abs(value) <= _FLOAT32_MAX:
            raise ArgumentError(f"{argument.name} is {value}; it must be finite in float32")
    elif not -INT32_MAX - 1 <= value_of(value) <= INT32_MAX:
        raise ArgumentError(f"{argument.name} is {value}, which does not fit in 32 bits")


def _check_tensor(spec: Spec, argument: TensorMap | AtomMap | Strided, tensor: TensorInfo) -> None:
    if isinstance(argument, Strided):
        dtype, rank = argument.dtype, argument.rank
    elif isinstance(argument, TensorMap):
        dtype, rank = argument.box.dtype, 2
    else:
        dtype, rank = argument.atom.dtype, tensor.rank
    if (tensor.dtype, tensor.rank) != (dtype, rank):
        raise TypeError(
            f"{spec.name} takes {argument.name} as {dtype.name} of rank {rank}, but the plan gives "
            f"it {tensor.dtype.name} of rank {tensor.rank}"
        )


class Planner:
    """Collects a plan. With a trace, the sizes that it is given may be symbols."""

    def __init__(self, picker: Picker, trace: Trace | None = None) -> None:
        self.machine, self._picker, self._trace = picker.machine, picker, trace
        self._temporaries: list[TensorInfo] = []
        self._steps: list[Launch | Elementwise] = []

    def finish(self) -> Plan:
        return Plan(tuple(self._temporaries), tuple(self._steps))

    # Choosing

    def choose(
        self,
        choose: Callable[..., Choice | None],
        problem_of: Callable[..., Any],
        fixed: tuple[Hashable, ...],
        sizes: tuple[int, ...],
        unit: int = 1,
        limits: Sequence[int] | None = None,
    ) -> Choice:
        """Look up `choose(problem_of(*fixed, *sizes), machine, among)` in its table.

        The choice may be that for somewhat larger sizes. `unit` and `limits` go to `Picker.table`.
        """
        machine = self.machine

        def decide(pick: Pick, *sizes: int) -> Decision:
            problem = problem_of(*fixed, *sizes)
            return _as_decision(pick(problem, partial(choose, problem, machine)))

        table = self._picker.table((choose, problem_of, fixed, unit), decide, unit, limits)
        return _as_choice(*self._look_up(table, sizes))

    def choose_together(
        self,
        choose: Callable[..., Choice | None],
        problems_of: Callable[..., tuple[int, Sequence[Any]]],
        fixed: tuple[Hashable, ...],
        size: int,
        unit: int = 1,
    ) -> tuple[int, list[Choice]]:
        """Look up a setting that several launches share, and the choice for each of them.

        `problems_of(machine, available kernels, *fixed, size)` gives the setting and the problems.
        """
        machine, picker = self.machine, self._picker

        def decide(pick: Pick, size: int) -> Decision:
            setting, problems = problems_of(machine, picker.available(), *fixed, size)
            parts = [_as_decision(pick(x, partial(choose, x, machine))) for x in problems]
            outcomes, numbers = zip(*parts, strict=True)
            return (setting, outcomes), sum(numbers, ())

        table = picker.table((choose, problems_of, fixed, unit), decide, unit)
        (setting, outcomes), numbers = self._look_up(table, (size,))
        return setting, [_as_choice(outcome, numbers) for outcome in outcomes]

    def remember(
        self, compute: Callable[..., tuple[int, ...]], fixed: Hashable, sizes: tuple[int, ...]
    ) -> list[int]:
        """Memoize `compute(machine, fixed, *sizes)`, which spares each call a long calculation."""
        memo = self._picker.memo(compute, fixed)
        numbers = memo(*map(value_of, sizes))
        if trace := self._trace:
            result = trace.call(memo, *sizes)
            return [trace.symbol(f"{result}[{i}]", x) for i, x in enumerate(numbers)]
        return list(numbers)

    def first_of(self, *specs: Spec, ctas: int) -> Choice:
        """Choose without a cost model: the first of these kernels that can be had."""
        grid = {"ctas": value_of(ctas), "cluster_ctas": 1}
        choose = partial(choices.first_among, [Choice(spec, grid) for spec in specs])
        return replace(self._picker.pick(specs[0].op, choose), launch=grid | {"ctas": ctas})

    def _look_up(self, table: Table, sizes: tuple[int, ...]) -> tuple[Any, Iterator[int]]:
        index, *numbers = table.confirm(*map(value_of, sizes))
        if trace := self._trace:
            entry = trace.call(table.look_up, *sizes)
            trace.guard(f"{entry}[0] == {index}")
            numbers = [trace.symbol(f"{entry}[{i}]", x) for i, x in enumerate(numbers, 1)]
        return table.outcomes[index], iter(numbers)

    # Buffers

    def temporary(self, label: str, shape: Sequence[int], dtype: DataType) -> TensorInfo:
        name = f"_{label}_{len(self._temporaries)}"
        self._temporaries.append(TensorInfo(name, tuple(shape), dense_strides(shape), dtype))
        return self._temporaries[-1]

    def aligned_like(self, tensor: TensorInfo) -> TensorInfo:
        """Return a temporary of the same shape and type, whose rows start on 16 bytes."""
        *rows, columns = tensor.shape
        padded = round_up(columns, ALIGNMENT // byte_size(tensor.dtype))
        return self.temporary("aligned", (*rows, padded), tensor.dtype).columns(0, columns)

    def with_aligned_rows(self, tensor: TensorInfo) -> TensorInfo:
        """Return the tensor, or a copy of it if its rows do not start on 16 bytes."""
        return tensor if tensor.has_aligned_rows() else self.copy(self.aligned_like(tensor), tensor)

    def dense_copy(self, tensor: TensorInfo, dtype: DataType | None = None) -> TensorInfo:
        return self.copy(self.temporary("copy", tensor.shape, dtype or tensor.dtype), tensor)

    def flattened(self, tensor: TensorInfo, dtype: DataType | None = None) -> TensorInfo:
        """Return the elements as a vector of `dtype`, which is a view where that is possible."""
        stride = tensor.merged_stride(0, tensor.rank) if dtype in (None, tensor.dtype) else None
        if stride is None:
            tensor, stride = self.dense_copy(tensor, dtype), 1
        return tensor.view((tensor.numel,), (stride,))

    # Steps

    def copy(self, target: TensorInfo, source: TensorInfo) -> TensorInfo:
        """Copy with broadcasting and conversion, and return the target."""
        return self.elementwise("copy", target, source)

    def fill(self, target: TensorInfo, value: float) -> TensorInfo:
        return self.elementwise("fill", target, value)

    def elementwise(
        self, operation: Any, target: TensorInfo, *sources: TensorInfo | float
    ) -> TensorInfo:
        self._steps.append(Elementwise(operation, target, sources))
        return target

    def launch(
        self,
        choice: Choice,
        arguments: Mapping[str, Any],
        optional: Mapping[str, Any] | None = None,
        overlaps_previous: bool = False,
    ) -> None:
        """Add a launch. The grid, the workspace and the counters come with the choice.

        Args:
            arguments: Tensors and scalars by name. The kernel must take every one that is not None.
                A `workspace` among them lets several launches share one.
            optional: Those that only some of the family's schedules take.
        """
        tensor_names, value_names = argument_names(choice.spec)
        given = {k: x for k, x in (optional or {}).items() if k in tensor_names | value_names}
        given |= {**choice.launch, **arguments}
        if "counters" in tensor_names:
            given["counters"] = COUNTERS
        if "workspace" in tensor_names and "workspace" not in given:
            floats = choice.workspace_floats
            given["workspace"] = (
                self.temporary("workspace", (floats,), DataType.f32) if value_of(floats) else NULL
            )
        kinds = TensorInfo, Null, Counters
        tensors = {k: _in_words(x) for k, x in given.items() if isinstance(x, kinds)}
        values = {k: x for k, x in given.items() if x is not None and k not in tensors}
        self._steps.append(Launch(choice.spec, tensors, values, overlaps_previous))


def _as_decision(choice: Choice) -> Decision:
    numbers = {k: x for k, x in choice.launch.items() if isinstance(x, int)}
    boxes = tuple([(k, x) for k, x in choice.launch.items() if k not in numbers])
    outcome = choice.spec, tuple(numbers), boxes, choice.workspace_floats > 0
    return outcome, (*numbers.values(), choice.workspace_floats)


def _as_choice(outcome: Any, numbers: Iterator[int]) -> Choice:
    """Undo `_as_decision`, taking only this choice's numbers from the iterator."""
    spec, names, boxes, has_workspace = outcome
    launch, floats = {name: next(numbers) for name in names} | dict(boxes), next(numbers)
    return Choice(spec, launch, workspace_floats=floats if has_workspace else 0)


def _in_words(tensor: Any) -> Any:
    """Kernels read a 64-bit index as its low word."""
    if isinstance(tensor, TensorInfo) and tensor.dtype == DataType.s64:
        strides = tuple(2 * stride for stride in tensor.strides)
        return replace(tensor, strides=strides, dtype=DataType.s32, offset=2 * tensor.offset)
    return tensor
