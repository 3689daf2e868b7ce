"""A pipeline between producer and consumer warps, whose arrival counts follow from its roles."""

from dataclasses import dataclass

from cutegen._errors import ArgumentError
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.roles import Role
from cutegen.core.tile import Buffer

BARRIER_BYTES = 8


@dataclass(frozen=True)
class Pipeline:
    """Each stage has a `full` barrier that consumers wait on and an `empty` one for producers."""

    name: str
    by_tma: tuple[Buffer, ...]  # filled by one thread, which announces the bytes
    by_threads: tuple[Buffer, ...]  # filled by `copier`, each thread of which arrives
    copier: Role | None  # the producer, which may also change what TMA has loaded
    consumers: tuple[Role, ...]  # each warp arrives once, in every CTA that loads for it
    multicast: bool = False  # whether a cluster's CTAs fill each other's stages
    unrolled: bool = False  # the K loop is unrolled over the stages
    by_warps: bool = False  # the copier's warps arrive as the consumers' do, with no `by_tma`
    bulk_copies: bool = False  # the copier also issues bulk copies, and announces their bytes
    async_copies: bool = False  # with `by_warps`, each thread also arrives after its cp.async
    # If set, the consumers are the tcgen05 MMAs of one CTA or of a pair, and a commit empties a
    # stage. The threads of a `copier` then arrive on the empty barrier too: see OperandPipeline.
    mma_ctas: int = 0

    alignment = BARRIER_BYTES

    def __post_init__(self) -> None:
        counts = {buffer.name: buffer.count for buffer in self.buffers}
        if len(set(counts.values())) != 1:
            raise ArgumentError(f"the buffers of {self.name} differ in their stages: {counts}")
        if self.by_threads and self.copier is None:
            raise ArgumentError(f"{self.name} needs a copier, since threads fill a buffer")

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.by_tma + self.by_threads

    @property
    def stages(self) -> int:
        return self.buffers[0].count

    @property
    def tma_bytes(self) -> int:
        return sum(buffer.tile.nbytes for buffer in self.by_tma)

    @property
    def full_arrivals(self) -> int:
        warps = self.copier.warps if self.copier else 0
        if self.by_warps:
            return warps
        return (1 if self.by_tma else 0) + warps * WARP_THREADS

    @property
    def empty_arrivals(self) -> int:
        """The arrivals on an `empty` barrier from each CTA."""
        return sum(role.warps for role in self.consumers)

    @property
    def nbytes(self) -> int:
        return 2 * self.stages * BARRIER_BYTES

    @property
    def purpose(self) -> str:
        return f"{self.stages} full and {self.stages} empty barriers"


@dataclass(frozen=True)
class Barriers:
    """Barriers that belong to no pipeline."""

    name: str
    count: int
    purpose: str

    alignment = BARRIER_BYTES

    @property
    def nbytes(self) -> int:
        return self.count * BARRIER_BYTES
