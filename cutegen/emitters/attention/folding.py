"""Moving a score_mod's work from each score to its row.

The softmax scale joins whatever factors the function applies to the score first. A last factor on
a tanh joins the softmax's own multiplication. A soft cap then takes one multiplication and one tanh
for each score.

A key's position is its thread's first key plus a constant column. So a distance such as ALiBi's is
converted to a float once for the row, and each score only subtracts its column.
"""

from dataclasses import replace
from typing import NamedTuple

from cutegen.core.expr import SCORE_MOD, Functor, Hook, Input, Node, Type
from cutegen.core.steps import reachable

_SCALED = replace(
    SCORE_MOD,
    inputs=(
        *(x for x in SCORE_MOD.inputs if x.name != "kv_pos"),
        Input("scale", "float", per_row=True),
        Input("first_key", "int", per_row=True),
        Input("column", "int"),
    ),
)
_FACTOR = Hook("score_factor", SCORE_MOD.word, (Input("x", "float"),), "float", {})


class FoldedScore(NamedTuple):
    """`score_mod(scale * raw) = abs(factor(1)) * functor(raw)`, where `scale` is a row's input."""

    functor: Functor
    factor: Functor | None  # multiplies its input by a number that all rows share
    is_moderate: bool  # no result is huge, so the softmax's FMA may multiply it by log2(e)


def fold(score_mod: Functor, is_moderate: bool = False) -> FoldedScore:
    """Fold a functor. It `is_moderate` if it never hides a key by giving it a huge score."""
    tree = _Tree()
    places: list[int] = []  # of each of the function's nodes, in the tree
    for node in score_mod.nodes:
        places.append(tree.fold(node._replace(operands=tuple(places[x] for x in node.operands))))
    result, last = places[-1], tree.nodes[places[-1]]
    # Only a bounded value may leave its factor to the softmax, whose FMA rounds no product.
    for bounded, factor in (last.operands, last.operands[::-1]) if last.op == "mul" else ():
        if tree.is_tanh_of_score(bounded) and tree.is_shared(factor):
            x = tree.add(Node("input", "float", (), "x", per_row=False))
            return FoldedScore(
                tree.functor(_SCALED, score_mod, tree.with_sign_of(factor, bounded)),
                tree.functor(_FACTOR, score_mod, tree.apply("mul", x, factor)),
                is_moderate=True,
            )
    return FoldedScore(tree.functor(_SCALED, score_mod, result), None, is_moderate)


class _Tree:
    """The nodes of a folded function. Its methods take and return their indices."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._raw = self.add(Node("input", "float", (), "score", per_row=False))
        self._factors: dict[int, int] = {}  # for each multiple of the raw score, the row's factor
        self._first_key = self.add(Node("input", "int", (), "first_key"))
        self._column = self.add(Node("input", "int", (), "column", per_row=False))
        self._key = self.apply("add", self._first_key, self._column, type_="int")

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def apply(self, op: str, *operands: int, type_: Type = "float") -> int:
        per_row = all(self.nodes[x].per_row for x in operands)
        return self.add(Node(op, type_, operands, per_row=per_row))

    def fold(self, node: Node) -> int:
        if (node.op, node.value) == ("input", "score"):
            return self._multiple(self.add(Node("input", "float", (), "scale")))
        if (node.op, node.value) == ("input", "kv_pos"):
            return self._key
        if node.op == "cast" and node.type == "float" and self._is_distance(node.operands[0]):
            return self._float_distance(self.nodes[node.operands[0]].operands)
        for x, factor in (node.operands, node.operands[::-1]) if node.op == "mul" else ():
            if x in self._factors and self.nodes[factor].per_row:
                return self._multiple(self.apply("mul", self._factors[x], factor))
        if node.op in ("add", "sub") and self._is_biased(*node.operands):
            # The bias takes the FMA, so the score's own multiplication runs while a slope loads.
            a, b = self.nodes[node.operands[1]].operands
            signed = self.apply("neg", a) if node.op == "sub" else a
            return self.apply("fma", signed, b, node.operands[0])
        return self.add(node)

    def _is_biased(self, score: int, bias: int) -> bool:
        product = self.nodes[bias]
        return score in self._factors and product.op == "mul" and not product.per_row

    def _multiple(self, factor: int) -> int:
        product = self.apply("mul", self._raw, factor)
        self._factors[product] = factor
        return product

    def _is_distance(self, x: int) -> bool:
        """Whether a node is a row's value minus the key's position, or the reverse."""
        node = self.nodes[x]
        others = [each for each in node.operands if each != self._key]
        return node.op == "sub" and len(others) == 1 and self.nodes[others[0]].per_row

    def _float_distance(self, operands: tuple[int, ...]) -> int:
        """Return the difference as a float. It is exact below 2^24, as the conversion itself is."""
        to_first = (self._first_key if x == self._key else x for x in operands)
        first = self.apply("cast", self.apply("sub", *to_first, type_="int"))
        op = "add" if operands[0] == self._key else "sub"
        return self.apply(op, first, self.apply("cast", self._column))

    def is_tanh_of_score(self, x: int) -> bool:
        return self.nodes[x].op == "fast_tanh" and self.nodes[x].operands[0] in self._factors

    def is_shared(self, x: int) -> bool:
        return all(node.op != "input" for node in reachable(self.nodes, x).values())

    def with_sign_of(self, factor: int, tanh: int) -> int:
        """Return `sign(factor) * tanh`. The tanh is odd, so its argument can take the sign."""
        if self.nodes[factor].op == "const" and self.nodes[factor].value >= 0:
            return tanh
        inner, zero = self._factors[self.nodes[tanh].operands[0]], Node("const", "float", (), 0.0)
        is_negative = self.apply("lt", factor, self.add(zero), type_="bool")
        signed = self.apply("where", is_negative, self.apply("neg", inner), inner)
        return self.apply("fast_tanh", self._multiple(signed))

    def functor(self, hook: Hook, original: Functor, result: int) -> Functor:
        """Return the functor of one node, which has all the original's parameters."""
        return replace(original, hook=hook, nodes=tuple(reachable(self.nodes, result).values()))
