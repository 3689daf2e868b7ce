"""Checking QuantizedWeight's arguments, and converting each to the dtype that it is kept in."""

import math
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen.emitters.marlin.packing import BITS, FIXED_GROUPS, GROUP_SIZES, MX_CODES, is_group_size
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant import minifloats

INTEGER_FORMATS = ("int4", "int8")
FP8_FORMATS = ("fp8", "mxfp8")
DEFAULT_GROUP_SIZE = 128


def checked_format(format: Any) -> str:
    if not isinstance(format, str) or format not in BITS:
        raise ArgumentError(f"format is {format!r}; it must be {' or '.join(map(repr, BITS))}")
    return format


def checked_group_size(format: str, value: Any, columns: int) -> int | None:
    size = check.group_size(value)
    if fixed := FIXED_GROUPS.get(format):
        if size not in (fixed, DEFAULT_GROUP_SIZE):
            raise ArgumentError(f"group_size is {value}; for {format} it must be {fixed}")
        return fixed
    if size is None or is_group_size(size):
        return size
    if size >= columns:
        return None
    raise ArgumentError(f"group_size is {size}; it must be {GROUP_SIZES}, or None for per channel")


def checked_codes(format: str, value: Any) -> Tensor:
    is_fp8 = format in FP8_FORMATS
    dtypes = (*check.INTEGERS, minifloats.E4M3) if is_fp8 else check.INTEGERS
    codes = check.matrix("codes", value, dtypes, "N, K")
    if codes.dtype == minifloats.E4M3:
        codes = codes.view(torch.uint8)
    check.in_range("codes", codes, 2 ** BITS[format])
    codes = codes.to(torch.uint8)
    # The two NaNs are the largest unsigned and the largest signed byte.
    if is_fp8 and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise ArgumentError("codes holds an e4m3 NaN; its values must be finite")
    return codes


def checked_scales(format: str, value: Any) -> Tensor:
    if format not in FIXED_GROUPS:
        scales = check.matrix("scales", value, check.FLOATS, "N, groups")
        check.finite("scales", scales)
        return scales
    dtype = minifloats.E8M0 if format in MX_CODES else minifloats.E4M3
    bits = check.matrix("scales", value, (torch.uint8, dtype), "N, groups").view(torch.uint8)
    largest = int(bits.max())
    if format in MX_CODES:
        if largest == minifloats.E8M0_NAN:
            raise ArgumentError("scales holds an e8m0 NaN; its values must be finite")
        return bits
    if largest >= minifloats.E4M3_NAN:  # the negative values lie above it
        raise ArgumentError(
            f"scales holds {float(bits.max().view(dtype))}; "
            "its values must be finite and not negative"
        )
    return bits.view(dtype)


def checked_zeros(format: str, value: Any, scales: Tensor) -> Tensor:
    if format not in INTEGER_FORMATS:
        raise ArgumentError(f"zeros is given; for {format} it must be None")
    zeros = check.tensor("zeros", value, (*check.INTEGERS, *check.FLOATS))
    check.matches("zeros", zeros, scales.shape, "zeros must match scales")
    if zeros.is_floating_point():
        check.finite("zeros", zeros)
        return zeros
    check.in_range("zeros", zeros, 2 ** BITS[format])
    return zeros.to(torch.uint8)


def checked_global_scale(format: str, value: Any, codes: Tensor) -> Tensor | None:
    if format != "nvfp4":
        if value is not None:
            raise ArgumentError(f"global_scale is given; for {format} it must be None")
        return None
    value = 1.0 if value is None else value
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(value, dtype=torch.float64, device=codes.device)
    elif not isinstance(value, Tensor):
        raise ArgumentTypeError(f"global_scale is {value!r}; it must be a float or a tensor")
    scale = check.tensor("global_scale", value, (*check.FLOATS, torch.float64)).float()
    experts = codes.shape[:-2]
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(experts).contiguous()
    elif scale.shape[:1] == experts and scale.numel() == math.prod(experts):
        scale = scale.reshape(experts)
    check.matches("global_scale", scale, experts, "each matrix has one global scale")
    check.finite("global_scale", scale)
    return scale
