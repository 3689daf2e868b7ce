"""The unpacked quantized weight, which the importers make and the packer reads."""

import copy

import torch
from torch import Tensor
from typing_extensions import Self

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import as_int, ceil_div
from cutegen.emitters.marlin.packing import BITS, FIXED_GROUPS, MX_CODES
from cutegen.quant import checkpoint_tensors as check
from cutegen.quant import minifloats
from cutegen.quant.checkpoints import Importers
from cutegen.quant.tiles import Tile
from cutegen.quant.weight_checks import (
    DEFAULT_GROUP_SIZE,
    FP8_FORMATS,
    INTEGER_FORMATS,
    checked_codes,
    checked_format,
    checked_global_scale,
    checked_group_size,
    checked_scales,
    checked_zeros,
)


class QuantizedWeight(Importers):
    """A quantized weight of shape [N, K], or [E, N, K] for experts, with one code per element.

    An element's value is `(code - zero) * scale`, and a group of columns shares one scale and zero
    point. Most weights come from `quantize_weight` or from an importer such as `from_gptq`. Pass
    one to `pack_weight` or `pack_experts` before use.

    The constructor reads every tensor to check it, and shares its memory where no conversion is
    needed. Each argument is also an attribute. G is the number of groups; the last may be partial.

    Args:
        format: "int4", "int8", "fp8", "mxfp8", "mxfp4" or "nvfp4".
        codes: [..., N, K] unsigned integers, or the bits of the format's floats, in any integer
            dtype. "fp8" and "mxfp8" also take float8_e4m3fn. They are kept as uint8.
        scales: [..., N, G] in fp16, bf16 or fp32. For "mxfp8" and "mxfp4" they are float8_e8m0fnu
            and for "nvfp4" float8_e4m3fn, or either's bits as uint8.
        zeros: [..., N, G] integer or floating-point zero points, for "int4" and "int8" only. None
            means 8 for int4 and 128 for int8.
        group_size: Columns that share a scale: 16, 32, 64 or a multiple of 128. None, -1 or any
            other size of at least K means one scale per output channel, and is kept as None. So is
            the size of an integer or FP8 weight with G = 1. MX formats have 32, and NVFP4 16.
        g_idx: [..., K], or one [K] for all experts: each column's group under GPTQ's act-order. A
            group may then have any number of columns. The plain order is kept as None.
        group_offset: Columns of the first group that a shard cut off. Column k is in group
            `(k + group_offset) // group_size`.
        global_scale: For "nvfp4" only, a further fp32 factor: one value, or one for each expert.
            The default is 1.

    Raises:
        ArgumentError: A tensor has the wrong dtype, shape or device, or holds a NaN or an
            infinity; or a code, zero point or group is out of range.

    Examples:
        >>> codes = torch.full((64, 256), 11, dtype=torch.uint8)
        >>> weight = cutegen.QuantizedWeight("int4", codes, torch.full((64, 2), 0.5))
        >>> weight.shape, weight.device
        (torch.Size([64, 256]), device(type='cpu'))
        >>> weight.dequantize()[0, 0]  # (11 - 8) * 0.5
        tensor(1.5000)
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
        self.codes = checked_codes(format, codes)
        self.scales = checked_scales(format, scales)
        self.zeros = None if zeros is None else checked_zeros(format, zeros, self.scales)
        self.global_scale = checked_global_scale(format, global_scale, self.codes)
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
        """The weight's shape, [N, K] or [E, N, K]."""
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        """The device that holds the weight's tensors."""
        return self.codes.device

    def to(self, device: torch.device | str | int) -> Self:
        """Return the weight on another device.

        Args:
            device: Where to put its tensors. Those that are already there are shared.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "int4").to("cuda")
        """
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(moved, name, value.to(device=device))
        return moved

    def groups(self) -> Tensor:
        """Return each column's group, as int64 [..., K].

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "int4", group_size=128)
            >>> weight.groups()[126:130]
            tensor([0, 0, 1, 1])
        """
        if self.g_idx is not None:
            return self.g_idx.long()
        columns = torch.arange(self.shape[-1], device=self.device) + self.group_offset
        groups = columns // (self.group_size or self.shape[-1])
        return groups.repeat(*self.shape[:-2], 1)

    def dequantize(self) -> Tensor:
        """Return the weight's values, as fp32 [..., N, K] on its own device.

        Examples:
            >>> values = torch.rand(64, 256)
            >>> weight = cutegen.quantize_weight(values, "int8")
            >>> torch.allclose(weight.dequantize(), values, atol=1 / 127)
            True
        """
        if len(self.shape) == 3:  # One expert at a time keeps the intermediates small.
            result = torch.empty(self.shape, dtype=torch.float32, device=self.device)
            for expert in range(self.shape[0]):
                result[expert] = self.shard(0, expert, expert + 1)._dequantize()[0]
            return result
        return self._dequantize()

    def shard(self, dim: int, start: int, stop: int) -> Self:
        """Return a slice of the weight, made of views, for tensor or expert parallelism.

        A shard of K may start or end inside a group. It keeps the scales of the groups that it
        touches, or with `g_idx` those of all groups.

        Args:
            dim: The dimension to slice: E, N or K. Negative values count from the end.
            start: The first index to keep.
            stop: One past the last index to keep.

        Returns:
            A weight whose values equal the same slice of `dequantize()`.

        Raises:
            ArgumentError: `dim` is out of range, or the slice is empty or out of range.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(64, 256), "int4")
            >>> shard = weight.shard(-1, 96, 192)
            >>> torch.equal(shard.dequantize(), weight.dequantize()[:, 96:192])
            True
        """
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

    def _tile_of_codes(self, tile: Tile, rows: Tensor | None) -> Tensor:
        return tile.of(self.codes, rows)

    def _dequantize(self) -> Tensor:
        groups = self.groups().unsqueeze(-2).expand(self.shape)
        if self.format in INTEGER_FORMATS:
            values = self.codes.float()
            center = 2 ** (BITS[self.format] - 1)
            values -= center if self.zeros is None else self.zeros.gather(-1, groups)
        elif self.format in FP8_FORMATS:
            values = self.codes.view(minifloats.E4M3).float()
        else:
            values = minifloats.decode_e2m1(self.codes)
        scales = minifloats.decode_e8m0(self.scales) if self.format in MX_CODES else self.scales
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
            # The first shard of K may come with the scales of all groups. Drop the unused ones.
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
    """Return the weight with an expert dimension, adding one of size 1 if it has none."""
    if len(weight.shape) == 3:
        return weight
    stack = copy.copy(weight)
    vars(stack).update({k: v[None] for k, v in vars(weight).items() if isinstance(v, Tensor)})
    return stack
