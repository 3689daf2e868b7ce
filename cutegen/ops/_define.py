"""Defining an op: its torch ops with and without `out`, their fake kernel and the eager path."""

import contextlib
import contextvars
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops._autograd import mark_written
from cutegen.ops._execute import Executor, Results
from cutegen.ops._observe import Observer
from cutegen.ops._signature import Outputs, Parameter, Signature

_OUT = Parameter("Tensor(a!)? out")

# While it is set, calls go to it in place of the GPU. cutegen.generator plans calls this way.
observer: contextvars.ContextVar[Observer | None]
observer = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observed_by(new: Observer) -> Iterator[None]:
    """Send the ops' calls in this thread or task to an observer, with autograd off."""
    token = observer.set(new)
    try:
        with torch.no_grad():
            yield
    finally:
        observer.reset(token)


class Op:
    """An op's torch registration and its eager path.

    A call takes `out` or None if the op has that output, then the arguments in the schema's order.
    It returns a tuple of the outputs.

    Args:
        name: The torch op's name. If an output is "out", the op `name_out` takes it instead.
        schema: The arguments, as torch spells them. Those that the op writes come first.
        outputs: The names of the results, as `check` returns them.
        check, plan, fixed, unplanned, as_public: As in `Signature`.
        fp8: Arguments that the torch ops also take as uint8, since opcheck cannot compare FP8.
        packed: Those of them that the public function also takes as uint8, each with the argument
            that must then be given.
        without_out, with_out: The arguments that only the other torch op has, and their values in
            the one without `out` and in the one with it.
        register: Whether to define the torch ops. Without them it serves only to make a `TracedOp`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        outputs: Sequence[str],
        check: Callable[[Any], Outputs],
        plan: Callable[..., None],
        fixed: Collection[str] = (),
        unplanned: Collection[str] = (),
        as_public: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        fp8: Collection[str] = (),
        packed: Mapping[str, str] | None = None,
        without_out: Mapping[str, Any] | None = None,
        with_out: Mapping[str, Any] | None = None,
        register: bool = True,
    ) -> None:
        self.schema = schema
        self.options: dict[str, Any] = {
            "outputs": outputs,
            "check": check,
            "plan": plan,
            "as_public": as_public,
            "fixed": fixed,
            "unplanned": unplanned,
            "fp8": fp8,
            "packed": packed,
            "without_out": without_out,
            "with_out": with_out,
        }
        self._has_out = "out" in outputs
        declared = [Parameter(text) for text in schema.split(", ")]
        parameters = (_OUT, *declared) if self._has_out else tuple(declared)
        self.signature = Signature(
            parameters, check, plan, frozenset(fixed), frozenset(unplanned), as_public
        )
        self._check_first: Callable[[Any], None] | None = None
        self._eager, self._dispatched = Executor(self.signature), Executor(self.signature)
        self._names = [each.name for each in parameters]
        self._tensors = [
            (i, x.name, x.is_optional) for i, x in enumerate(parameters) if x.is_tensor
        ]
        self._written = sum(each.is_written for each in parameters)
        self._fp8 = [self._names.index(each) for each in fp8]
        self._packed = {
            self._names.index(each): self._names.index(by) for each, by in (packed or {}).items()
        }
        if register:
            self._plain = self._register(name, outputs, {"out": None, **(without_out or {})})
        if register and self._has_out:
            self._with_out = self._register(f"{name}_out", outputs[1:], with_out or {})

    def __call__(self, *arguments: Any) -> Results:
        """Skip torch's dispatcher unless something has to see the call, since its trips through
        Python would be a large part of an eager call's time."""
        if library.is_watched() or observer.get():
            return self._dispatch(arguments)
        # The eager executor has plans only for plain tensors, so a hit needs no further test.
        results = self._eager.run_known(arguments)
        if results is None:
            if not self._are_plain(arguments):
                return self._dispatch(arguments)
            results = self._eager.plan_and_run(arguments)
        if self._written and arguments[self._written - 1] is not None:  # only `out` is optional
            mark_written(arguments[arguments[0] is None : self._written])
        return results

    def _are_plain(self, arguments: Sequence[Any]) -> bool:
        return all(
            library.is_plain(arguments[index]) or (is_optional and arguments[index] is None)
            for index, _, is_optional in self._tensors
        )

    def with_check(self, check_first: Callable[[Any], None]) -> "Op":
        """Return this op with a further check, which an eager call runs once for each plan."""

        def check_both(call: Any) -> Outputs:
            check_first(call)
            return self.signature.check(call)

        checked = copy.copy(self)
        checked._check_first = check_first
        checked._eager = Executor(replace(self.signature, check=check_both))
        return checked

    def _dispatch(self, arguments: Sequence[Any]) -> Results:
        """Call the torch op, for autograd, tracers and whatever is not a plain CUDA tensor."""
        observing = None if torch.compiler.is_compiling() else observer.get()
        signature = self._eager.signature  # with any further check
        if observing and (known := observing.run_known(signature, arguments)) is not None:
            return known
        for index, name, is_optional in self._tensors:
            check.tensors(optional=is_optional, **{name: arguments[index]})
        if self._check_first:
            self._check_first(SimpleNamespace(**self.signature.named(arguments)))
        for index in self._fp8:
            if index in self._packed and arguments[self._packed[index]] is not None:
                continue
            if arguments[index] is not None and arguments[index].dtype == torch.uint8:
                self.signature.checked(arguments)  # only the torch ops take bytes, so this raises
        if observing:
            observing.plan(signature, arguments)
            return self._empty_results(arguments, self.signature.checked(arguments), "meta")
        return self._call_torch(arguments)

    def _call_torch(self, arguments: Sequence[Any]) -> Results:
        out = arguments[0] if self._has_out else None
        op, indices = self._plain if out is None else self._with_out
        results = op(*[arguments[index] for index in indices])
        others = results if isinstance(results, tuple) else () if results is None else (results,)
        return others if out is None else (out, *others)

    def _run(self, arguments: Sequence[Any]) -> Results:
        return self._dispatched.run(arguments)

    def _fake(self, arguments: Sequence[Any]) -> Results:
        outputs = self.signature.checked(arguments)
        self.signature.check_devices(arguments, tracing=True)
        return self._empty_results(arguments, outputs)

    def _empty_results(
        self, arguments: Sequence[Any], outputs: Outputs, device: str | None = None
    ) -> Results:
        like, results = arguments[self.signature.first_input], []
        for name, output in outputs.items():
            if name == "out" and arguments[0] is not None:
                results.append(arguments[0])
            elif output is None or output.strides is None:
                results.append(
                    output and like.new_empty(output.shape, dtype=output.dtype, device=device)
                )
            else:
                results.append(
                    like.new_empty_strided(
                        output.shape, output.strides, dtype=output.dtype, device=device
                    )
                )
        return tuple(results)

    def _register(
        self, name: str, returned: Sequence[str], absent: Mapping[str, Any]
    ) -> tuple[Any, list[int]]:
        """Define one torch op, and return it with the places of its arguments among the call's."""
        parameters = self.signature.parameters
        indices = [i for i, each in enumerate(parameters) if each.name not in absent]
        texts = [parameters[i].text.replace("!)?", "!)") for i in indices]
        returns = "Tensor" if len(returned) == 1 else f"({', '.join(['Tensor'] * len(returned))})"

        def kernel_of(run: Callable[[Sequence[Any]], Results]) -> Callable[..., Any]:
            def kernel(*given: Any) -> Any:
                arguments = list(defaults)
                for index, value in zip(indices, given, strict=False):
                    arguments[index] = value
                for index in self._fp8:
                    if arguments[index] is not None:
                        arguments[index] = check.as_e4m3(arguments[index])
                return _returned(run(arguments), len(returned))

            return kernel

        op = library.register(
            f"{name}({', '.join(texts)}) -> {returns}",
            kernel_of(self._run),
            kernel_of(self._fake),
        )
        # The dispatcher leaves out trailing arguments that have their defaults.
        values = {**absent, **{each.name: each.default_value for each in op._schema.arguments}}
        defaults = [values[each] for each in self._names]
        return op, indices


def _returned(results: Results, count: int) -> Any:
    """Return the last `count` results as a torch op does. It cannot leave one out, so an output
    that nobody asked for is empty."""
    if count == 0:
        return None
    first = results[0]
    assert first is not None
    tensors: list[Tensor] = [
        first.new_empty(0, dtype=torch.float32) if x is None else x for x in results[-count:]
    ]
    return tensors[0] if count == 1 else tuple(tensors)
