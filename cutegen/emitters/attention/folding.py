"""Folding the factors around a score_mod, which each cost prefill a multiplication per score.

The softmax scale joins whatever factors the function applies to the score first. A last factor on
a tanh joins the softmax's own multiplication. A soft cap then takes as many instructions for each
score as the built-in one.
"""

from dataclasses import replace
from typing import NamedTuple

from cutegen.core.expr import SCORE_MOD, Functor, Hook, Input, Node, Type
from cutegen.core.steps import reachable

_SCALED = replace(SCORE_MOD, inputs=(*SCORE_MOD.inputs, Input("scale", "float", per_row=True)))
_FACTOR = Hook("score_factor", SCORE_MOD.word, (Input("x", "float"),), "float", {})


class FoldedScore(NamedTuple):
    """`score_mod(scale * raw) = abs(factor(1)) * functor(raw)`, where `scale` is a row's input."""

    functor: Functor
    factor: Functor | None  # multiplies its input by a number that all rows share


def fold(score_mod: Functor) -> FoldedScore:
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
            )
    return FoldedScore(tree.functor(_SCALED, score_mod, result), None)


class _Tree:
    """The nodes of a folded function. Its methods take and return their indices."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._raw = self.add(Node("input", "float", (), "score", per_row=False))
        self._factors: dict[int, int] = {}  # for each multiple of the raw score, the row's factor

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def apply(self, op: str, *operands: int, type_: Type = "float") -> int:
        per_row = all(self.nodes[x].per_row for x in operands)
        return self.add(Node(op, type_, operands, per_row=per_row))

    def fold(self, node: Node) -> int:
        if (node.op, node.value) == ("input", "score"):
            return self._multiple(self.add(Node("input", "float", (), "scale")))
        for x, factor in (node.operands, node.operands[::-1]) if node.op == "mul" else ():
            if x in self._factors and self.nodes[factor].per_row:
                return self._multiple(self.apply("mul", self._factors[x], factor))
        return self.add(node)

    def _multiple(self, factor: int) -> int:
        product = self.apply("mul", self._raw, factor)
        self._factors[product] = factor
        return product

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
        return Functor(hook, original.parameters, tuple(reachable(self.nodes, result).values()))
