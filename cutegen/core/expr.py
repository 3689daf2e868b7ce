"""A user's function as a typed expression tree, which is a field of a spec.

core/tracer.py records a function's steps, and core/lowering.py gives them types once the kinds of
its arguments are known. The result is a `Functor`, which core/expr_cpp.py prints as C++.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import FLOATS, DataType
from cutegen.core.expr_cpp import Printed
from cutegen.core.tensors import TensorInfo, check_addressable

Type = Literal["bool", "int", "float"]  # int is int32, and float is fp32


class Input(NamedTuple):
    name: str
    type: Type
    per_row: bool = False


@dataclass(frozen=True)
class Hook:
    """A place in a kernel that takes a user's function."""

    name: str  # the op's keyword
    word: str  # starts its kernel arguments' names, and its word in a kernel's name
    inputs: tuple[Input, ...]
    result: Type
    forms: Mapping[int, str]  # the positional parameters that a function may have, by their count
    approximate: bool = False  # whether tanh and log of the float input may be the SFU's

    def __hash__(self) -> int:
        return hash(self.name)


_POSITION = (
    *(Input(name, "int", per_row=True) for name in ("batch", "head", "q_pos")),
    Input("kv_pos", "int"),
)
SCORE_MOD = Hook(
    "score_mod",
    "score",
    (Input("score", "float"), *_POSITION),
    "float",
    {5: "(score, batch, head, q_pos, kv_pos)"},
    approximate=True,
)
MASK_MOD = Hook("mask_mod", "mask", _POSITION, "bool", {4: "(batch, head, q_pos, kv_pos)"})
EPILOGUE = Hook(
    "epilogue",
    "epilogue",
    (Input("value", "float"), Input("m", "int", per_row=True), Input("n", "int")),
    "float",
    {1: "(value)", 3: "(value, row, column)"},
)
ACTIVATION = Hook(
    "activation",
    "activation",
    (Input("x", "float"), Input("up", "float")),
    "float",
    {1: "(x)", 2: "(gate, up)"},
)


_WORD = re.compile(r"_(score|mask|epilogue|(gated)?activation)[0-9a-f]{12}(_|$)")


def has_function(kernel: str) -> bool:
    """Whether a kernel's name has a function's digest, from which no spec can be made."""
    return _WORD.search(kernel) is not None


class Kind(NamedTuple):
    """All that a kernel's source knows of an argument: a tensor, or with no rank a number."""

    dtype: DataType
    rank: int | None = None
    is_bool: bool = False
    unit_stride: bool = False  # the last dimension is contiguous

    @property
    def type(self) -> Type:
        return "bool" if self.is_bool else "float" if self.dtype in FLOATS.values() else "int"


class Parameter(NamedTuple):
    name: str
    kind: Kind


class Node(NamedTuple):
    """One operation. All casts are explicit, so the operands of arithmetic have one type."""

    op: str
    type: Type
    operands: tuple[int, ...] = ()  # the indices of earlier nodes
    value: Any = None  # a constant, the name of an input or a parameter, or (parameter, dimension)
    per_row: bool = True  # it depends on no input that differs within a row


@dataclass(frozen=True, eq=False, repr=False)
class Functor:
    """A function for one hook and for arguments of given kinds."""

    hook: Hook
    parameters: tuple[Parameter, ...]  # only those that the result depends on
    nodes: tuple[Node, ...]  # the last is the result
    # A functor may start with built-in functions. Their parameters are arguments that the kernel
    # has under these names, and their tensors need no sizes.
    kernel_arguments: Mapping[str, str] = field(default_factory=dict)
    stages: tuple[str, ...] = ()  # what a generated comment calls each function of such a chain

    @cached_property
    def word(self) -> str:
        """The word in a kernel's name, with a digest of all that decides the functor's source."""
        kinds = [(name, kind.dtype.name, *kind[1:]) for name, kind in self.parameters]
        text = repr((self.hook.name, self.hook.inputs, kinds, [node[:4] for node in self.nodes]))
        return self.hook.word + hashlib.sha256(text.encode()).hexdigest()[:12]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Functor) and self.word == other.word

    def __hash__(self) -> int:
        return hash(self.word)

    def __repr__(self) -> str:
        return self.word

    @cached_property
    def cpp(self) -> Printed:
        return Printed(self)

    def uses(self, name: str) -> bool:
        """Whether the result depends on the input of this name."""
        return any(node.op == "input" and node.value == name for node in self.nodes)

    def reads_own_element(self, parameter: str) -> bool:
        """Whether an epilogue reads this tensor only at the row and the column of its result."""
        nodes = self.nodes

        def is_own(load: Node) -> bool:
            indices = [nodes[nodes[x].operands[0]] for x in load.operands]
            return [(x.op, x.value) for x in indices] == [("input", "m"), ("input", "n")]

        return all(is_own(node) for node in nodes if (node.op, node.value) == ("load", parameter))

    def argument_name(self, parameter: str) -> str:
        return self.kernel_arguments.get(parameter, f"{self.hook.word}_arg_{parameter}")

    def sized_dims(self, parameter: str) -> range:
        """The dimensions of a parameter whose sizes follow it among the kernel's arguments."""
        rank = dict(self.parameters)[parameter].rank or 0
        return range(0 if parameter in self.kernel_arguments else rank)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """The kernel arguments that carry the parameters. A tensor is followed by its sizes."""
        found: list[Argument] = []
        for parameter, kind in self.parameters:
            name, about = self.argument_name(parameter), f"the {self.hook.name}'s {parameter}"
            if kind.rank is None:
                found.append((Float32 if kind.type == "float" else Int32)(name, about))
                continue
            found.append(Strided(name, kind.dtype, max(kind.rank, 1), about))
            found += [
                Int32(f"{name}_size{dim}", f"{parameter}.shape[{dim}]")
                for dim in self.sized_dims(parameter)
            ]
        return tuple(found)


@dataclass(frozen=True, eq=False)
class Bound:
    """A functor with one call's tensors and numbers, as a plan gets it."""

    functor: Functor
    values: Mapping[str, Any]  # by parameter

    @property
    def tensors(self) -> list[TensorInfo]:
        return [x for x in self.values.values() if isinstance(x, TensorInfo)]

    def hazards(self, out: TensorInfo) -> list[TensorInfo]:
        """Return the tensors that an epilogue's `out` must not overlap.

        A tensor may be `out` itself if each element of it is read only for its own result.
        """
        return [
            x
            for name, x in self.values.items()
            if isinstance(x, TensorInfo)
            and not (
                self.functor.reads_own_element(name)
                and x.element_bytes == out.element_bytes
                and x.rank == out.rank
                and x.is_same_view(out)
            )
        ]

    def arguments(self) -> dict[str, Any]:
        """Return the values of `functor.arguments`, for a launch."""
        found: dict[str, Any] = {}
        for parameter, kind in self.functor.parameters:
            name, value = self.functor.argument_name(parameter), self.values[parameter]
            about = f"{self.functor.hook.name}'s argument {parameter}"
            if kind.rank is None:
                if kind.type == "int" and not -INT32_MAX - 1 <= value <= INT32_MAX:
                    raise ArgumentError(f"{about} is {value}, which does not fit in 32 bits")
                found[name] = int(value) if kind.is_bool else value
                continue
            if not all(size > 0 for size in value.shape):
                raise ArgumentError(
                    f"{about} has shape {list(value.shape)}; it must have an element to load"
                )
            check_addressable(about, value.shape)
            found[name] = value.unsqueezed(max(kind.rank, 1))
            found |= {f"{name}_size{dim}": size for dim, size in enumerate(value.shape)}
        return found
