"""Printing a functor's nodes as C++ expressions. common/functor.j2 puts them in a struct."""

from __future__ import annotations

import math
import struct
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from cutegen.core.dtypes import cpp_name

if TYPE_CHECKING:
    from cutegen.core.expr import Functor, Node

# The DSL's printer shares these three tables.
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}
MATH_FUNCTIONS = (
    "exp", "exp2", "log", "log2", "tanh", "erf", "sqrt", "rsqrt", "floor", "ceil", "pow", "fma",
)  # fmt: skip
LEAVES = ("input", "const", "number", "size")
_LONGEST_INLINED = 48  # characters


class Variable(NamedTuple):
    type: str
    name: str
    code: str


class Member(NamedTuple):
    type: str
    name: str


def _literal(node: Node) -> str:
    value = node.value
    if node.type != "float":
        return "(-2147483647 - 1)" if value == -(2**31) else str(value).lower()
    if not math.isfinite(value):
        return "scalar::nan()" if math.isnan(value) else f"{'-' if value < 0 else ''}scalar::inf()"
    shortest = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    bits = struct.pack("f", value)
    return (
        f"{next((x for x in shortest if abs(x) < 3.4e38 and struct.pack('f', x) == bits), value)}f"
    )


def _grouped(code: str) -> str:
    """Put an expression in parentheses unless it is a name, a call or a positive number."""
    depth = 0
    for character in code:
        depth += (character in "([") - (character in ")]")
        if character == " " and not depth:
            return f"({code})"
    return f"({code})" if code.startswith("-") else code


class Printed:
    """A functor's parts.

    Attributes:
        members: One for each of the kernel's arguments, in their order.
        row_locals: What `row()` computes on the way to `hoisted`.
        hoisted: The members of `Row`, which the elements of a row share.
        element_locals: What `operator()` computes on the way to `result`.
    """

    def __init__(self, functor: Functor) -> None:
        self._nodes, self._kinds = functor.nodes, dict(functor.parameters)
        self.members = [
            x for name in self._kinds for x in self._members(name, functor.sized_dims(name))
        ]
        self.row_locals: list[Variable] = []
        self.hoisted: list[Variable] = []
        self.element_locals: list[Variable] = []
        self._codes: list[str] = []
        self._counts: Counter[str] = Counter()
        uses = Counter(x for node in self._nodes for x in node.operands)
        for index, node in enumerate(self._nodes):
            code = self._expression(node)
            is_named = node.op == "load" or uses[index] > 1 or len(code) > _LONGEST_INLINED
            if is_named and node.op not in LEAVES and uses[index]:
                variables = self.row_locals if node.per_row else self.element_locals
                variables.append(Variable(node.type, self._new_name(node), code))
                code = variables[-1].name
            self._codes.append(code)
        self.result = self._operand(len(self._nodes) - 1, per_row=False)

    def _members(self, name: str, sized_dims: range) -> list[Member]:
        kind = self._kinds[name]
        if kind.rank is None:
            return [Member("float" if kind.type == "float" else "int", f"{name}_")]
        tensor = Member(f"Strided<const {cpp_name(kind.dtype)}, {max(kind.rank, 1)}>", f"{name}_")
        return [tensor, *(Member("int", f"{name}_size{dim}_") for dim in sized_dims)]

    def _new_name(self, node: Node, suffix: str = "") -> str:
        stem = f"{node.value}_{suffix or 'value'}" if node.op == "load" else node.type[0]
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def _operand(self, index: int, per_row: bool) -> str:
        """Return a node's code. An element takes what its row has computed from `Row`."""
        node, code = self._nodes[index], self._codes[index]
        if per_row or not node.per_row or node.op in ("const", "number", "size"):
            return code
        name = code if code.isidentifier() else ""
        return self._hoist(node.type, code, name, node)

    def _hoist(self, type_: str, code: str, name: str, node: Node, suffix: str = "") -> str:
        found = next((x for x in self.hoisted if x.code == code), None)
        if found is None:
            found = Variable(type_, name or self._new_name(node, suffix), code)
            self.hoisted.append(found)
        return f"row.{found.name}"

    def _expression(self, node: Node) -> str:
        match node.op:
            case "input":
                return str(node.value)
            case "const":
                return _literal(node)
            case "number":
                return f"{node.value}_ != 0" if node.type == "bool" else f"{node.value}_"
            case "size":
                return f"{node.value[0]}_size{node.value[1]}_"
            case "load":
                return self._load(node)
        operands = [self._operand(x, node.per_row) for x in node.operands]
        first, *others = map(_grouped, operands)
        if node.op in OPERATORS:
            return f"{first} {OPERATORS[node.op]} {others[0]}"
        match node.op:
            case "cast":
                return f"{node.type}({operands[0]})"
            case "neg":
                return f"-{first}"
            case "invert":
                return f"{'!' if node.type == 'bool' else '~'}{first}"
            case "where":
                return f"{first} ? {others[0]} : {others[1]}"
        function = f"{node.op}f" if node.op in MATH_FUNCTIONS else f"scalar::{node.op}"
        return f"{function}({', '.join(operands)})"

    def _load(self, node: Node) -> str:
        """The indices that a row shares go into a pointer, which is hoisted."""
        kind, tensor = self._kinds[node.value], f"{node.value}_"
        shared: list[str] = []
        own: list[str] = []
        for dim, x in enumerate(node.operands):
            term = self._codes[x]
            if not (kind.unit_stride and dim == len(node.operands) - 1):
                term = f"{_grouped(term)} * {tensor}.stride[{dim}]"
            (shared if self._nodes[x].per_row and not node.per_row else own).append(term)
        pointer = " + ".join([f"{tensor}.data", *shared])
        if shared:
            pointer = f"scalar::settled({pointer})"
            pointer = self._hoist(f"const {cpp_name(kind.dtype)}*", pointer, "", node, "row")
        return f"{node.type}({pointer}[{' + '.join(own) or 0}])"
