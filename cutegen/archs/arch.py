"""What there is to know about an SM target."""

import enum
from dataclasses import dataclass

from cutegen._errors import UnsupportedError
from cutegen.archs.attention import AttentionMenu
from cutegen.archs.gemm import GemmMenu
from cutegen.archs.marlin import MarlinMenu

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WGMMA_M = 64
BASIC_WGMMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)  # CuTe keeps the others in extra headers
# The driver keeps this much of an SM's shared memory for each resident CTA.
RESERVED_SHARED_BYTES = 1024


class Feature(enum.Enum):
    CP_ASYNC = "cp.async"
    MMA_SYNC = "mma.sync"
    FP8_MMA_SYNC = "FP8 mma.sync"
    TMA = "TMA"
    CLUSTERS = "clusters"
    DEPENDENT_LAUNCH = "programmatic dependent launch"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"


@dataclass(frozen=True, eq=False)
class Arch:
    name: str
    cards: str
    capability: tuple[int, int]
    code: str  # the compiler's name for it
    oldest_cuda: tuple[int, int]
    sm_count: int  # of the first of `cards`; assumed where there is no GPU to ask
    shared_bytes: int  # the most that one CTA may use
    features: frozenset[Feature]
    prefetch_lines: bool = True  # cp.async carries the L2::128B hint
    ops: frozenset[str] = frozenset()
    gemm: GemmMenu | None = None
    marlin: MarlinMenu | None = None
    attention: AttentionMenu | None = None

    def require(self, op: str) -> None:
        if op not in self.ops:
            raise UnsupportedError(
                f"{self.name} ({self.cards}) has no {op} kernel; only sm90 (H100, H200) has one"
            )

    def shared_budget(self, resident_ctas: int) -> int:
        """The most shared memory per CTA that lets this many share an SM."""
        per_cta = (self.shared_bytes + RESERVED_SHARED_BYTES) // resident_ctas
        return per_cta // 128 * 128 - RESERVED_SHARED_BYTES
