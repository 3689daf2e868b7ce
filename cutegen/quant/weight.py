"""A quantised weight with one code per element: what importers make and the packer reads."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int, ceil_div
from cutegen.emitters.marlin.packing import BITS, FIXED_GROUPS, GROUP_SIZES, is_group_size
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant import minifloats
from cutegen.quant.checkpoints import Importers

INTEGER_FORMATS = ("int4", "int8")
DEFAULT_GROUP_SIZE = 128


class QuantizedWeight(Importers):
    """A weight of shape [N, K] or [E, N, K]: (code - zero) * scale, in groups of columns.

    Construction reads the tensors to check them, and shares their memory where it can.
    """

    def __init__(
        self,
        format: str,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        group_size: int | None = DEFAULT_GROUP_SIZE,
        *,
        g_idx: Tensor | None = None,
        group_offset: int = 0,
        global_scale: Tensor | float | None = None,
    ) -> None:
        self.format = checked_format(format)
        check.one_device(
            codes=codes, scales=scales, zeros=zeros, g_idx=g_idx, global_scale=global_scale
        )
        self.codes = _codes(format, codes)
        self.scales = _scales(format, scales)
        self.zeros = None if zeros is None else _zeros(format, zeros, self.scales)
        self.global_scale = _global_scale(format, global_scale, self.codes)
        self.g_idx: Tensor | None = None
        self.group_offset = as_int("group_offset", group_offset, minimum=0)
        self.group_size = checked_group_size(format, group_size, self.shape[-1])
        if self.group_offset:
            self._check_offset(has_g_idx=g_idx is not None)
        if g_idx is None or self.group_size is None:
            expected = (*self.shape[:-1], self._plain_group_count())
            check.shape("scales", self.scales, expected, "[..., N, groups]")
        if g_idx is not None:
            self._take_g_idx(g_idx)
        if self.scales.shape[-1] == 1 and format not in FIXED_GROUPS:
            self.group_size, self.group_offset, self.g_idx = None, 0, None

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> Self:
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(moved, name, value.to(device=device))
        return moved

    def groups(self) -> Tensor:
        """The group of each column: int64 [..., K]."""
        if self.g_idx is not None:
            return self.g_idx.long()
        columns = torch.arange(self.shape[-1], device=self.device) + self.group_offset
        groups = columns // (self.group_size or self.shape[-1])
        return groups.repeat(*self.shape[:-2], 1)

    def dequantize(self) -> Tensor:
        """The weight in fp32, [..., N, K]."""
        if self.codes.ndim == 3:  # an expert at a time keeps the intermediates small
            result = torch.empty(self.shape, dtype=torch.float32, device=self.device)
            for expert in range(self.shape[0]):
                result[expert] = self.shard(0, expert, expert + 1)._dequantize()[0]
            return result
        return self._dequantize()

    def shard(self, dim: int, start: int, stop: int) -> Self:
        """The part from `start` to `stop` along `dim`, as views. On K it may cut a group."""
        rank = self.codes.ndim
        dim, start, stop = as_int("dim", dim), as_int("start", start), as_int("stop", stop)
        if not -rank <= dim < rank:
            raise ArgumentError(f"dim is {dim}; it must be {-rank} to {rank - 1}")
        if not 0 <= start < stop <= self.shape[dim]:
            raise ArgumentError(
                f"start is {start} and stop is {stop}; "
                f"they must satisfy 0 <= start < stop <= {self.shape[dim]}"
            )
        dim %= rank
        parts = dict(vars(self))
        cut = ["codes", "scales", "zeros"]
        if dim == rank - 1:
            cut = ["codes"]
            if self.g_idx is not None:
                parts["g_idx"] = self.g_idx[..., start:stop]
            elif self.group_size is not None:
                first, parts["group_offset"] = divmod(start + self.group_offset, self.group_size)
                kept = slice(first, ceil_div(stop + self.group_offset, self.group_size))
                parts["scales"] = self.scales[..., kept]
                parts["zeros"] = None if self.zeros is None else self.zeros[..., kept]
        elif dim == rank - 3:
            cut += ["g_idx", "global_scale"]
        for name in cut:
            if parts[name] is not None:
                parts[name] = parts[name].narrow(dim, start, stop - start)
        return type(self)(**parts)

    def __repr__(self) -> str:
        fields = [repr(self.format), f"shape={list(self.shape)}", f"group_size={self.group_size}"]
        if self.group_offset:
            fields.append(f"group_offset={self.group_offset}")
        for name in ("scales", "zeros", "g_idx"):
            if (part := getattr(self, name)) is not None:
                fields.append(f"{name}={str(part.dtype).removeprefix('torch.')}{list(part.shape)}")
        return f"QuantizedWeight({', '.join(fields)}, device='{self.device}')"

    def _dequantize(self) -> Tensor:
        groups = self.groups().unsqueeze(-2).expand(self.shape)
        if self.format in INTEGER_FORMATS:
            values = self.codes.float()
            centre = 2 ** (BITS[self.format] - 1)
            values -= centre if self.zeros is None else self.zeros.gather(-1, groups)
        elif self.format == "fp8":
            values = self.codes.view(minifloats.E4M3).float()
        else:
            values = minifloats.decode_e2m1(self.codes)
        scales = minifloats.decode_e8m0(self.scales) if self.format == "mxfp4" else self.scales
        values *= scales.float().gather(-1, groups)
        if self.global_scale is not None:
            values *= self.global_scale[..., None, None]
        return values

    def _plain_group_count(self) -> int:
        return ceil_div(self.shape[-1] + self.group_offset, self.group_size or self.shape[-1])

    def _check_offset(self, has_g_idx: bool) -> None:
        offset = self.group_offset
        if has_g_idx or self.group_size is None:
            raise ArgumentError(f"group_offset is {offset}; it must be 0 per channel or with g_idx")
        if offset >= self.group_size:
            raise ArgumentError(
                f"group_offset is {offset}; it must be less than group_size = {self.group_size}"
            )

    def _take_g_idx(self, g_idx: Tensor) -> None:
        count = self.scales.shape[-1]
        check.shape("scales", self.scales, (*self.shape[:-1], count), "[..., N, groups]")
        g_idx = check.tensor("g_idx", g_idx, check.INTEGERS)
        plain = self.groups()
        if g_idx.shape == plain.shape[-1:]:
            g_idx = g_idx.expand(plain.shape)
        check.shape("g_idx", g_idx, plain.shape, "[..., K]")
        check.in_range("g_idx", g_idx, count)
        if torch.equal(g_idx.long(), plain):
            # A first shard may come with the scales of groups that it has no column of.
            used = self._plain_group_count()
            self.scales = self.scales[..., :used]
            self.zeros = None if self.zeros is None else self.zeros[..., :used]
        else:
            self.g_idx = g_idx.int()


def check_type(name: str, weight: object) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise ArgumentTypeError(
            f"{name} is of type {type(weight).__name__}; it must be a QuantizedWeight"
        )


def stacked(weight: QuantizedWeight) -> QuantizedWeight:
    if len(weight.shape) == 3:
        return weight
    parts: dict[str, Any] = {
        k: v.unsqueeze(0) if isinstance(v, Tensor) else v for k, v in vars(weight).items()
    }
    return QuantizedWeight(**parts)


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


def _codes(format: str, value: Any) -> Tensor:
    dtypes = (*check.INTEGERS, minifloats.E4M3) if format == "fp8" else check.INTEGERS
    codes = check.matrix("codes", value, dtypes, "N, K")
    if codes.dtype == minifloats.E4M3:
        codes = codes.view(torch.uint8)
    check.in_range("codes", codes, 2 ** BITS[format])
    codes = codes.to(torch.uint8)
    # The two NaNs are the largest unsigned and the largest signed byte.
    if format == "fp8" and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise ArgumentError("codes holds an e4m3 NaN; its values must be finite")
    return codes


def _scales(format: str, value: Any) -> Tensor:
    if format not in FIXED_GROUPS:
        scales = check.matrix("scales", value, check.FLOATS, "N, groups")
        check.finite("scales", scales)
        return scales
    dtype = minifloats.E8M0 if format == "mxfp4" else minifloats.E4M3
    bits = check.matrix("scales", value, (torch.uint8, dtype), "N, groups").view(torch.uint8)
    largest = int(bits.max())
    if format == "mxfp4":
        if largest == minifloats.E8M0_NAN:
            raise ArgumentError("scales holds an e8m0 NaN; its values must be finite")
        return bits
    if largest >= minifloats.E4M3_NAN:  # the negative values lie above it
        raise ArgumentError(
            f"scales holds {float(bits.max().view(dtype))}; "
            "its values must be finite and not negative"
        )
    return bits.view(dtype)


def _zeros(format: str, value: Any, scales: Tensor) -> Tensor:
    if format not in INTEGER_FORMATS:
        raise ArgumentError(f"zeros is given; for {format} it must be None")
    zeros = check.tensor("zeros", value, (*check.INTEGERS, *check.FLOATS))
    check.shape("zeros", zeros, scales.shape, "that of scales")
    if zeros.is_floating_point():
        check.finite("zeros", zeros)
        return zeros
    check.in_range("zeros", zeros, 2 ** BITS[format])
    return zeros.to(torch.uint8)


def _global_scale(format: str, value: Any, codes: Tensor) -> Tensor | None:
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
    check.shape("global_scale", scale, experts, "one value for each matrix")
    check.finite("global_scale", scale)
    return scale
