"""Weights as the Marlin kernels read them, and as users store them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from cutegen._errors import ArgumentError, ArgumentTypeError
from cutegen._numbers import ceil_div, round_up
from cutegen.emitters.marlin.packing import (
    BLOCK,
    CODES,
    SUB_TILE_CHANNELS,
    VERSION,
    VISIT_WORDS,
    ZEROS,
    Header,
    Packing,
)
from cutegen.quant.blockwise import BlockwiseWeight
from cutegen.quant.row_major import RowMajorWeight

Device = torch.device | str | int


class Parts(NamedTuple):
    """A packed weight as a torch op takes it. emitters/marlin/packing.py has the format."""

    text: str
    blocks: Tensor  # uint8 [experts, 64-channel sub-tiles, k_blocks, block bytes]
    channel_scale: Tensor  # fp32 [experts, pairs of channels or 1, 2]
    order: Tensor | None  # int32 [experts, columns that the kernel reads]: the column of x, or -1
    table: Tensor | None  # uint8 [experts, 64-channel sub-tiles, groups, row bytes]
    visits: Tensor | None  # int32 [experts, act-order K steps, words]

    @property
    def header(self) -> Header:
        return Header.parse(self.text)

    def tensors(self) -> dict[str, Tensor]:
        return {k: value for k, value in self._asdict().items() if isinstance(value, Tensor)}


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A weight in the Marlin kernels' format, for every target, batch size and 16-bit dtype.

    Make one with `pack_weight` or `from_state_dict`, not with the constructor.

    Attributes:
        shape: The weight's logical shape, (N, K) or (E, N, K).

    Examples:
        >>> packed = cutegen.pack_weight(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
        >>> packed.shape, packed.device, packed.nbytes
        ((64, 256), device(type='cpu'), 8456)
    """

    _parts: Parts
    shape: tuple[int, ...] = field(kw_only=True)  # [N, K] or [E, N, K]

    @property
    def device(self) -> torch.device:
        """The device that holds the packed tensors."""
        return self._parts.blocks.device

    @property
    def nbytes(self) -> int:
        """The packed tensors' size in bytes, with scales and padding."""
        return sum(tensor.nbytes for tensor in self._parts.tensors().values())

    def __repr__(self) -> str:
        packing = self._parts.header.packing
        return f"PackedWeight({packing}, shape={list(self.shape)}, device='{self.device}')"

    def to(self, device: Device) -> "PackedWeight":
        """Return the weight on another device.

        Args:
            device: Where to put its tensors. Those that are already there are shared.

        Examples:
            >>> packed = cutegen.pack_weight(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
            >>> packed = packed.to("cuda")
        """
        return self.from_state_dict({name: t.to(device) for name, t in self.state_dict().items()})

    def copy_(self, other: "PackedWeight") -> "PackedWeight":
        """Copy another weight's values in place, so that captured CUDA graphs see them.

        Args:
            other: A weight of the same shape and packed format, on any device.

        Returns:
            This weight.

        Raises:
            ArgumentError: `other` is packed differently. Nothing has been copied.

        Examples:
            >>> weights = [cutegen.quantize_weight(torch.randn(64, 256), "int4") for _ in range(2)]
            >>> old, new = map(cutegen.pack_weight, weights)
            >>> old.copy_(new) is old
            True
        """
        _copy(self, other)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Return the weight as plain tensors, for `torch.save` or safetensors.

        They share the weight's memory. The first number of `header` is the format's version.

        Examples:
            >>> packed = cutegen.pack_weight(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
            >>> list(packed.state_dict())
            ['header', 'blocks', 'channel_scale']
        """
        packing, n, k, k_offset = self._parts.header
        kinds = CODES.index(packing.code), packing.group or 0, ZEROS.index(packing.zeros)
        header = torch.tensor([VERSION, *kinds, n, k, k_offset, len(self.shape)], device="cpu")
        return {"header": header, **self._parts.tensors()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "PackedWeight":
        """Open what `state_dict` returned, in this release or in any earlier one.

        Args:
            state: The tensors, which the result uses without a copy if their format is current.

        Raises:
            ArgumentError: The state is incomplete, damaged or from a later release.

        Examples:
            >>> packed = cutegen.pack_weight(cutegen.quantize_weight(torch.randn(64, 256), "int4"))
            >>> cutegen.PackedWeight.from_state_dict(packed.state_dict()).shape
            (64, 256)
        """
        missing = [name for name in ("header", "blocks", "channel_scale") if name not in state]
        if missing:
            raise ArgumentError(f"state has no {missing[0]!r}; it must come from state_dict()")
        numbers = state["header"].flatten().tolist()
        if not numbers or numbers[0] not in range(1, VERSION + 1):
            raise ArgumentError(
                f"header is {numbers}; this release reads packed formats 1 to {VERSION}, "
                "its first number"
            )
        try:
            _, code, group, zeros, n, k, k_offset, rank = numbers
            header = Header(Packing(CODES[code], group or None, ZEROS[zeros]), n, k, k_offset)
            if min(numbers) < 0 or rank not in (2, 3):
                raise ValueError
        except (ValueError, IndexError, TypeError):
            raise ArgumentError(f"header is {numbers}, which is damaged") from None
        parts = Parts._make([str(header), *map(state.get, Parts._fields[1:])])
        if numbers[0] == 1:
            parts = _from_format_1(parts)
        check_packed(parts)
        if rank == 2 and len(parts.blocks) != 1:
            raise ArgumentError(
                f"header is {numbers}, which is one matrix's, but blocks holds {len(parts.blocks)}"
            )
        return cls(parts, shape=(len(parts.blocks), n, k)[-rank:])


AnyWeight = PackedWeight | BlockwiseWeight | RowMajorWeight


def open_weight(whole: Mapping[str, Tensor], prefix: str) -> AnyWeight:
    """Open the weight, in any packed format, whose tensors have this prefix in a state."""
    if f"{prefix}header" not in whole:
        raise ArgumentError(
            f"state has no '{prefix}header'; it must come from this class's state_dict()"
        )
    state = under(whole, prefix)
    if "values" in state:
        return RowMajorWeight.from_state_dict(state)
    return (BlockwiseWeight if "codes" in state else PackedWeight).from_state_dict(state)


@dataclass(frozen=True, eq=False, repr=False)
class PackedExperts:
    """An MoE layer's gate, up and down weights and their biases, packed for `fused_moe`.

    Make one with `pack_experts` or `from_state_dict`, not with the constructor.

    Examples:
        >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128), "int4")
        >>> experts = cutegen.pack_experts(weight, weight, weight)
        >>> experts.device, experts.nbytes
        (device(type='cpu'), 104448)
    """

    _up: AnyWeight
    _down: AnyWeight
    _up_bias: Tensor | None  # fp32, in the order of _up's channels
    _down_bias: Tensor | None

    @property
    def device(self) -> torch.device:
        """The device that holds the packed tensors."""
        return self._up.device

    @property
    def nbytes(self) -> int:
        """The packed tensors' size in bytes, with scales, biases and padding."""
        biases = [bias.nbytes for bias in (self._up_bias, self._down_bias) if bias is not None]
        return self._up.nbytes + self._down.nbytes + sum(biases)

    def __repr__(self) -> str:
        return f"PackedExperts(up={self._up!r}, down={self._down!r})"

    def to(self, device: Device) -> "PackedExperts":
        """Return the experts on another device.

        Args:
            device: Where to put their tensors. Those that are already there are shared.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128), "int4")
            >>> experts = cutegen.pack_experts(weight, weight, weight).to("cuda")
        """
        return self.from_state_dict({name: t.to(device) for name, t in self.state_dict().items()})

    def copy_(self, other: "PackedExperts") -> "PackedExperts":
        """Copy other experts' values in place, so that captured CUDA graphs see them.

        Args:
            other: Experts with the same shapes, packed format and biases, on any device.

        Returns:
            These experts.

        Raises:
            ArgumentError: `other` is packed differently. Nothing has been copied.

        Examples:
            >>> weights = [cutegen.quantize_weight(torch.randn(4, 64, 64), "fp8") for _ in range(2)]
            >>> old, new = (cutegen.pack_experts(w, w, w) for w in weights)
            >>> old.copy_(new) is old
            True
        """
        _copy(self, other)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Return the experts as plain tensors that share their memory, to save with any tool.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128), "int4")
            >>> list(cutegen.pack_experts(weight, weight, weight).state_dict())[:3]
            ['up.header', 'up.blocks', 'up.channel_scale']
        """
        state: dict[str, Tensor] = {}
        projections = ("up", self._up, self._up_bias), ("down", self._down, self._down_bias)
        for prefix, weight, bias in projections:
            tensors = weight.state_dict() | ({} if bias is None else {"bias": bias})
            state |= {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "PackedExperts":
        """Open what `state_dict` returned, in this release or in any earlier one.

        Args:
            state: The tensors, which the result uses without a copy if their format is current.

        Raises:
            ArgumentError: The state is incomplete, damaged or from a later release.

        Examples:
            >>> weight = cutegen.quantize_weight(torch.randn(4, 128, 128), "int4")
            >>> state = cutegen.pack_experts(weight, weight, weight).state_dict()
            >>> experts = cutegen.PackedExperts.from_state_dict(state)
        """
        up, down = (open_weight(state, prefix) for prefix in ("up.", "down."))
        if type(up) is not type(down):
            raise ArgumentError(f"state holds {up!r} and {down!r}; both must have one format")
        return cls(up, down, state.get("up.bias"), state.get("down.bias"))


def _from_format_1(parts: Parts) -> Parts:
    """Migrate format 1, which repeated per-channel float zero points in every block, to a table."""
    packing, blocks = parts.header.packing, parts.blocks
    if not packing.row_bytes or blocks.dim() != 4:
        return parts
    codes, table = blocks[..., : packing.block_bytes], blocks[:, :, :1, packing.block_bytes :]
    dense = torch.contiguous_format
    return parts._replace(
        blocks=codes.clone(memory_format=dense), table=table.clone(memory_format=dense)
    )


def check_packed(parts: Parts) -> None:
    """Check a packed weight's dtypes and shapes, which the kernels trust."""
    packing, n, k, k_offset = parts.header
    experts, subtiles = (
        parts.blocks.shape[0] if parts.blocks.dim() else 0,
        ceil_div(n, SUB_TILE_CHANNELS),
    )
    columns = k if parts.order is None else parts.order.shape[-1]
    if min(n, columns) < 1 or k_offset < 0 or k_offset % 8 or columns % 8:
        raise ArgumentError(f"the packed header {parts.text} is damaged")
    pairs = 1 if packing.group else round_up(n, 8) // 2
    steps = ceil_div(k_offset + columns, BLOCK)
    k_blocks = ceil_div(k, BLOCK) if packing.lookup else steps
    expected: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "blocks": (torch.uint8, (experts, subtiles, k_blocks, packing.block_bytes)),
        "channel_scale": (torch.float32, (experts, pairs, 2)),
    }
    given = parts.tensors()
    if "order" in given:
        expected["order"] = torch.int32, (experts, columns)
    if packing.row_bytes:
        rows = parts.table.shape[2:3] if packing.lookup and parts.table is not None else ()
        expected["table"] = torch.uint8, (experts, subtiles, max((1, *rows)), packing.row_bytes)
    if packing.lookup:
        expected["visits"] = torch.int32, (experts, steps, VISIT_WORDS)
    if given.keys() != expected.keys():
        raise ArgumentError(f"the tensors are {list(given)}; {packing} has {list(expected)}")
    for name, (dtype, shape) in expected.items():
        if (given[name].dtype, tuple(given[name].shape)) != (dtype, shape):
            raise ArgumentError(
                f"{name} is {given[name].dtype} {list(given[name].shape)}; "
                f"it must be {dtype} {list(shape)}"
            )


def under(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def outline(state: Mapping[str, Tensor]) -> dict[str, object]:
    """Return the headers and shapes, which two states must share for one to be copied in place."""
    return {name: x.tolist() if name.endswith("header") else x.shape for name, x in state.items()}


def _copy(own: PackedWeight | PackedExperts, other: PackedWeight | PackedExperts) -> None:
    if not isinstance(other, type(own)):
        raise ArgumentTypeError(
            f"other is of type {type(other).__name__}; it must be a {type(own).__name__}"
        )
    target, source = own.state_dict(), other.state_dict()
    if outline(target) != outline(source):
        raise ArgumentError(f"other is {other!r}; it must be packed just like {own!r}")
    for name, tensor in target.items():
        tensor.copy_(source[name])
