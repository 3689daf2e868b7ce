"""Users' functions as arguments of ops.

A call with a function goes to a torch op of its own, which takes the function's text and lists of
its tensors and numbers. So calls without one keep their schema and their host time. For each text,
the lists are spread into ordinary arguments, and are then planned and launched like any others.
"""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.core import steps
from cutegen.core.dtypes import DataType
from cutegen.core.expr import Bound, Functor, Hook, Kind
from cutegen.core.lowering import lower
from cutegen.core.plan import Planner
from cutegen.ops import _checks as check
from cutegen.ops._define import Op
from cutegen.ops._execute import Results
from cutegen.ops._signature import DATA_TYPES, Outputs
from cutegen.ops._tracing import checked_text, describe, text_for_graph

ArgType = torch.dtype | str  # a tensor's dtype, or a number's type in a schema

_DTYPES = (*check.FLOATS, *check.INDICES, torch.int8, torch.uint8, torch.bool)
_NUMBER_KINDS = {
    "bool": Kind(DataType.s32, is_bool=True),
    "int": Kind(DataType.s32),
    "float": Kind(DataType.f32),
}
_NUMBER_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    torch.SymBool: "bool",
    torch.SymInt: "int",
    torch.SymFloat: "float",
}
_MOST_VARIANTS = 256  # of one op


def _type_of(value: Any) -> ArgType:
    found: ArgType = _NUMBER_TYPES.get(type(value)) or value.dtype
    return found


class TracedOp(Op):
    """The form of an op that takes users' functions.

    The op's `plan` also gets a `Bound` or None for each hook, under the hook's name, and its
    `check` sees each function's text or None there. An argument with a hook's name is left out.

    Args:
        op: The op without functions.
        name: The name of the new torch op.
        hooks: The functions that it takes.
        args_name: What the public function calls the dict of their tensors and numbers.
    """

    def __init__(self, op: Op, name: str, hooks: Sequence[Hook], args_name: str) -> None:
        self.hooks, self.args_name, self.options = tuple(hooks), args_name, op.options
        taken = [hook.name for hook in hooks]
        declared = [x.partition("=")[0] for x in op.schema.split(", ") if x.split()[1] not in taken]
        self.head = ", ".join([*declared, *(f"str? {hook.name}" for hook in hooks)])
        lists = "str arg_names, Tensor[] arg_tensors, Scalar[] arg_numbers"
        self._variants: dict[Any, _Variant] = {}
        super().__init__(name, f"{self.head}, {lists}", **op.options)

    def __call__(self, functions: Sequence[Any], args: Any, *arguments: Any) -> Results:
        """Call the op with a function or None for each hook, and their arguments or None."""
        texts, given = self._gather(functions, args)
        names = ",".join(given)
        if torch.compiler.is_dynamo_compiling():
            texts = [
                None if function is None else text_for_graph(function, hook)
                for hook, function in zip(self.hooks, functions, strict=True)
            ]
            return self._dispatch((*arguments, *texts, names, *_as_lists(list(given.values()))))
        values = given.values()
        return self._variant(tuple(texts), names, values)(*arguments, *texts, *values)

    def _gather(self, functions: Sequence[Any], args: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return the functions' texts, and their arguments with the tensors first."""
        if args is None:
            args = {}
        elif type(args) is not dict and not isinstance(args, Mapping):
            raise ArgumentTypeError(
                f"{self.args_name} is of type {type(args).__name__}; it must be a dict"
            )
        texts = []
        tensors: dict[str, Any] = {}
        scalars: dict[str, Any] = {}
        for hook, function in zip(self.hooks, functions, strict=True):
            text, parameters = (None, ()) if function is None else describe(function, hook)
            texts.append(text)
            for name, default in parameters:
                value = args.get(name, default)
                if isinstance(value, Tensor) and value.layout == torch.strided:
                    tensors[name] = value
                    continue
                if name not in args and scalars.get(name, value) != value:
                    raise ArgumentError(
                        f"the functions have different defaults for {name}; give it in "
                        f"{self.args_name}"
                    )
                scalars[name] = self._number(hook, name, value)
        for name in args:
            if name not in tensors and name not in scalars:
                raise ArgumentError(
                    f"{self.args_name} has {name!r}, which is not a keyword-only parameter of "
                    f"{' or '.join([hook.name for hook in self.hooks])}"
                )
        return texts, {**tensors, **scalars}

    def _number(self, hook: Hook, name: str, value: Any) -> Any:
        if type(value) in _NUMBER_TYPES:
            return value
        if isinstance(value, numbers.Real):  # NumPy's
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if value is None:
            raise ArgumentError(f"{hook.name} takes {name}, which {self.args_name} does not give")
        raise ArgumentTypeError(
            f"{self.args_name}[{name!r}] is of type {type(value).__name__}; it must be a dense "
            "tensor or a number"
        )

    def _variant(self, texts: tuple[str | None, ...], names: str, values: Any) -> "_Variant":
        key = texts, names, tuple(map(_type_of, values))
        if (variant := self._variants.get(key)) is None:
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants = {}
            variant = self._variants[key] = _Variant(self, *key)
        return variant

    def _spread(self, arguments: Sequence[Any]) -> tuple["_Variant", list[Any]]:
        *head, names, tensors, scalars = arguments
        head, marked = head[: -len(self.hooks)], head[-len(self.hooks) :]
        texts, values = tuple(text and checked_text(text) for text in marked), [*tensors, *scalars]
        return self._variant(texts, names, values), [*head, *texts, *values]

    def _run(self, arguments: Sequence[Any]) -> Results:
        variant, spread = self._spread(arguments)
        return variant._run(spread)

    def _fake(self, arguments: Sequence[Any]) -> Results:
        variant, spread = self._spread(arguments)
        return variant._fake(spread)


def _as_lists(values: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    return tensors, list(values[len(tensors) :])


@functools.lru_cache(maxsize=1024)
def _functor(text: str, hook: Hook, kinds: tuple[tuple[str, Kind], ...]) -> Functor:
    return lower(steps.parse(text), hook, dict(kinds))


class _Variant(Op):
    """A traced op for given functions, with one argument for each of their tensors and numbers."""

    def __init__(
        self, op: TracedOp, texts: Sequence[str | None], names: str, types: Sequence[ArgType]
    ) -> None:
        self._op, self._joined_names = op, names
        self._texts = dict(zip(op.hooks, texts, strict=True))
        wanted = {x for text in texts if text is not None for x in steps.parse(text).parameters}
        given = names.split(",") if names else []
        if sorted(given) != sorted(wanted) or len(given) != len(types):
            raise ArgumentError(
                f"arg_names is {names!r}, for {len(types)} values; the functions take "
                f"{sorted(wanted)}"
            )
        # A user's name could collide with one of the op's, so the arguments are numbered.
        self._slots = {name: f"function_arg{index}" for index, name in enumerate(given)}
        self._types = dict(zip(given, types, strict=True))
        self._labels = {slot: f"{op.args_name}[{name!r}]" for name, slot in self._slots.items()}
        declared = [op.head]
        for name, slot in self._slots.items():
            if not isinstance(type_ := self._types[name], str):
                check.dtype(self._labels[slot], type_, _DTYPES)
            declared.append(f"{type_ if isinstance(type_, str) else 'Tensor'} {slot}")
        own: dict[str, Any] = {
            "check": self._check,
            "plan": self._plan,
            "as_public": self._as_public,
        }
        super().__init__("", ", ".join(declared), register=False, **op.options | own)

    def _call_torch(self, arguments: Sequence[Any]) -> Results:
        count = len(arguments) - len(self._slots)
        lists = _as_lists(arguments[count:])
        return self._op._call_torch((*arguments[:count], self._joined_names, *lists))

    def _as_public(self, named: dict[str, Any]) -> dict[str, Any]:
        named = {self._labels.get(name, name): value for name, value in named.items()}
        rename = self._op.options["as_public"]
        return dict(rename(named)) if rename else named

    def _kind(self, name: str, value: Any, strides: Sequence[int] = ()) -> Kind:
        if isinstance(type_ := self._types[name], str):
            return _NUMBER_KINDS[type_]
        # Kernels read an int64 as its low word, which doubles its strides.
        is_wide, rank = type_ == torch.int64, len(value.shape)
        unit_stride = not is_wide and len(strides) > 0 and bool(strides[-1] == 1)
        dtype = DataType.s32 if is_wide else DATA_TYPES[type_]
        return Kind(dtype, rank, type_ == torch.bool, unit_stride)

    def _check(self, call: Any) -> Outputs:
        kinds = tuple((k, self._kind(k, getattr(call, slot))) for k, slot in self._slots.items())
        for hook, text in self._texts.items():
            if text is not None:
                _functor(text, hook, kinds)
        outputs: Outputs = self._op.options["check"](call)
        return outputs

    def _plan(self, planner: Planner, **planned: Any) -> None:
        values = {name: planned.pop(slot) for name, slot in self._slots.items()}
        kinds = tuple((k, self._kind(k, x, getattr(x, "strides", ()))) for k, x in values.items())
        for hook, text in self._texts.items():
            if text is not None:
                functor = _functor(text, hook, kinds)
                planned[hook.name] = Bound(functor, {k: values[k] for k, _ in functor.parameters})
        self._op.options["plan"](planner, **planned)
