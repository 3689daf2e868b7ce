"""The only code that launches kernels.

A call is planned once, on symbols (core/symbolic.py), and its plan is compiled into a Python
function that allocates and launches. A selector tests the guards of all such plans of one layer,
and runs the one that holds. So a new token count needs no new plan, and costs little more than a
repeated one.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from cutegen import _settings
from cutegen.core.symbolic import Statement, Trace
from cutegen.jit import kernels
from cutegen.ops import _library as library
from cutegen.ops._plan_source import PlanSource
from cutegen.ops._signature import Signature, plan_call
from cutegen.runtime import green_contexts

Results = tuple[Tensor | None, ...]

_MOST_SELECTORS = 512  # of one op
_MOST_PLANS = (
    96  # of one selector; each may nest its guards one level deeper, and Python allows 100
)


class Executor:
    """Runs one op's calls, whose tensors are plain ones."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        names = [each.name for each in signature.parameters]
        self._first = next(
            i for i, x in enumerate(signature.parameters) if x.is_tensor and not x.is_optional
        )
        self._key: Callable[..., Any] = eval(f"lambda {', '.join(names)}: {_key_source(signature)}")
        self._selectors: dict[Any, _Selector] = {}
        self._generation = kernels.generation
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> Results:
        device = arguments[self._first].get_device()
        stream, largest_cluster = 0, None
        if device >= 0:
            stream = library.current_stream(device)
            largest_cluster = green_contexts.largest_cluster(device, stream)
        key = _settings.current(), largest_cluster, kernels.generation, self._key(*arguments)
        selector = self._selectors.get(key)
        results = selector and selector.run(stream, *arguments)
        if results is None:
            results = self._add_plan(key, device, arguments).run(stream, *arguments)
            assert results is not None, "a plan must pass its own guards"
        return results

    def _add_plan(self, key: Any, device: int, arguments: Sequence[Any]) -> "_Selector":
        settings, largest_cluster, generation, _ = key
        arch = self._signature.named(arguments).get("arch") or settings.arch
        settings = settings._replace(arch=arch, largest_cluster=largest_cluster)
        trace = Trace()
        call = plan_call(
            self._signature, arguments, lambda: kernels.picker(device, settings), trace
        )
        source = PlanSource(call, device)
        with self._lock:
            if generation != self._generation or len(self._selectors) >= _MOST_SELECTORS:
                self._selectors, self._generation = {}, generation
            selector = self._selectors.get(key)
            if selector is None or selector.plans >= _MOST_PLANS:
                selector = _Selector(self._signature, arguments)
            selector.add(trace, source)
            self._selectors[key] = selector
        return selector


def _key_source(signature: Signature) -> str:
    """Return the expression for all that a selector may take for granted. Written out like this, it
    takes half the time of a loop."""
    parts = []
    for parameter in signature.parameters:
        x, is_fixed = parameter.name, parameter.name in signature.fixed
        if parameter.is_tensor:
            geometry = f"{x}.shape, {x}.stride()" if is_fixed else f"{x}.dim()"
            described = f"{geometry}, {x}.dtype, {x}.get_device()"
            parts.append(f"{x} is None or ({described})" if parameter.is_optional else described)
        elif is_fixed or not parameter.is_number:
            parts.append(x)
        elif parameter.is_optional:
            parts.append(f"{x} is None")
    return f"({', '.join(parts)},)"


# Plans that start with the same statements share them. A leaf is the call of a plan's function.
_Tree = dict[Statement, "_Tree"]


class _Selector:
    """The plans of calls with one key. `run` returns None if none of them holds."""

    run: Callable[..., Results | None]

    def __init__(self, signature: Signature, arguments: Sequence[Any]) -> None:
        self.plans = 0
        self._tree: _Tree = {}
        self._namespace: dict[str, Any] = {}
        self._names = [each.name for each in signature.parameters]
        self._head = [f"def select(_stream, {', '.join(self._names)}):"]
        for name, value in signature.named(arguments).items():
            if isinstance(value, Tensor):
                self._unpack(f"{name}.data_ptr()", [f"{name}_address"], "")
                if name not in signature.fixed and (dims := range(value.dim())):
                    self._unpack(f"{name}.shape", [f"{name}_size{i}" for i in dims], ",")
                    self._unpack(f"{name}.stride()", [f"{name}_stride{i}" for i in dims], ",")

    def _unpack(self, expression: str, names: list[str], comma: str) -> None:
        self._head.append(f"    {', '.join(names)}{comma} = {expression}")
        self._names += names

    def add(self, trace: Trace, source: PlanSource) -> None:
        assigned = [statement.target for statement in trace.statements if statement.target]
        used = set(re.findall(r"\w+", "\n".join(source.lines)))
        inputs = ", ".join(x for x in ("_stream", *self._names, *assigned) if x in used)
        name = f"_plan_{self.plans}"
        head = f"def {name}({inputs}):"
        self._namespace[name] = _define(name, [head, *_indented(source.lines)], source.objects)
        self._namespace |= trace.objects
        node = self._tree
        for statement in trace.statements:
            node = node.setdefault(statement, {})
        node.clear()  # two threads may have traced the same plan
        node[Statement(f"{name}({inputs})", target="return")] = {}
        lines = [*self._head, *_indented(_tree_source(self._tree))]
        self.run = _define("select", lines, self._namespace)
        self.plans += 1


def _tree_source(node: _Tree) -> Iterator[str]:
    """Guards that part ways exclude each other, so all but the last nest, and the last goes on."""
    while node:
        *others, (last, following) = node.items()
        for statement, child in others:
            assert statement.target is None, "a plan must not depend on anything but its guards"
            yield f"if {statement.code}:"
            yield from _indented(_tree_source(child))
        if last.target is None:
            yield f"if not ({last.code}): return None"
        else:
            yield (
                f"return {last.code}" if last.target == "return" else f"{last.target} = {last.code}"
            )
        node = following


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _define(name: str, lines: list[str], objects: dict[str, Any]) -> Any:
    namespace = dict(objects)
    exec(compile("\n".join(lines), f"<cutegen {name}>", "exec"), namespace)
    return namespace.pop(name)
