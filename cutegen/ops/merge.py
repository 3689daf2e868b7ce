"""cutegen.merge_attention"""

from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen._settings import Settings
from cutegen.core.choice import only
from cutegen.emitters.attention.merge import MergeSpec
from cutegen.jit import kernels
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._checks import FLOATS

_NAMES = ("o_a", "lse_a", "o_b", "lse_b", "out", "lse")
_WIDEST = 2048  # a CTA takes whole heads


def merge_attention(
    o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge the attention of the same queries over two sets of keys into that over both.

    Args:
        o_a: [batch, seq, heads, dim] or [tokens, heads, dim]; bfloat16, float16 or float32.
        lse_a: Its float32 natural log-sum-exp, shaped like it without the last dimension.
        o_b: As o_a.
        lse_b: As lse_a.
        out: Receives the result. It may be o_a or o_b.

    Returns:
        The merged result and its log-sum-exp.
    """
    inputs = o_a, lse_a, o_b, lse_b
    if not library.needs_dispatcher(inputs, (out,)):
        result = _run(out, *inputs)
        if out is not None:
            library.mark_written(out)
        return result
    check.tensors(o_a=o_a, lse_a=lse_a, o_b=o_b, lse_b=lse_b)
    check.tensors(out=out, optional=True)
    return _FUNCTIONAL(*inputs) if out is None else (out, _MUTATING(out, *inputs))


def _results(tracing: bool, out: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Check the arguments, and allocate what is returned."""
    o_a, lse_a, o_b, lse_b = inputs
    check.dtype("o_a", o_a.dtype, FLOATS)
    if o_a.dim() not in (3, 4) or o_a.shape[-1] % 8 or o_a.shape[-1] > _WIDEST:
        raise ArgumentError(
            f"o_a has shape {list(o_a.shape)}; it must be [batch, seq, heads, dim] or "
            f"[tokens, heads, dim], with a dim that is a multiple of 8 up to {_WIDEST}"
        )
    check.dtype("o_b", o_b.dtype, [o_a.dtype])
    check.shape("o_b", o_b, o_a.shape, "that of o_a")
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        check.dtype(name, lse.dtype, [torch.float32])
        check.shape(name, lse, o_a.shape[:-1], "that of o_a without its last dimension")
    check.output(out, o_a, o_a.shape, "that of o_a")
    check.one_gpu(**dict(zip(_NAMES, (*inputs, out), strict=False)), tracing=tracing)
    return o_a.new_empty(o_a.shape) if out is None else out, lse_a.new_empty(lse_a.shape)


def _bind(settings: Settings, tensors: tuple[Tensor, ...]) -> Any:
    out, lse = tensors[-2:]
    check.addressable("the rows of o_a", (lse.numel(),))
    arch = kernels.machine(out.get_device(), settings).arch
    spec = MergeSpec(arch=arch.name, dtype=FLOATS[out.dtype])
    vectors = out.shape[-1] // spec.vector
    sizes = {
        "rows": lse.numel(),
        "tokens": lse.shape[-2],
        "heads": lse.shape[-1],
        "vectors": vectors,
    }
    strides = {
        f"{name}_strides": layouts.row_strides(tensor, lse.dim())
        for name, tensor in zip(_NAMES, tensors, strict=True)
    }
    ctas = ceil_div(lse.numel(), spec.roles.threads // vectors)
    return kernels.bind(spec.op, only(spec, ctas), out.get_device(), strides | sizes)


_PLANS = library.Plans(_bind)


def _run(out: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    result, lse = _results(False, out, *inputs)
    check.writable("out", result)
    if not result.numel():
        return result, lse.copy_(torch.logaddexp(inputs[1], inputs[3]))
    inputs = layouts.usable(inputs[0]), inputs[1], layouts.usable(inputs[2]), inputs[3]
    if out is not None:
        # A thread reads all that it overwrites, so the very same view may be an input.
        place = out.data_ptr(), library.describe(out)
        others = [x for x in inputs if (x.data_ptr(), library.describe(x)) != place]
        if not layouts.in_place(out) or library.shares_memory(out, others):
            result = out.new_empty(out.shape)
    tensors = (*inputs, result, lse)
    binding = _PLANS.get(tuple(map(library.describe, tensors)), lse.get_device(), tensors)
    binding.launch(library.current_stream(lse.get_device()), *[x.data_ptr() for x in tensors])
    return result if out is None or out is result else out.copy_(result), lse


_SCHEMA = "Tensor o_a, Tensor lse_a, Tensor o_b, Tensor lse_b"
_FUNCTIONAL = library.register(
    f"merge_attention({_SCHEMA}) -> (Tensor, Tensor)",
    lambda *inputs: _run(None, *inputs),
    lambda *inputs: _results(True, None, *inputs),
)
_MUTATING = library.register(
    f"merge_attention_out(Tensor(a!) out, {_SCHEMA}) -> Tensor",
    lambda *arguments: _run(*arguments)[1],
    lambda *arguments: _results(True, *arguments)[1],
)
