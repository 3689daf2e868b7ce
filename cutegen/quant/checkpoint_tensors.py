"""Checking the tensors that a weight is made from, and taking their bit fields apart."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int, ceil_div, round_up
from cutegen._tensor_checks import dense
from cutegen._tensor_checks import matches as matches
from cutegen._tensor_checks import one_device as one_device
from cutegen._tensor_checks import shape as shape
from cutegen.emitters.marlin.packing import BLOCK, SMALL_GROUPS

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def tensor(name: str, value: Any, dtypes: Collection[torch.dtype]) -> Tensor:
    """Return the value detached from autograd, if it is a dense tensor of one of these dtypes."""
    checked = dense(name, value)
    if checked.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise ArgumentTypeError(f"{name} has dtype {checked.dtype}; it must be {allowed}")
    if checked.is_meta:
        raise ArgumentError(f"{name} is on meta; it must be on a device that holds data")
    return checked.detach()


def matrix(name: str, value: Any, dtypes: Collection[torch.dtype], dims: str) -> Tensor:
    """Check for a matrix, or a stack with one for each expert. `dims` names its two dimensions."""
    checked = tensor(name, value, dtypes)
    if checked.ndim not in (2, 3) or not checked.numel():
        raise ArgumentError(
            f"{name} has shape {list(checked.shape)}; "
            f"it must be [{dims}] or [E, {dims}], with no empty dimension"
        )
    return checked


def in_range(name: str, values: Tensor, stop: int, start: int = 0) -> None:
    for extreme in (int(values.min()), int(values.max())):
        if not start <= extreme < stop:
            raise ArgumentError(f"{name} holds {extreme}; its values must be {start} to {stop - 1}")


def finite(name: str, values: Tensor) -> None:
    for extreme in (values.min(), values.max()):  # both propagate NaN
        if not extreme.isfinite():
            raise ArgumentError(f"{name} holds {float(extreme)}; its values must be finite")


def group_size(value: Any) -> int | None:
    """Return a group size, or None for one scale per channel, which checkpoints spell -1."""
    size = -1 if value is None else as_int("group_size", value)
    return None if size == -1 else as_int("group_size", size, minimum=1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Unpack the 4-bit or 8-bit fields along the last dimension to uint8, lowest bits first."""
    octets = words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    if bits == 8:
        return octets
    wide = octets.to(torch.int16)  # Spreading a byte over two is faster than interleaving them.
    return wide.bitwise_or_(wide * 16).bitwise_and_(0x0F0F).view(torch.uint8)


def infer_group_size(name: str, columns: int, groups: int) -> int | None:
    """Return the group size that cuts `columns` into `groups`, of which the last may be partial."""
    if groups == 1:
        return None
    sizes = (*SMALL_GROUPS, *range(BLOCK, columns, BLOCK))
    fitting = [size for size in sizes if ceil_div(columns, size) == groups]
    usual = [size for size in fitting if size * groups == columns and size.bit_count() == 1]
    if usual or len(fitting) == 1:
        return (usual or fitting)[0]
    problem = f"{name} has {groups} groups for K = {columns}"
    if fitting:
        raise ArgumentError(f"{problem}; group_size must say which of {fitting} it is")
    raise ArgumentError(f"{problem}; a group must have 16, 32, 64 or a multiple of 128 columns")


def nominal_group_size(g_idx: Tensor) -> int:
    """Return the smallest legal size that holds the largest group, which a shard may have cut."""
    fullest = int(g_idx.reshape(-1, g_idx.shape[-1])[0].bincount().max())
    return next((size for size in SMALL_GROUPS if size >= fullest), round_up(fullest, BLOCK))
