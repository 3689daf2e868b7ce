"""The built-in soft cap and ALiBi, as functions that attention kernels take as a score_mod."""

from dataclasses import replace
from functools import cache
from typing import Any

from cutegen.core import tracer
from cutegen.core.dtypes import DataType
from cutegen.core.expr import SCORE_MOD, Functor, Kind, Node, Parameter
from cutegen.core.steps import reachable


def _soft_cap(score: Any, batch: Any, head: Any, q_pos: Any, kv_pos: Any, *, softcap: Any) -> Any:
    return softcap * (score / softcap).tanh()


def _alibi(score: Any, batch: Any, head: Any, q_pos: Any, kv_pos: Any, *, slopes: Any) -> Any:
    return score - slopes[batch, head] * (q_pos - kv_pos).float().abs()


@cache
def chained(softcap: bool, alibi: bool, score_mod: Functor | None) -> Functor | None:
    """Return one functor for the soft cap, then ALiBi, then the caller's function."""
    if score_mod and (softcap or alibi):
        score_mod = replace(score_mod, stages=("the caller's score_mod",))
    if alibi:
        slopes = Kind(DataType.f32, rank=2)
        score_mod = _before(tracer.functor(_alibi, SCORE_MOD, slopes=slopes), score_mod, "ALiBi")
    if softcap:
        built_in = tracer.functor(_soft_cap, SCORE_MOD, softcap=Kind(DataType.f32))
        score_mod = _before(built_in, score_mod, "the soft cap")
    return score_mod


def _before(built_in: Functor, later: Functor | None, about: str) -> Functor:
    """Return the functor that gives a built-in function's result to `later` as its score."""
    ((argument, kind),), name = built_in.parameters, built_in.parameters[0].name
    while later and name in dict(later.parameters):  # the caller's function has the same name
        name += "0"
    nodes = [_on_kernel_argument(node, built_in, name) for node in built_in.nodes]
    places = [len(nodes) - 1]  # of the built-in result, and then of each of the later nodes
    for node in later.nodes if later else ():
        nodes.append(node._replace(operands=tuple(places[1 + x] for x in node.operands)))
        places.append(places[0] if (node.op, node.value) == ("input", "score") else len(nodes) - 1)
    later = later or Functor(SCORE_MOD, (), ())
    return replace(
        later,
        parameters=(Parameter(name, kind), *later.parameters),
        nodes=tuple(reachable(nodes, places[-1]).values()),
        kernel_arguments={name: argument, **later.kernel_arguments},
        stages=(about, *later.stages),
    )


def _on_kernel_argument(node: Node, functor: Functor, name: str) -> Node:
    """Rename a node's parameter, and drop a load's clamps, since the op has checked its shape."""
    if node.op not in ("number", "load"):
        return node
    indices = tuple(functor.nodes[clamp].operands[0] for clamp in node.operands)
    return node._replace(value=name, operands=indices)
