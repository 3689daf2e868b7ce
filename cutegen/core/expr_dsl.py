"""Printing a functor's nodes as CuTe DSL. dsl/functor.j2 puts them in a function."""

import math
from collections import Counter

from cutegen.core.dsl import type_name
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Functor, Node
from cutegen.core.expr_cpp import LEAVES, MATH_FUNCTIONS, OPERATORS

_TYPES = {"bool": "cutlass.Boolean", "int": "Int32", "float": "Float32"}
# The functions of dsl/functor.j2 that call others.
_CALLS = {
    "int_index": ["int_bound"],
    "int_mod": ["int_floordiv"],
    "float_floordiv": ["float_mod", "float_div"],
    "float_sin": ["within_half_turn"],
    "float_cos": ["within_half_turn"],
}


def _literal(node: Node) -> str:
    value = node.value
    if node.type != "float":
        return f"{_TYPES[node.type]}({value})"
    return f"Float32({value!r})" if math.isfinite(value) else f'Float32(float("{value}"))'


class Printed:
    """A functor's statements.

    Attributes:
        row_lines: What the elements of a row share.
        element_lines: What each element computes on the way to `result`.
        helpers: The names of the functions that they call, which the template defines.
    """

    def __init__(self, functor: Functor) -> None:
        self._functor = functor
        self.row_lines: list[str] = []
        self.element_lines: list[str] = []
        self.helpers: set[str] = set()
        self._codes: list[str] = []
        counts: Counter[str] = Counter()
        for node in functor.nodes:
            code = self._expression(node)
            if node.op not in LEAVES:
                name = f"{node.type[0]}{counts[node.type]}"
                counts[node.type] += 1
                (self.row_lines if node.per_row else self.element_lines).append(f"{name} = {code}")
                code = name
            self._codes.append(code)
        self.result = self._codes[-1]

    def _argument(self, parameter: str) -> str:
        return f"problem.{self._functor.argument_name(parameter)}"

    def _expression(self, node: Node) -> str:
        match node.op:
            case "input":
                return str(node.value)
            case "const":
                return _literal(node)
            case "number":
                number = self._argument(node.value)
                return f"({number} != 0)" if node.type == "bool" else number
            case "size":
                return f"{self._argument(node.value[0])}_size{node.value[1]}"
        operands = [self._codes[x] for x in node.operands]
        if node.op == "load":
            return self._load(node, operands)
        return self._operation(node, operands, self._functor.nodes[node.operands[-1]].type)

    def _load(self, node: Node, indices: list[str]) -> str:
        """The indices that a row shares go into an address, which is hoisted."""
        kind, tensor = dict(self._functor.parameters)[node.value], self._argument(node.value)
        own = [dim for dim, x in enumerate(node.operands) if not self._functor.nodes[x].per_row]
        shared = ["0" if dim in own else index for dim, index in enumerate(indices)] or ["0"]
        row = f"{node.value}_row{len(self.row_lines)}"
        self.row_lines.append(f"{row} = row_address({tensor}, {', '.join(shared)})")
        is_unit = [kind.unit_stride and dim == len(indices) - 1 for dim in own]
        steps = [
            f"({indices[dim]}, {1 if unit else f'{tensor}.stride[{dim}]'})"
            for dim, unit in zip(own, is_unit, strict=True)
        ]
        self.helpers |= {"row_address", "load"}
        element = f"load({', '.join([row, type_name(kind.dtype), *steps])})"
        if node.type == "bool":
            return f"{element} != 0"
        # A DSL tensor does not always remember that its elements are unsigned.
        return f"{_TYPES[node.type]}({element}){' & 0xFF' if kind.dtype == DataType.u8 else ''}"

    def _operation(self, node: Node, operands: list[str], operand_type: str) -> str:
        op, first = node.op, operands[0]
        if op == "where":
            return f"select({', '.join(operands)}, {_TYPES[node.type]})"
        if operand_type == "bool" and op not in ("and", "or", "xor"):
            if op == "invert":
                return f"cutlass.not_({first})"
            # The DSL's Boolean is a signed bit, so True would compare as less than False.
            operands, operand_type = [f"select({x}, 1, 0)" for x in operands], "int"
            first = operands[0]
        if op in OPERATORS:
            return f"{first} {OPERATORS[op]} {operands[1]}"
        if op in ("neg", "invert"):
            return f"{'-' if op == 'neg' else '~'}{first}"
        if op == "cast" and (operand_type, node.type) != ("float", "int"):
            return f"{first} != 0" if node.type == "bool" else f"{_TYPES[node.type]}({first})"
        if op in MATH_FUNCTIONS or op == "fast_erf":
            return f"cute.math.{op.removeprefix('fast_')}({', '.join(operands)})"
        name = op if op.startswith("fast_") else f"{operand_type}_{op}"
        self.helpers |= {name, *_CALLS.get(name, ())}
        call = f"{name}({', '.join(operands)})"
        return f"{call} != 0" if node.type == "bool" else call
