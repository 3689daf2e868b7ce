"""What a kernel uses of Blackwell, as lines of text, and the lines that calibration vouches for."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from blackwell.ptx import UnmodelledError

RECORD = Path(__file__).with_name("calibrated.txt")
# The descriptor's accumulator type, operand types, transpose bits, N and M.
_KNOWN_INSTRUCTION_BITS = 3 << 4 | 7 << 7 | 7 << 10 | 3 << 15 | 63 << 17 | 31 << 24


def descriptor_uses(form: str, instruction: int, a: int, b: int) -> set[str]:
    """Return the values in a tcgen05.mma's instruction descriptor and shared-memory descriptors.

    Addresses and strides are left out, since the model computes with them as with any number.
    """
    _, _, group, kind = form.partition(",")[0].split(".")
    types = instruction >> 7 & 7, instruction >> 10 & 7, instruction >> 4 & 3
    uses = {
        f"{group}: M = {(instruction >> 24 & 31) * 16}, N = {(instruction >> 17 & 63) * 8}",
        f"{kind}: the type codes of A, B and D are {types}",
        f"{kind}: the other instruction bits are {instruction & ~_KNOWN_INSTRUCTION_BITS:#x}",
    }
    for name, descriptor, transpose_bit in (("A", a, 15), ("B", b, 16)):
        order = "MN-major" if instruction >> transpose_bit & 1 else "K-major"
        if name == "A" and "tensor memory" in form:
            uses.add(f"{kind}: A is {order} in tensor memory")
        else:
            swizzle, version = descriptor >> 61, descriptor >> 46 & 3
            rest = descriptor & ~(7 << 61 | 3 << 46 | 0x3FFF_3FFF_3FFF)
            modes = f"swizzle code {swizzle}, version {version} and other bits {rest:#x}"
            uses.add(f"{kind}: {name} is {order} with {modes}")
    return uses


@cache
def recorded() -> frozenset[str]:
    return frozenset(x for x in RECORD.read_text().splitlines() if not x.startswith("#"))


def require(kernel: str, uses: Iterable[str]) -> None:
    if unknown := sorted(set(uses) - recorded()):
        raise UnmodelledError(
            f"{kernel} uses what no calibration kernel exercises: {'; '.join(unknown)}. Add one of "
            "CUTLASS's kernels that does to tests/blackwell/kernels.py"
        )
