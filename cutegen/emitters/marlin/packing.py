"""The packed weight format. The packer and the kernels both take it from here.

A weight is cut into blocks of 64 channels by 128 columns, stored as
[expert, n / 64, k / 128, byte]. A block holds its codes, then its group scales, then its zero
points, so one bulk copy fetches it all. Codes lie in the order in which 128 threads hand them to
the tensor cores.

In two cases the blocks hold only codes, and each 64 channels have a separate table with one row of
scales and zero points per group. Per-channel float zero points would otherwise repeat in every
block. A tensor-parallel shard of an act-order weight (GPTQ's `g_idx`) has groups of uneven sizes,
so each column must look its group up.

For act-order, the `visits` tensor lists the kernel's K steps. Each step gives a block, a window of
the table's rows, and each column's row in that window. A block with more groups than a window holds
takes several steps, and in each of them x is zero in the columns that belong to the others.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import pycute

from cutegen._errors import ArgumentError

VERSION = 2
SUB_TILE_CHANNELS = 64
BLOCK = 128  # columns
PAIRS = SUB_TILE_CHANNELS // 2  # a thread's two rows of the operand are adjacent channels

BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4, "mxfp8": 8}
CODES = tuple(BITS)  # stored headers number them in this order
LOOKUP = 1  # as a group's size: each column names its group
SMALL_GROUPS = (16, 32, 64)  # every other group size is a multiple of BLOCK
GROUP_SIZES = "16, 32, 64, a multiple of 128"  # for messages
GROUPS = (LOOKUP, *SMALL_GROUPS, BLOCK, None)
ZEROS = (None, "int", "float")
FIXED_GROUPS = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32}  # these formats' scales are bytes
MX_CODES = ("mxfp4", "mxfp8")  # their scales are E8M0 exponents

# An act-order K step has a byte for each column's row of the window, ordered by (lane % 4, MMA
# step, column). Four words follow: its block, the window's first row, its number of rows, and 0.
VISIT_WORDS = BLOCK // 4 + 4
_WINDOW_BYTES = 3072


def is_group_size(size: int) -> bool:
    return size in SMALL_GROUPS or (size > 0 and size % BLOCK == 0)


@dataclass(frozen=True)
class Packing:
    block_shape = SUB_TILE_CHANNELS, BLOCK

    code: str
    group: int | None  # columns per scale; None if a channel has only its fp32 scale
    zeros: str | None = None

    def __post_init__(self) -> None:
        groups = (FIXED_GROUPS[self.code], LOOKUP) if self.code in FIXED_GROUPS else GROUPS
        zeros = ZEROS if self.code.startswith("int") else (None,)
        if self.code not in CODES or self.group not in groups or self.zeros not in zeros:
            raise ArgumentError(f"{self!r} is not a packed format")

    def __str__(self) -> str:
        group = f"g{self.group}" if self.group else "channel"
        if self.group is not None and self.group == FIXED_GROUPS.get(self.code):
            group = ""
        return self.code + group + (f"z{self.zeros}" if self.zeros else "")

    @classmethod
    def parse(cls, text: str) -> "Packing":
        found = re.fullmatch(
            rf"({'|'.join(CODES)})(?:g(\d{{1,9}})|channel)?(?:z(int|float))?", text
        )
        if found is None:
            raise ArgumentError(f"{text!r} is not a packed format")
        return cls(found[1], int(found[2]) if found[2] else FIXED_GROUPS.get(found[1]), found[3])

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def groups(self) -> int:
        """The number of groups in a block, or in a row of the table."""
        return 1 if self.lookup else BLOCK // (self.group or BLOCK)

    @property
    def lookup(self) -> bool:
        return self.group == LOOKUP

    @property
    def code_bytes(self) -> int:
        return SUB_TILE_CHANNELS * BLOCK * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        """The size of the scales, as [pair, group, channel of the pair] in fp16, or as bytes."""
        return (
            SUB_TILE_CHANNELS * self.groups * (1 if self.code in FIXED_GROUPS else 2)
            if self.group
            else 0
        )

    @property
    def zero_bytes(self) -> int:
        """The size of the zero points, in the scales' order. They are fp16 or as wide as codes."""
        return (
            SUB_TILE_CHANNELS
            * self.groups
            * {None: 0, "int": self.bits, "float": 16}[self.zeros]
            // 8
        )

    @property
    def row_bytes(self) -> int:
        """The size of a row of the table, or 0 if there is no table."""
        tabled = self.lookup or (self.group is None and self.zeros == "float")
        return self.scale_bytes + self.zero_bytes if tabled else 0

    @property
    def window_rows(self) -> int:
        return _WINDOW_BYTES // self.row_bytes if self.lookup else 1

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes - self.row_bytes

    @property
    def code_order(self) -> pycute.Layout:
        """The layout from a code's index in its block to channel * 128 + column.

        A thread reads 16 bytes at a time. Each word's halves line up with the halves of the operand
        registers, so one mask takes both values of a register.
        """
        channel, far, odd = (2, BLOCK), (2, 8), (2, 1)  # among a thread's eight values of a step
        steps = 16 // self.bits  # the 16-column MMA steps in 16 bytes
        word = [channel, far, odd] if self.bits == 4 else [channel, odd, far]
        thread = [(4, 2), (PAIRS, 2 * BLOCK)]
        modes = [*word, (steps, 16), *thread, (BLOCK // 16 // steps, 16 * steps)]
        shape, stride = zip(*modes, strict=True)
        return pycute.Layout(shape, stride)


class Header(NamedTuple):
    """A packed weight's fields that are not tensors. They pass through a torch op as a string."""

    packing: Packing
    n: int
    k: int
    k_offset: int  # packed columns ahead of the first real one

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @staticmethod
    @cache
    def parse(text: str) -> "Header":
        packing, *sizes = text.split(":")
        return Header(Packing.parse(packing), *map(int, sizes))
