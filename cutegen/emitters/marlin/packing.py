"""The packed weight format. The packer and the kernels both take it from here.

A weight is cut into blocks of 64 channels by 128 columns, stored as [expert, slab, block, byte]. A
block holds its codes, then its group scales, then its zero points, so one bulk copy fetches it all.
Codes lie in the order in which 128 threads hand them to the tensor cores.

Where blocks would repeat too much, they hold only codes, and each slab has a table with a row of
scales and zero points for each group. That is so for per-channel float zero points, and for groups
of uneven sizes, where each column looks its group up. The kernel then follows a list of visits. A
visit takes one block and a window of the table; a block with more groups than that has several
visits, and each meets zeros in x where a column is another's.
"""

import re
from dataclasses import dataclass

import pycute

from cutegen._errors import ArgumentError

VERSION = 2
SLAB = 64  # channels
BLOCK = 128  # columns
PAIRS = SLAB // 2  # a thread's two rows of the operand are adjacent channels

BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4}
CODES = tuple(BITS)  # stored headers number them in this order
LOOKUP = 1  # as a group's size: each column names its group
SMALL_GROUPS = (16, 32, 64)  # a weight's others are whole blocks
GROUP_SIZES = "16, 32, 64, a multiple of 128"  # for messages
GROUPS = (LOOKUP, *SMALL_GROUPS, BLOCK, None)
ZEROS = (None, "int", "float")
FIXED_GROUPS = {"mxfp4": 32, "nvfp4": 16}

# A visit has a byte for each column's row of the window, in the order of (lane % 4, step, column).
# Then come four words: its block, the window's first row, its number of rows, and 0.
VISIT_WORDS = BLOCK // 4 + 4
_WINDOW_BYTES = 3072


def is_group_size(size: int) -> bool:
    return size in SMALL_GROUPS or (size > 0 and size % BLOCK == 0)


@dataclass(frozen=True)
class Packing:
    block_shape = SLAB, BLOCK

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
        group *= self.group is None or self.group != FIXED_GROUPS.get(self.code)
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
        """In a block, or in a row of the table."""
        return 1 if self.lookup else BLOCK // (self.group or BLOCK)

    @property
    def lookup(self) -> bool:
        return self.group == LOOKUP

    @property
    def code_bytes(self) -> int:
        return SLAB * BLOCK * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        """As [pair, group, channel of the pair]: fp16, or one byte for the FP4 formats."""
        return SLAB * self.groups * (1 if self.code in FIXED_GROUPS else 2) if self.group else 0

    @property
    def zero_bytes(self) -> int:
        """In the scales' order: as wide as the codes, or fp16."""
        return SLAB * self.groups * {None: 0, "int": self.bits, "float": 16}[self.zeros] // 8

    @property
    def row_bytes(self) -> int:
        """Of the table, or 0 if there is none."""
        tabled = self.lookup or (self.group is None and self.zeros == "float")
        return (self.scale_bytes + self.zero_bytes) * tabled

    @property
    def window_rows(self) -> int:
        return _WINDOW_BYTES // self.row_bytes if self.lookup else 1

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes - self.row_bytes

    @property
    def code_order(self) -> pycute.Layout:
        """From a code's place in its block to channel * 128 + column.

        A thread reads 16 bytes at a time. Each word's halves line up with the halves of the operand
        registers, so one mask takes both values of a register.
        """
        channel, far, odd = (2, BLOCK), (2, 8), (2, 1)  # among a thread's eight values of a step
        steps = 16 // self.bits  # of 16 columns, in 16 bytes
        word = [channel, far, odd] if self.bits == 4 else [channel, odd, far]
        thread = [(4, 2), (PAIRS, 2 * BLOCK)]
        modes = [*word, (steps, 16), *thread, (BLOCK // 16 // steps, 16 * steps)]
        shape, stride = zip(*modes, strict=True)
        return pycute.Layout(shape, stride)
