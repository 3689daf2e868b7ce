"""cutegen.blockwise_gemm"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import ceil_div
from cutegen._settings import Settings
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.emitters.gemm.spec import BLOCK
from cutegen.jit import kernels
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._checks import ALIGNMENT, E4M3, FLOATS
from cutegen.ops._library import describe
from cutegen.runtime import counters

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # a, a_scale, b, b_scale, bias


def blockwise_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply FP8 matrices with block scales: (a * a_scale) @ (b * b_scale).T + bias.

    Args:
        a: [M, K] float8_e4m3fn activations. K is a multiple of 16.
        a_scale: [M, ceil(K / 128)] float32, with any strides.
        b: [N, K] float8_e4m3fn weights. N is a multiple of 8, and rows start on 16 bytes.
        b_scale: [ceil(N / 128), ceil(K / 128)] float32, with any strides.
        bias: [N] bfloat16, float16 or float32.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, or bfloat16.
        accumulate: Add the result to what `out` holds.
        out: [M, N], to receive the result.

    Returns:
        The [M, N] result, summed in float32 and rounded once.
    """
    if accumulate is not False:
        check.flag("accumulate", accumulate)
        if out is None:
            raise ArgumentError("accumulate is True, so out must be given")
    inputs = a, a_scale, b, b_scale, bias
    dispatch = library.needs_dispatcher((a, a_scale, b, b_scale), (bias, out))
    if dispatch:
        check.tensors(a=a, a_scale=a_scale, b=b, b_scale=b_scale)
        check.tensors(bias=bias, out=out, optional=True)
        check.dtype("a", a.dtype, [E4M3])
        check.dtype("b", b.dtype, [E4M3])
    if out is None:
        if out_dtype is None:
            out_dtype = torch.bfloat16
        else:
            check.dtype("out_dtype", out_dtype, FLOATS)
        return _FUNCTIONAL(*inputs, out_dtype) if dispatch else _run(inputs, None, out_dtype, False)
    check.agrees(out_dtype, out)
    if dispatch:
        _MUTATING(out, *inputs, accumulate)
    else:
        library.mark_written(_run(inputs, out, out.dtype, accumulate))
    return out


def check_operands(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """Either may be a stack of matrices."""
    k, n = a.shape[-1], b.shape[-2]
    a_stack, b_stack = ("G, " * (x.dim() - 2) for x in (a, b))
    check.shape("b", b, (*b.shape[:-1], k), f"[{b_stack}N, K]")
    if k % 16:
        raise ArgumentError(f"a and b have K = {k}; it must be a multiple of 16")
    if n % 8:
        raise ArgumentError(f"b has N = {n}; it must be a multiple of 8")
    n_blocks, k_blocks = (n + BLOCK - 1) // BLOCK, (k + BLOCK - 1) // BLOCK
    check.dtype("a_scale", a_scale.dtype, [torch.float32])
    check.shape("a_scale", a_scale, (*a.shape[:-1], k_blocks), f"[{a_stack}M, ceil(K / 128)]")
    check.dtype("b_scale", b_scale.dtype, [torch.float32])
    blocks = *b.shape[:-2], n_blocks, k_blocks
    check.shape("b_scale", b_scale, blocks, f"[{b_stack}ceil(N / 128), ceil(K / 128)]")


def _check(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    tracing: bool = False,
) -> None:
    """All that can be told from shapes, types and devices."""
    check.matrix("a", a, [E4M3], "[M, K]")
    check.matrix("b", b, [E4M3], "[N, K]")
    check_operands(a, a_scale, b, b_scale)
    m, n = a.shape[0], b.shape[0]
    if bias is not None:
        check.dtype("bias", bias.dtype, FLOATS)
        check.shape("bias", bias, (n,), "[N]")
    if out is not None:
        check.dtype("out", out.dtype, FLOATS)
        check.shape("out", out, (m, n), "[M, N]")
    check.one_gpu(a=a, a_scale=a_scale, b=b, b_scale=b_scale, bias=bias, out=out, tracing=tracing)


@dataclass(frozen=True, slots=True)
class _Plan:
    shape: tuple[int, int]
    device: int
    binding: Any = None  # None if a matrix is empty, or if one must be copied first
    copy_a: bool = False
    copy_out: bool = False
    extents: tuple[int, ...] = ()  # in bytes: out, then the inputs in the binding's order
    counter_words: int = 0  # a kernel that has any also takes a workspace
    workspace_floats: int = 0


def _plan(
    settings: Settings,
    inputs: _Inputs,
    out: Tensor | None,
    out_dtype: torch.dtype,
    accumulate: bool,
) -> _Plan:
    a, a_scale, b, b_scale, bias = inputs
    _check(*inputs, out)
    check.dtype("out_dtype", out_dtype, FLOATS)
    check.addressable("a", a.shape)
    check.addressable("b", b.shape)
    if out is not None:
        check.writable("out", out)
    (m, k), n = a.shape, b.shape[0]
    machine = kernels.machine(a.get_device(), settings)
    if 0 in (m, n, k):
        return _Plan((m, n), a.get_device())

    a_strides, b_strides = layouts.tma_strides(a), layouts.tma_strides(b)
    out_strides = (n, 1) if out is None else layouts.tma_strides(out)
    if b_strides is None:
        raise ArgumentError(
            f"b has strides {list(b.stride())}; its rows must be contiguous and a multiple of "
            f"{ALIGNMENT} bytes apart, and weights are never copied"
        )
    if a_strides is None or out_strides is None:
        return _Plan((m, n), a.get_device(), copy_a=a_strides is None, copy_out=out_strides is None)

    epilogue = Epilogue(FLOATS[out_dtype], None if bias is None else FLOATS[bias.dtype], accumulate)
    problem = GemmProblem(m, n, k, epilogue)
    sizes = geometry(*inputs, out_strides)
    chooser = partial(choose, problem, machine)
    choice, binding = kernels.choose_and_bind(problem, chooser, a.get_device(), sizes)
    extents = tuple(map(layouts.extent_bytes, (out, a, b, a_scale, b_scale, bias)))
    words, floats = choice.spec.counter_words, choice.workspace_floats
    return _Plan((m, n), a.get_device(), binding, False, False, extents, words, floats)


def geometry(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_strides: Sequence[int],
) -> dict[str, Any]:
    """Sizes and strides, under the names that the bindings have for them."""
    (m, k), n = a.shape, b.shape[0]
    return {
        "a_shape": (m, k), "a_strides": layouts.tma_strides(a), "a_scale_strides": a_scale.stride(),
        "b_shape": (n, k), "b_strides": layouts.tma_strides(b), "b_scale_strides": b_scale.stride(),
        "bias_strides": None if bias is None else bias.stride(),
        "out_shape": (m, n), "out_strides": out_strides,
        "m": m, "n": n, "k": k, "k_blocks": ceil_div(k, BLOCK),
    }  # fmt: skip


_PLANS = library.Plans(_plan)


def _run(
    inputs: _Inputs,
    out: Tensor | None,
    out_dtype: torch.dtype,
    accumulate: bool,
) -> Tensor:
    a, a_scale, b, b_scale, bias = inputs
    key = (  # `describe` written out, which saves a microsecond
        a.shape, a.stride(), a.dtype, a.get_device(),
        b.shape, b.stride(), b.dtype, b.get_device(),
        a_scale.shape, a_scale.stride(), a_scale.dtype, a_scale.get_device(),
        b_scale.shape, b_scale.stride(), b_scale.dtype, b_scale.get_device(),
        bias is None or describe(bias), out is None or describe(out), out_dtype, accumulate,
    )  # fmt: skip
    plan = _PLANS.get(key, key[3], inputs, out, out_dtype, accumulate)
    if plan.binding is None and not (plan.copy_a or plan.copy_out):
        return _empty_product(plan, bias, out, out_dtype, accumulate)

    addresses = [a.data_ptr(), b.data_ptr(), a_scale.data_ptr(), b_scale.data_ptr()]
    if bias is not None:
        addresses.append(bias.data_ptr())
    if addresses[1] % ALIGNMENT:
        raise ArgumentError(
            f"b starts at address {addresses[1]:#x}; it must be a multiple of {ALIGNMENT}, and "
            "weights are never copied"
        )
    if plan.copy_a or addresses[0] % ALIGNMENT:
        return _run((_packed(a), *inputs[1:]), out, out_dtype, accumulate)
    if out is None:
        out = library.allocate(plan.shape, (plan.shape[1], 1), out_dtype, plan.device)
        target = out.data_ptr()
    else:
        target = out.data_ptr()
        if plan.copy_out or target % ALIGNMENT or library.overlaps(target, addresses, plan.extents):
            return out.copy_(
                _run(inputs, _packed(out) if accumulate else None, out_dtype, accumulate)
            )
    stream = library.current_stream(plan.device)
    if plan.workspace_floats:
        workspace = library.allocate((plan.workspace_floats,), (1,), torch.float32, plan.device)
        counts = counters.address(plan.device, stream, plan.counter_words)
        plan.binding.launch(stream, *addresses, target, workspace.data_ptr(), counts)
    elif plan.counter_words:  # no tile is cut, so it touches neither
        plan.binding.launch(stream, *addresses, target, 0, 0)
    else:
        plan.binding.launch(stream, *addresses, target)
    return out


def _packed(matrix: Tensor) -> Tensor:
    return torch.empty(matrix.shape, dtype=matrix.dtype, device=matrix.device).copy_(matrix)


def _empty_product(
    plan: _Plan, bias: Tensor | None, out: Tensor | None, out_dtype: torch.dtype, accumulate: bool
) -> Tensor:
    """With M, N or K zero there is nothing to multiply, and only the addends remain."""
    if out is None:
        out = library.allocate(plan.shape, (plan.shape[1], 1), out_dtype, plan.device)
    if bias is None:
        return out if accumulate else out.zero_()
    return out.copy_(out.float() + bias if accumulate else bias)


def _inputs(arguments: Sequence[Any]) -> _Inputs:
    a, a_scale, b, b_scale, bias = arguments[:5]
    return check.as_e4m3(a), a_scale, check.as_e4m3(b), b_scale, bias


def _trace(*arguments: Any) -> Tensor:
    a, _, b, _, _ = inputs = _inputs(arguments)
    _check(*inputs, None, tracing=True)
    return a.new_empty((a.shape[0], b.shape[0]), dtype=arguments[5])


def _run_into(out: Tensor, *arguments: Any) -> None:
    _run(_inputs(arguments), out, out.dtype, arguments[5])


_OPERANDS = "Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias"
_FUNCTIONAL: Callable[..., Tensor] = library.register(
    f"blockwise_gemm({_OPERANDS}, ScalarType out_dtype) -> Tensor",
    lambda *arguments: _run(_inputs(arguments), None, arguments[5], False),
    _trace,
)
_MUTATING = library.register(
    f"blockwise_gemm_out(Tensor(a!) out, {_OPERANDS}, bool accumulate) -> ()",
    _run_into,
    lambda out, *arguments: _check(*_inputs(arguments), out, tracing=True),
)
