"""cutegen.quantize_fp8"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._settings import Settings
from cutegen.emitters.quantize.blockwise import BLOCK_COLUMNS, BLOCK_ROWS, VECTOR
from cutegen.emitters.quantize.choose import QuantizeProblem, choose
from cutegen.jit import kernels
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._checks import ALIGNMENT, E4M3, FLOATS
from cutegen.ops._library import describe

_Options = tuple[int, bool, bool]  # block_rows, power_of_two, column_major
_BLOCKS = [(rows, BLOCK_COLUMNS) for rows in BLOCK_ROWS]
_SCALE_LAYOUTS = ("row_major", "column_major")


def quantize_fp8(
    x: Tensor,
    *,
    block: tuple[int, int] = (1, 128),
    power_of_two: bool = False,
    scale_layout: str | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantise to float8_e4m3fn with one float32 scale per block, so that x is about q * scale.

    A block's scale is max(its largest magnitude, 1e-4) / 448.

    Args:
        x: [..., M, K] bfloat16, float16 or float32, of any size and strides.
        block: (1, 128) for activations, or (128, 128) for weights.
        power_of_two: Round each scale up to a power of two.
        scale_layout: "row_major" for contiguous scales, or "column_major" for DeepGEMM's layout:
            M contiguous, and padded to 16 bytes. None leaves the choice to cutegen.
        out: A float8_e4m3fn tensor of x's shape, to receive q.

    Returns:
        q, shaped like x, and the scales, [..., ceil(M / block[0]), ceil(K / 128)].
    """
    if not isinstance(block, tuple | list) or tuple(block) not in _BLOCKS:
        raise ArgumentError(f"block is {block!r}; it must be (1, 128) or (128, 128)")
    if scale_layout is not None and scale_layout not in _SCALE_LAYOUTS:
        raise ArgumentError(
            f"scale_layout is {scale_layout!r}; it must be 'row_major', 'column_major' or None"
        )
    check.flag("power_of_two", power_of_two)
    dispatch = library.needs_dispatcher((x,), (out,))
    if dispatch:
        check.tensors(x=x)
    # blockwise_gemm reads a matrix's token scales fastest when tokens are adjacent.
    column_major = (
        scale_layout == "column_major" if scale_layout else block[0] == 1 and x.dim() == 2
    )
    options = int(block[0]), power_of_two, column_major
    if not dispatch:
        q, scale = _run(x, out, options)
        if out is not None:
            library.mark_written(out)
        return q, scale
    if out is None:
        q, scale = _FUNCTIONAL(x, *options)
        return q, scale
    check.tensors(out=out)
    check.dtype("out", out.dtype, [E4M3])
    return out, _MUTATING(out, x, *options)


def _check(x: Tensor, out: Tensor | None, block_rows: int, tracing: bool = False) -> None:
    check.dtype("x", x.dtype, FLOATS)
    if x.dim() < 2:
        raise ArgumentError(f"x has shape {list(x.shape)}; it must be [..., M, K]")
    if block_rows not in BLOCK_ROWS:
        raise ArgumentError(f"block_rows is {block_rows}; it must be 1 or 128")
    if out is not None:
        check.dtype("out", out.dtype, [E4M3])
        check.shape("out", out, x.shape, "that of x")
    check.one_gpu(x=x, out=out, tracing=tracing)


def _new_scale(x: Tensor, block_rows: int, column_major: bool, device: Any) -> Tensor:
    *batch, rows, columns = x.shape
    rows, columns = (
        (rows + block_rows - 1) // block_rows,
        (columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS,
    )
    if not column_major:
        return torch.empty((*batch, rows, columns), dtype=torch.float32, device=device)
    padded = torch.empty((*batch, columns, (rows + 3) // 4 * 4), dtype=torch.float32, device="meta")
    return torch.empty_strided(
        (*batch, rows, columns), padded.mT.stride(), dtype=torch.float32, device=device
    )


def _as_matrices(tensor: Tensor, row_dims: int) -> tuple[int, int, int] | None:
    """Strides as [batch, rows, columns], rows merging `row_dims` dimensions; None if none exist."""
    dims = list(zip(tensor.shape, tensor.stride(), strict=True))
    batch, rows = _merged(dims[: -1 - row_dims]), _merged(dims[-1 - row_dims : -1])
    return None if batch is None or rows is None else (batch, rows, tensor.stride(-1))


def _merged(dims: Sequence[tuple[int, int]]) -> int | None:
    dims = [(size, stride) for size, stride in dims if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(dims)):
        return None
    return dims[-1][1] if dims else 0


@dataclass(frozen=True, slots=True)
class _Plan:
    # The shapes and strides of new outputs.
    q: tuple[tuple[int, ...], tuple[int, ...]]
    scale: tuple[tuple[int, ...], tuple[int, ...]]
    binding: Any = None  # None if x is empty, or if a tensor must be copied first
    extents: tuple[int, ...] = ()  # in bytes: out, then x


def _plan(
    settings: Settings, x: Tensor, out: Tensor | None, options: _Options, aligned: bool
) -> _Plan:
    block_rows, power_of_two, column_major = options
    _check(x, out, block_rows)
    if out is not None:
        check.writable("out", out)
    machine = kernels.machine(x.get_device(), settings)
    scale = _new_scale(x, block_rows, column_major, "meta")
    q = torch.empty(x.shape, dtype=E4M3, device="meta") if out is None else out
    outputs = (tuple(q.shape), q.stride()), (tuple(scale.shape), scale.stride())
    if not x.numel():
        return _Plan(*outputs)

    # Rows with scales of their own need not keep to their matrix, so tiles can stay full.
    for row_dims in (x.dim() - 1, 1) if block_rows == 1 else (1,):
        x_strides, q_strides, scale_strides = (_as_matrices(t, row_dims) for t in (x, q, scale))
        if x_strides and q_strides and scale_strides:
            break
    else:
        return _Plan(*outputs)
    rows, columns = math.prod(x.shape[-1 - row_dims : -1]), x.shape[-1]
    check.addressable("x", (rows, columns))
    steps = (*x_strides[:2], *q_strides[:2], columns)
    aligned = aligned and x_strides[2] == q_strides[2] == 1 and not any(s % VECTOR for s in steps)
    batch = x.numel() // (rows * columns)
    problem = QuantizeProblem(
        batch, rows, columns, FLOATS[x.dtype], block_rows, power_of_two, aligned
    )
    geometry = {
        "x_strides": x_strides, "out_strides": q_strides, "scale_strides": scale_strides,
        "rows": rows, "columns": columns,
    }  # fmt: skip
    binding = kernels.bind(problem, partial(choose, problem, machine), x.get_device(), geometry)
    return _Plan(*outputs, binding, (layouts.extent_bytes(out), layouts.extent_bytes(x)))


_PLANS = library.Plans(_plan)


def _run(x: Tensor, out: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
    source, target = x.data_ptr(), 0 if out is None else out.data_ptr()
    aligned = source % ALIGNMENT == 0 and target % VECTOR == 0
    key, device = (describe(x), describe(out), options, aligned), x.get_device()
    plan = _PLANS.get(key, device, x, out, options, aligned)
    if x.numel() and (plan.binding is None or library.overlaps(target, [source], plan.extents)):
        q, scale = _run(x.contiguous(), None, options)
        return q if out is None else out.copy_(q), scale
    if out is None:
        out = library.allocate(*plan.q, E4M3, device)
    scale = library.allocate(*plan.scale, torch.float32, device)
    if plan.binding is not None:
        plan.binding.launch(
            library.current_stream(device), source, out.data_ptr(), scale.data_ptr()
        )
    return out, scale


def _trace(x: Tensor, out: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
    block_rows, _, column_major = options
    _check(x, out, block_rows, tracing=True)
    return x.new_empty(x.shape, dtype=E4M3), _new_scale(x, block_rows, column_major, x.device)


_ARGUMENTS = "Tensor x, int block_rows, bool power_of_two, bool column_major"
_FUNCTIONAL = library.register(
    f"quantize_fp8({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda x, *options: _run(x, None, options),
    lambda x, *options: _trace(x, None, options),
)
_MUTATING = library.register(
    f"quantize_fp8_out(Tensor(a!) out, {_ARGUMENTS}) -> Tensor",
    lambda out, x, *options: _run(x, check.as_e4m3(out), options)[1],
    lambda out, x, *options: _trace(x, check.as_e4m3(out), options)[1],
)
