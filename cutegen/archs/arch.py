"""The description of an SM target's hardware."""

import enum
from dataclasses import dataclass

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WGMMA_M = 64
MMA_M = 16  # the rows of one mma.sync
BASIC_WGMMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the others in extra headers
# The driver keeps this much of an SM's shared memory for each resident CTA.
RESERVED_SHARED_BYTES = 1024


class Feature(enum.Enum):
    """A hardware feature that kernels may use. Every target has cp.async and mma.sync."""

    FP8_CONVERSIONS = "FP8 conversions"
    FP8_MMA_SYNC = "FP8 mma.sync"
    TMA = "TMA"
    CLUSTERS = "clusters"
    DEPENDENT_LAUNCH = "programmatic dependent launch"
    REGISTER_REALLOCATION = "setmaxnreg"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"
    BLOCK_SCALED_MMA = "block-scaled mma.sync"


@dataclass(frozen=True, eq=False, kw_only=True)
class Chip:
    """A compute capability that the compiler makes machine code for."""

    name: str
    cards: str
    capability: tuple[int, int]
    code: str  # the compiler's name for the chip
    oldest_cuda: tuple[int, int]
    sm_count: int  # the first card's, which is assumed when there is no GPU to ask
    tegra: bool = False  # NVIDIA's binary compatibility between minor versions excludes Tegra

    def loads(self, other: "Chip") -> bool:
        """Whether this chip runs machine code that was compiled for the other."""
        family = self.capability[0] == other.capability[0] and not other.code.endswith("a")
        compatible = family and not (self.tegra or other.tegra)
        return self is other or (compatible and self.capability > other.capability)


@dataclass(frozen=True, eq=False, kw_only=True)
class Arch(Chip):
    """A target: a chip that has its own kernels."""

    shared_bytes: int  # the most shared memory that one CTA may use
    features: frozenset[Feature] = frozenset()
    emulated: frozenset[Feature] = frozenset()  # these compile too, but run slowly
    # Only opt-in schedules use these, so a chip without them still runs the target's other kernels.
    opt_in: frozenset[Feature] = frozenset()
    prefetch_lines: bool = True  # cp.async carries the L2::128B hint
    evict_first_keys: bool = False  # attention marks keys that it reads once to leave L2 first
    relatives: tuple[Chip, ...] = ()  # chips that use this target's kernels

    def lacks(self, other: "Arch") -> list[str]:
        """Return the features and shared memory that this target lacks for the other's kernels."""
        missing = sorted(x.value for x in other.features - self.features - self.emulated)
        shared = f"{other.shared_bytes // 1024} KB of shared memory"
        return [*missing, shared] if other.shared_bytes > self.shared_bytes else missing

    def shared_budget(self, resident_ctas: int) -> int:
        """Return the most shared memory per CTA that lets `resident_ctas` CTAs share an SM."""
        per_cta = (self.shared_bytes + RESERVED_SHARED_BYTES) // resident_ctas
        return per_cta // 128 * 128 - RESERVED_SHARED_BYTES
