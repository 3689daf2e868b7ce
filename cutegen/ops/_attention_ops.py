"""Attention's calls as registered ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutegen.ops import _attention_checks as rules
from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import AnyTensors, Options
from cutegen.ops._attention_launch import Result

_OPTIONS = (
    "int left, int right, int chunk, float? scale, float qk_factor, float v_factor, float softcap, "
    "bool return_lse, ScalarType? out_dtype, str? arch"
)


def register(
    name: str, kind: type[AnyTensors], run: Callable[..., Result], *extras: str
) -> Callable[..., Any]:
    """Define `name` and `name_out`. `run` takes the tensors, the options, `out` and then `extras`,
    and so does the function that is returned, which calls the right op."""
    count, optional = len(kind._fields), [field not in kind.required() for field in kind._fields]

    def parts(arguments: Sequence[Any]) -> tuple[AnyTensors, Options]:
        operands = [check.as_e4m3(tensor) for tensor in arguments[:3]]
        options = arguments[count : count + len(Options._fields)]
        return kind._make([*operands, *arguments[3:count]]), Options(*options)

    def kernel(out: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
        """An op cannot leave a result out, so a log-sum-exp that nobody asked for is empty."""
        out, lse = run(*parts(arguments), out, *arguments[count + len(Options._fields) :])
        return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse

    def fake(out: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, options = parts(arguments)
        rules.check_tensors(tensors, out, tracing=True)
        q, rows = tensors.q, tensors.q.shape[:-1]
        dtype = rules.out_dtype(q.dtype, options.out_dtype, out)
        return (
            q.new_empty((*rows, tensors[2].shape[-1]), dtype=dtype),
            q.new_empty(rows if options.return_lse else (0,), dtype=torch.float32),
        )

    fields = (f"Tensor{'?' * lax} {x}" for x, lax in zip(kind._fields, optional, strict=True))
    schema = ", ".join([*fields, _OPTIONS, *extras])
    functional = library.register(
        f"{name}({schema}) -> (Tensor, Tensor)",
        lambda *arguments: kernel(None, *arguments),
        lambda *arguments: fake(None, *arguments),
    )
    mutating = library.register(
        f"{name}_out(Tensor(a!) out, {schema}) -> Tensor",
        lambda *arguments: kernel(*arguments)[1],
        lambda *arguments: fake(*arguments)[1],
    )

    def dispatch(tensors: AnyTensors, options: Options, out: Tensor | None, *more: Any) -> Any:
        rules.check_types(tensors, out)
        if out is None:
            out, lse = functional(*tensors, *options, *more)
        else:
            lse = mutating(out, *tensors, *options, *more)
        return (out, lse) if options.return_lse else out

    return dispatch
