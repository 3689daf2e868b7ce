"""Giving types to a traced function's steps, by torch's rules, and choosing how each is computed.

Whatever depends on a score or an accumulator is rounded already, so its divisions and exponentials
use the special function unit (SFU). Whatever depends on positions alone is computed precisely,
because it may be compared or truncated to an index.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any

from cutegen._errors import ArgumentError
from cutegen._numbers import INT32_MAX
from cutegen.core.expr import ACTIVATION, Functor, Hook, Kind, Node, Parameter, Type
from cutegen.core.steps import Function, Origin, Step, located, reachable

_ORDER: tuple[Type, ...] = ("bool", "int", "float")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = ("and", "or", "xor", "invert", "shl", "shr")
_OF_FLOATS = ("exp", "exp2", "log", "log2", "tanh", "erf", "sigmoid", "sqrt", "rsqrt", "sin", "cos")
_ARITHMETIC = ("neg", "abs", "add", "sub", "mul", "floordiv", "mod", "min", "max", "floor", "ceil")
_ON_BOOLS = {"add": "or", "mul": "and", "min": "and", "max": "or"}
_LARGEST_UNROLLED_POWER = 16


def require_form(hook: Hook, inputs: int, definition: Origin | None) -> None:
    if inputs not in hook.forms:
        message = (
            f"{hook.name} has {inputs} positional parameters; it must take "
            f"{' or '.join(hook.forms.values())}, with tensors and numbers as keyword-only ones"
        )
        raise ArgumentError(located(definition, message))


def lower(function: Function, hook: Hook, kinds: Mapping[str, Kind]) -> Functor:
    """Return the functor for arguments of these kinds. An error names the function's line."""
    require_form(hook, function.inputs, function.definition)
    tree = _Tree(hook, kinds)
    places: list[int] = []  # of each step, among the nodes
    origins = function.origins or (None,) * len(function.steps)
    try:
        for step in function.steps:
            places.append(tree.step(step, [places[x] for x in step.operands]))
        result = tree.result(places[-1])
        # As for "silu", the gated form of a function of one value is f(gate) * up.
        if hook is ACTIVATION and function.inputs == 1:
            result = tree.step(Step("mul"), [result, tree.step(Step("input", value=1), [])])
    except ArgumentError as error:
        origin = origins[min(len(places), len(origins) - 1)]
        raise ArgumentError(located(origin, f"in {hook.name}, {error}")) from None
    nodes = tuple(reachable(tree.nodes, result).values())
    used = {x.value for x in nodes if x.op in ("load", "number")}
    used |= {x.value[0] for x in nodes if x.op == "size"}
    return Functor(hook, tuple(Parameter(name, kinds[name]) for name in sorted(used)), nodes)


def as_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class _Tree:
    """Builds the nodes. Its methods take and return their indices."""

    def __init__(self, hook: Hook, kinds: Mapping[str, Kind]) -> None:
        self.nodes: list[Node] = []
        self._hook, self._kinds = hook, kinds
        self._known: dict[str, int] = {}
        self._rounded: set[int] = set()  # the nodes that depend on a float input

    def step(self, step: Step, operands: list[int]) -> int:
        match step.op, operands:
            case "input", []:
                name, type_, per_row = self._hook.inputs[step.value]
                return self._add(Node("input", type_, (), name, per_row))
            case "const", []:
                type_ = next(x for x in _ORDER if x == type(step.value).__name__)
                return self._const(step.value, type_)
            case "load", _:
                return self._load(step.value, operands)
            case "size", []:
                return self._size(*step.value)
            case "cast", [x] if step.value in _ORDER:
                return self._cast(x, step.value)
            case "cast_like", [x, like]:
                return self._cast(x, self._type(like))
            case "where", [condition, *choices]:
                self._require_bool(condition, "the condition of where")
                a, b = self._promoted(choices)
                return self._node("where", self._type(a), condition, a, b)
            case "div", [a, b]:
                return self._divide(self._cast(a, "float"), self._cast(b, "float"))
            case "pow", [base, exponent]:
                return self._power(base, exponent)
            case op, [x] if op in _OF_FLOATS:
                return self._of_float(op, self._cast(x, "float"))
            case op, [_, _] if op in _COMPARISONS:
                return self._node(op, "bool", *self._promoted(operands, "int"))
            case op, _ if op in _BITWISE:
                return self._bitwise(op, operands)
            case op, _ if op in _ARITHMETIC:
                return self._arithmetic(op, self._promoted(operands))
        raise ArgumentError(f"{step.op} is not an operation on {len(operands)} values")

    def result(self, x: int) -> int:
        if self._hook.result == "bool":
            self._require_bool(x, "the result")
        return self._cast(x, self._hook.result)

    def _add(self, node: Node) -> int:
        index = self._known.setdefault(repr(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
            if node[:2] == ("input", "float") or self._rounded.intersection(node.operands):
                self._rounded.add(index)
        return index

    def _node(self, op: str, type_: Type, *operands: int, value: Any = None) -> int:
        for x in (self.nodes[x] for x in operands):
            if x[:2] == ("const", "int") and not -INT32_MAX - 1 <= x.value <= INT32_MAX:
                raise ArgumentError(f"{x.value} does not fit in 32 bits; write it as a float")
        per_row = all(self.nodes[x].per_row for x in operands)
        return self._add(Node(op, type_, operands, value, per_row))

    def _type(self, x: int) -> Type:
        return self.nodes[x].type

    def _constant(self, x: int) -> Any:
        return self.nodes[x].value if self.nodes[x].op == "const" else None

    def _const(self, value: Any, type_: Type = "float") -> int:
        convert: Any = {"bool": bool, "int": int, "float": as_float32}[type_]
        return self._node("const", type_, value=convert(value))

    def _cast(self, x: int, type_: Type) -> int:
        if self._type(x) == type_:
            return x
        if (constant := self._constant(x)) is None:
            return self._node("cast", type_, x)
        if type_ == "int" and not math.isfinite(constant):
            raise ArgumentError(f"{constant} is cast to an integer")
        return self._const(constant, type_)

    def _promoted(self, operands: list[int], least: Type = "bool") -> list[int]:
        type_ = max([least, *map(self._type, operands)], key=_ORDER.index)
        return [self._cast(x, type_) for x in operands]

    def _require_bool(self, x: int, what: str) -> None:
        if self._type(x) != "bool":
            raise ArgumentError(
                f"{what} is of type {self._type(x)}; it must be a bool, such as x != 0"
            )

    def _size(self, name: str, dim: int) -> int:
        rank = self._kinds[name].rank or 0
        if not -rank <= dim < rank:
            raise ArgumentError(f"{name}.shape[{dim}] is read, but {name} has {rank} dimensions")
        return self._node("size", "int", value=(name, dim % rank))

    def _load(self, name: str, indices: list[int]) -> int:
        kind = self._kinds[name]
        if len(indices) != (kind.rank or 0):
            given = "is a number" if kind.rank is None else f"has {kind.rank} dimensions"
            raise ArgumentError(
                f"{name} gets {len(indices)} indices, but it {given}; a load reads one element"
            )
        safe = []
        for dim, x in enumerate(indices):
            if self._type(x) != "int":
                raise ArgumentError(f"{name} has an index of type {self._type(x)}; write x.int()")
            op = "bound" if self._is_natural(x) else "index"
            size = self._size(name, dim)
            safe.append(x if self._is_clamped(x, size) else self._node(op, "int", x, size))
        return self._node("number" if kind.rank is None else "load", kind.type, *safe, value=name)

    def _is_clamped(self, x: int, size: int) -> bool:
        """Whether an index is `clamp(i, 0, size - 1)`, which needs no second clamp."""
        if self.nodes[x].op != "min":
            return False
        low, last = (self.nodes[each] for each in self.nodes[x].operands)
        if (low.op, last.op) != ("max", "sub") or last.operands[0] != size:
            return False
        return bool(self._constant(low.operands[1]) == 0 and self._constant(last.operands[1]) == 1)

    def _is_natural(self, x: int, depth: int = 4) -> bool:
        """Whether an index is known not to count from the end. Its clamp is safe either way."""
        op, _, operands, value, _ = self.nodes[x]
        if op in ("input", "const"):
            # A query's position is negative if there are more queries than keys.
            return bool(value != "q_pos" if op == "input" else value >= 0)
        known = [depth > 0 and self._is_natural(each, depth - 1) for each in operands]
        if op in ("add", "mul", "min", "floordiv", "shr"):
            return all(known)
        if op in ("mod", "where"):
            return all(known[1:])
        return any(known) if op in ("max", "and") else op in ("abs", "size")

    def _bitwise(self, op: str, operands: list[int]) -> int:
        operands = self._promoted(operands, "int" if op in ("shl", "shr") else "bool")
        if (type_ := self._type(operands[0])) == "float":
            raise ArgumentError(
                "&, |, ^, ~ or a shift gets a float; put comparisons in parentheses"
            )
        return self._node(op, type_, *operands)

    def _arithmetic(self, op: str, operands: list[int]) -> int:
        type_, last = self._type(operands[0]), self._constant(operands[-1])
        if type_ == "bool":
            if op not in _ON_BOOLS:
                raise ArgumentError(f"{op} gets only bools; write ~x for `not`, or x.int()")
            op = _ON_BOOLS[op]
        elif type_ == "int" and op in ("floor", "ceil"):
            return operands[0]
        elif type_ == "int" and op in ("floordiv", "mod") and last is not None:
            if last == 0:
                raise ArgumentError("an integer is divided by 0")
            if last > 0 and last.bit_count() == 1:
                op, bits = ("shr", last.bit_length() - 1) if op == "floordiv" else ("and", last - 1)
                operands = [operands[0], self._const(bits, "int")]
        return self._node(op, type_, *operands)

    def _divide(self, a: int, b: int) -> int:
        divisor = self._constant(b)
        if divisor is not None and 1e-30 < abs(divisor) < 1e30:
            if a in self._rounded or abs(math.frexp(divisor)[0]) == 0.5:
                return self._node("mul", "float", a, self._const(1 / divisor))
        elif a in self._rounded and self.nodes[b].per_row:
            return self._node("mul", "float", a, self._node("div", "float", self._const(1), b))
        return self._node("fast_div" if {a, b} & self._rounded else "div", "float", a, b)

    def _power(self, base: int, exponent: int) -> int:
        base, exponent = self._promoted([base, exponent], "int")
        type_, power, radix = self._type(base), self._constant(exponent), self._constant(base)
        if power is not None and abs(power) in range(_LARGEST_UNROLLED_POWER + 1):
            product = base if power else self._const(1, type_)
            for _ in range(int(abs(power)) - 1):
                product = self._node("mul", type_, product, base)
            return (
                product
                if power >= 0
                else self._divide(self._const(1), self._cast(product, "float"))
            )
        if type_ == "int":
            if radix != 2:
                raise ArgumentError("an integer is raised to an integer; make the base a float")
            return self._node("shl", "int", self._const(1, "int"), exponent)
        if power in (0.5, -0.5):
            return self._node("sqrt" if power > 0 else "rsqrt", "float", base)
        if radix == 2:
            return self._of_float("exp2", exponent)
        return self._node("pow", "float", base, exponent)

    def _of_float(self, op: str, x: int) -> int:
        fast = ("exp", "exp2", *(("log", "log2", "tanh") if self._hook.approximate else ("erf",)))
        if x not in self._rounded or op not in fast:
            return self._node(op, "float", x)
        if op == "exp":
            return self._of_float(
                "exp2", self._node("mul", "float", x, self._const(1 / math.log(2)))
            )
        if op == "log":
            return self._node("mul", "float", self._of_float("log2", x), self._const(math.log(2)))
        return self._node(f"fast_{op}", "float", x)
