"""Checks that ops share. Each error names the argument, its value and the rule."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._tensor_checks import dense, one_device
from cutegen._tensor_checks import matches as matches
from cutegen._tensor_checks import shape as shape
from cutegen.core.dtypes import DataType

E4M3 = torch.float8_e4m3fn
FLOATS = {torch.bfloat16: DataType.bf16, torch.float16: DataType.f16, torch.float32: DataType.f32}
TYPES_16_BIT = (torch.bfloat16, torch.float16)
TYPES_8_BIT = {E4M3: DataType.e4m3, torch.int8: DataType.s8}
INDICES = (torch.int32, torch.int64)


def tensors(*, optional: bool = False, **named: Any) -> None:
    for name, value in named.items():
        if value is not None or not optional:
            dense(name, value)


def as_e4m3(tensor: Tensor) -> Tensor:
    """View uint8 as FP8. The torch ops take both, since opcheck cannot compare FP8 tensors."""
    return tensor.view(E4M3) if tensor.dtype == torch.uint8 else tensor


def instance(name: str, value: Any, kind: type, maker: str) -> None:
    if not isinstance(value, kind):
        raise ArgumentTypeError(
            f"{name} is of type {type(value).__name__}; it must come from {maker}"
        )


def matrix(name: str, tensor: Tensor, allowed: Collection[torch.dtype], meaning: str) -> None:
    dtype(name, tensor.dtype, allowed)
    if tensor.dim() != 2:
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; it must be {meaning}")


def output(out: Tensor | None, like: Tensor, expected: Sequence[int], meaning: str) -> None:
    """Require `out`, if it is given, to have the expected shape and the dtype of `like`."""
    if out is not None:
        dtype("out", out.dtype, [like.dtype])
        shape("out", out, expected, meaning)


def agrees(out_dtype: torch.dtype | None, out: Tensor) -> None:
    if out_dtype is not None and out_dtype != out.dtype:
        raise ArgumentError(f"out_dtype is {out_dtype}, but out is {out.dtype}; they must agree")


def broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; it must broadcast to {meaning} = {list(shape)}"
        )


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")


def number(name: str, value: Any, positive: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | torch.SymFloat):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a number")
    given = float(value)
    if not (0 if positive else -math.inf) < given < math.inf:
        rule = "finite and positive" if positive else "finite"
        raise ArgumentError(f"{name} is {value}; it must be {rule}")
    return given


def tensors_among(*scales: Any) -> list[Tensor | None]:
    """Return the scales with None for each number. Testing for None first is the faster order."""
    return [x if x is None or isinstance(x, Tensor) else None for x in scales]


def factor(name: str, scale: Any, positive: bool = False) -> float:
    """Return a scale that is a number. None counts as 1, and so does a tensor, which has its own
    argument."""
    return 1.0 if scale is None or isinstance(scale, Tensor) else number(name, scale, positive)


def host_factor(name: str, scale: Any, positive: bool = False) -> float:
    """Return a factor for which the op has no tensor argument."""
    if isinstance(scale, Tensor):
        raise ArgumentTypeError(f"{name} is a tensor; it must be a number")
    return factor(name, scale, positive)


def dtype(name: str, value: Any, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(value, torch.dtype) or value not in allowed:
        raise ArgumentTypeError(f"{name} is {value}; it must be {' or '.join(map(str, allowed))}")


def one_gpu(arguments: Mapping[str, Any], tracing: bool = False) -> None:
    """Require all tensors on one GPU. While tracing, they may all be on the meta device instead."""
    # `out` comes last, so that a message compares a tensor with the first input.
    named = dict(sorted(arguments.items(), key=lambda item: item[0] == "out"))
    given = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    all_meta = all(x.device.type == "meta" for x in given.values())
    for name, tensor in given.items():
        if tensor.device.type != "cuda" and not (tracing and all_meta):
            raise ArgumentError(f"{name} is on {tensor.device}; it must be on a CUDA device")
    one_device(**given)


def writable(name: str, tensor: Tensor) -> None:
    """Refuse a view in which two elements may share memory."""
    reach = 1
    dims = zip(tensor.stride(), tensor.shape, strict=True)
    for stride, size in sorted((stride, size) for stride, size in dims if size > 1):
        if stride < reach and tensor.numel():
            raise ArgumentError(
                f"{name} has shape {list(tensor.shape)} and strides {list(tensor.stride())}; "
                "its elements must not overlap"
            )
        reach += (size - 1) * stride
