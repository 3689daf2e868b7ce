"""What an op declares, and how a call of it becomes a plan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen.core.dtypes import DataType
from cutegen.core.picker import Picker
from cutegen.core.plan import Plan, Planner
from cutegen.core.symbolic import Trace
from cutegen.core.tensors import TensorInfo, dense_strides
from cutegen.ops import _checks as check

DATA_TYPES = {
    **check.FLOATS,
    **check.TYPES_8_BIT,
    torch.float4_e2m1fn_x2: DataType.e2m1,
    torch.uint8: DataType.u8,
    torch.bool: DataType.u8,
    torch.int32: DataType.s32,
    torch.int64: DataType.s64,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DATA_TYPES.items() if theirs != torch.bool}


class Parameter(NamedTuple):
    """One argument of a torch schema."""

    text: str  # as the schema spells it

    @property
    def type(self) -> str:
        return self.text.split()[0]

    @property
    def name(self) -> str:
        return self.text.split()[1].partition("=")[0]

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor") and not self.type.endswith("[]")

    @property
    def is_number(self) -> bool:
        return self.type.rstrip("?") in ("int", "SymInt", "float")

    @property
    def is_optional(self) -> bool:
        return self.type.endswith("?")

    @property
    def is_written(self) -> bool:
        return "!" in self.type


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # by default it is contiguous


Outputs = Mapping[str, Output | None]  # None for an output that the call did not ask for


@dataclass(frozen=True, eq=False)
class Signature:
    """All that it takes to plan an op's calls.

    Args:
        parameters: The call's arguments in their order. `out`, if there is one, comes first.
        check: Takes the arguments as attributes, raises for bad ones, and returns the outputs. It
            must accept symbolic sizes, both torch's and those of `core.symbolic`.
        plan: Takes a planner, and then the outputs and the arguments by name, in core's types.
        fixed: Tensors whose shapes and strides, and numbers whose values, are the same for all
            calls of a layer. They key the op's plans. All other numbers are bound at the call.
        unplanned: Arguments that only decide the outputs or the target. `plan` does not get them.
        as_public: Renames the arguments that the public function calls otherwise, for messages.
    """

    parameters: tuple[Parameter, ...]
    check: Callable[[Any], Outputs]
    plan: Callable[..., None]
    fixed: frozenset[str]
    unplanned: frozenset[str]
    as_public: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    @property
    def first_input(self) -> int:
        """The index of the first tensor that every call has."""
        return next(i for i, x in enumerate(self.parameters) if x.is_tensor and not x.is_optional)

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {each.name: x for each, x in zip(self.parameters, arguments, strict=True)}

    def check_devices(self, arguments: Sequence[Any], tracing: bool = False) -> None:
        named = self.named(arguments)
        check.one_gpu(self.as_public(named) if self.as_public else named, tracing)

    def checked(self, arguments: Sequence[Any]) -> Outputs:
        """Check all but the tensors' devices, and return the outputs."""
        return self.check(SimpleNamespace(**self.named(arguments)))


class PlannedCall(NamedTuple):
    plan: Plan
    tensors: Mapping[str, TensorInfo]  # the arguments and the outputs
    outputs: Mapping[str, torch.dtype | None]  # in their order; None for one that is not wanted


def plan_call(
    signature: Signature,
    arguments: Sequence[Any],
    picker: Callable[[], Picker],
    trace: Trace | None = None,
    *,
    runs: bool = True,
) -> PlannedCall:
    """Check a call and plan it. Unless the plan `runs`, tensors on any device will do."""
    named = signature.named(arguments)
    values = dict(named)
    for parameter in signature.parameters:
        name = parameter.name
        if trace and named[name] is not None and name not in signature.fixed:
            if parameter.is_tensor:
                values[name] = _TracedTensor(trace, name, named[name])
            elif parameter.is_number:
                values[name] = trace.symbol(name, named[name])
    outputs = signature.check(SimpleNamespace(**values))
    if runs:
        signature.check_devices(arguments)

    planned: dict[str, Any] = {}
    for parameter in signature.parameters:
        name, value = parameter.name, values[parameter.name]
        if parameter.is_tensor and value is not None:
            if parameter.is_written:
                check.writable(name, value)
            address = named[name].data_ptr() if runs else _stand_in_address(named[name], arguments)
            if trace:
                address = trace.symbol(f"{name}_address", address)
            dtype = DATA_TYPES[value.dtype]
            planned[name] = TensorInfo(name, tuple(value.shape), value.stride(), dtype, 0, address)
        elif name not in signature.unplanned:
            planned[name] = DATA_TYPES[value] if isinstance(value, torch.dtype) else value
    for name, output in outputs.items():
        if planned.get(name) is None:
            planned[name] = output and _new_tensor(name, output)
    planner = Planner(picker(), trace)
    signature.plan(planner, **planned)
    tensors = {name: x for name, x in planned.items() if isinstance(x, TensorInfo)}
    return PlannedCall(planner.finish(), tensors, {k: x and x.dtype for k, x in outputs.items()})


def _new_tensor(name: str, output: Output) -> TensorInfo:
    shape = tuple(output.shape)
    return TensorInfo(name, shape, output.strides or dense_strides(shape), DATA_TYPES[output.dtype])


def _stand_in_address(tensor: Tensor, arguments: Sequence[Any]) -> int:
    """Return an address with the alignment and the overlaps that the tensor would have on a GPU."""
    storage = tensor.untyped_storage()
    shares = (isinstance(x, Tensor) and x.untyped_storage() is storage for x in arguments)
    first = next(index for index, found in enumerate(shares) if found)
    return (first + 1 << 48) + int(tensor.storage_offset()) * tensor.element_size()


class _TracedTensor:
    """Stands in for a tensor in an op's checks, with symbols for its sizes and strides."""

    def __init__(self, trace: Trace, name: str, tensor: Tensor) -> None:
        self.dtype = tensor.dtype
        self.shape = tuple(trace.symbol(f"{name}_size{i}", x) for i, x in enumerate(tensor.shape))
        self._strides = tuple(
            trace.symbol(f"{name}_stride{i}", x) for i, x in enumerate(tensor.stride())
        )

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self._strides
