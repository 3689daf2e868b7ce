"""What goes into the compiler and what comes out."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """One generated kernel."""

    name: str
    cuda: str  # the kernel itself, in CuTe C++ or in the DSL
    binding: str
    include_dir: Path  # the headers that `cuda` names in quotes
    shared_bytes: int  # dynamic shared memory, which the compiler's report cannot know
    language: str = "cpp"
    # What a DSL kernel's binding assumes of its cubin: its symbol, and its parameters' sizes.
    entry_point: str = ""
    parameter_bytes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Report:
    """A kernel's resource use and warnings, as ptxas reports them."""

    registers: int
    stack_bytes: int
    spill_bytes: int
    warnings: tuple[str, ...]

    @property
    def faults(self) -> tuple[str, ...]:
        """The spills, stack use and ptxas warnings, each of which slows the kernel down."""
        memory = ((self.spill_bytes, "are spilled"), (self.stack_bytes, "live on the stack"))
        return (*(f"{count} bytes {what}" for count, what in memory if count), *self.warnings)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    log: str

    @property
    def report(self) -> Report:
        def most(pattern: str) -> int:
            return max(map(int, re.findall(pattern, self.log)), default=0)

        return Report(
            registers=most(r"Used (\d+) registers"),
            stack_bytes=most(r"(\d+) bytes stack frame"),
            spill_bytes=most(r"(\d+) bytes spill stores"),
            warnings=tuple(re.findall(r"^.*(?:Performance Loss|\(C75\d\d\)).*$", self.log, re.M)),
        )
