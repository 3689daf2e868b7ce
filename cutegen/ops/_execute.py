"""The only code that launches kernels.

A call is planned once, on symbols (core/symbolic.py), and its plan is compiled into a Python
function that allocates and launches. A selector tests the guards of all such plans of one layer,
and runs the one that holds. So a new token count needs no new plan, and costs little more than a
repeated one.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver as cu
from torch import Tensor

from cutegen import _settings
from cutegen.core.symbolic import Statement, Trace
from cutegen.jit import kernels
from cutegen.ops import _library as library
from cutegen.ops._plan_source import PlanSource
from cutegen.ops._signature import Signature, plan_call
from cutegen.runtime import driver, green_contexts

Results = tuple[Tensor | None, ...]

_MOST_SELECTORS = 512  # of one op
_MOST_PLANS = 96  # of one selector; each may nest its guards deeper, and Python allows 100 levels
_KEY_OBJECTS = {
    "_settings": _settings,
    "_kernels": kernels,
    "_library": library,
    "_green_contexts": green_contexts,
    "_current_context": cu.cuCtxGetCurrent,
    "_primary_context": cache(lambda device: int(driver.primary_context(device))),
    "_is_grad_enabled": torch.is_grad_enabled,
}


class Executor:
    """Runs one op's calls on the memory of their tensors."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._locate: Callable[[Sequence[Any]], tuple[int, int, Any]] = define(
            "locate", _key_source(signature), _KEY_OBJECTS
        )
        self._selectors: dict[Any, list[Selector]] = {}
        self._selector_count, self._generation = 0, kernels.generation
        self._lock = threading.RLock()

    def run(self, arguments: Sequence[Any]) -> Results:
        results = self.run_known(arguments)
        return self.plan_and_run(arguments) if results is None else results

    def run_known(self, arguments: Sequence[Any]) -> Results | None:
        """Run the call if one of the plans so far holds for it. The arguments may be anything."""
        try:
            stream, context, key = self._locate(arguments)
        except (AttributeError, TypeError, RuntimeError):  # the op's checks name what is no tensor
            return None
        for selector in self._selectors.get(key, ()):
            if (results := selector.run(stream, context, arguments)) is not None:
                return results
        return None

    def plan_and_run(self, arguments: Sequence[Any]) -> Results:
        stream, context, key = self._locate(arguments)
        settings, largest_cluster, generation, *_ = key
        arch = self.signature.named(arguments).get("arch") or settings.arch
        settings = settings._replace(arch=arch, largest_cluster=largest_cluster)
        device, trace = arguments[self.signature.first_input].get_device(), Trace()
        call = plan_call(self.signature, arguments, lambda: kernels.picker(device, settings), trace)
        source = PlanSource(call, device)
        with self._lock:
            if generation != self._generation or self._selector_count >= _MOST_SELECTORS:
                self._selectors, self._selector_count, self._generation = {}, 0, generation
            selectors = self._selectors.setdefault(key, [])
            selector = next((x for x in selectors if x.has_room_for(arguments)), None)
            if is_new := selector is None:
                selector = Selector(self.signature, arguments)
            selector.add(trace, source.lines, source.objects)
            if is_new:
                selectors.append(selector)
                self._selector_count += 1
        results = selector.run(stream, context, arguments)
        assert results is not None, "a plan must pass its own guards"
        return results


def _key_source(signature: Signature) -> list[str]:
    """Return a function that gives a call's stream, its CUDA context and the key of its selectors.

    Written out like this, it takes half the time of a loop.
    """
    names = [each.name for each in signature.parameters]
    key = ["_settings.current()", "_cluster", "_kernels.generation", "_is_grad_enabled()"]
    return [
        "def locate(_arguments):",
        f"    {', '.join(names)}, = _arguments",
        f"    _device = {names[signature.first_input]}.get_device()",
        "    _stream, _context, _cluster = 0, 0, None",
        "    if _device >= 0:",
        "        _stream = _library.current_stream(_device)",
        "        _context = int(_current_context()[1])",
        "        if _stream or _context != _primary_context(_device):  # it may be a green one",
        "            _cluster = _green_contexts.largest_cluster(_device, _stream)",
        f"    return _stream, _context, ({', '.join([*key, *key_terms(signature)])})",
    ]


def key_terms(signature: Signature) -> list[str]:
    """Return an expression for all that a selector takes for granted about a call's arguments.

    The last is one weight's shape, which keeps the selectors with one key few.
    """
    terms, weights = [], []
    for x in signature.parameters:
        if not x.is_tensor and (x.name in signature.fixed or not x.is_number):
            terms.append(x.name)
        elif x.is_optional:
            terms.append(f"{x.name} is None")
        elif x.name in signature.fixed:
            weights.append(f"{x.name}.shape")
    return [*terms, *weights[:1]]


# Plans that start with the same statements share them. A leaf is the call of a plan's function.
_Tree = dict[Statement, "_Tree"]


class Selector:
    """The plans of calls with one key and like tensors. `run` returns None if no plan holds."""

    run: Callable[..., Results | None]

    def __init__(
        self, signature: Signature, arguments: Sequence[Any], address: str = "{0}.data_ptr()"
    ) -> None:
        """`address` is the expression for a tensor's address, with {0} for the tensor."""
        self.plans = 0
        self._tree: _Tree = {}
        self._signature, self._names = signature, [each.name for each in signature.parameters]
        tensors = {k: x for k, x in signature.named(arguments).items() if isinstance(x, Tensor)}
        self._guards = {
            k: library.tensor_guard(x, k in signature.fixed) for k, x in tensors.items()
        }
        self._namespace: dict[str, Any] = {f"_is_like_{k}": x for k, x in self._guards.items()}
        self._head = ["def select(_stream, _context, _arguments):"]
        self._head.append(f"    {', '.join(self._names)}, = _arguments")
        self._head += [f"    if not _is_like_{name}({name}): return None" for name in tensors]
        for name, tensor in tensors.items():
            self._unpack(address.format(name), [f"{name}_address"], "")
            if name not in signature.fixed and (dims := range(tensor.dim())):
                self._unpack(f"{name}.shape", [f"{name}_size{i}" for i in dims], ",")
                self._unpack(f"{name}.stride()", [f"{name}_stride{i}" for i in dims], ",")

    def has_room_for(self, arguments: Sequence[Any]) -> bool:
        named = self._signature.named(arguments)
        is_like = all(guard(named[name]) for name, guard in self._guards.items())
        return is_like and self.plans < _MOST_PLANS

    def _unpack(self, expression: str, names: list[str], comma: str) -> None:
        self._head.append(f"    {', '.join(names)}{comma} = {expression}")
        self._names += names

    def add(self, trace: Trace, body: list[str], objects: dict[str, Any]) -> None:
        """Add the function that runs when the trace's guards hold. `body` refers to `objects`."""
        assigned = [statement.target for statement in trace.statements if statement.target]
        used = set(re.findall(r"\w+", "\n".join(body)))
        inputs = ", ".join(x for x in ("_stream", "_context", *self._names, *assigned) if x in used)
        name = f"_plan_{self.plans}"
        head = f"def {name}({inputs}):"
        self._namespace[name] = define(name, [head, *_indented(body)], objects)
        self._namespace |= trace.objects
        node = self._tree
        for statement in trace.statements:
            node = node.setdefault(statement, {})
        node.clear()  # two threads may have traced the same plan
        node[Statement(f"{name}({inputs})", target="return")] = {}
        lines = [*self._head, *_indented(_tree_source(self._tree))]
        self.run = define("select", lines, self._namespace)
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


def define(name: str, lines: list[str], objects: dict[str, Any]) -> Any:
    namespace = dict(objects)
    exec(compile("\n".join(lines), f"<cutegen {name}>", "exec"), namespace)
    return namespace.pop(name)
