"""The GEMM schedule that uses mma.sync, fed by TMA where the target has it."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import stream_k
from cutegen.emitters.gemm.spec import BLOCK, SIZES, GemmSpec

_NOTES = 2
_WORK_WORDS = 12  # struct GemmWork


@dataclass(frozen=True, kw_only=True)
class MmaGemmSpec(GemmSpec):
    template = "gemm/mma.cu.j2"
    counter_words = stream_k.MOST_CTAS

    resident_ctas: int

    @property
    def by_tma(self) -> bool:
        return Feature.TMA in self.target.features

    @cached_property
    def roles(self) -> Roles:
        loader = (1, "loads A and B by TMA") if self.by_tma else (2, "copy A and B by cp.async")
        members = (
            Role("consumer", 8, "each multiplies, scales and stores 16 weight rows of a slab"),
            Role("tile_loader", *loader),
            Role("scale_loader", 1, "copies both scales by cp.async, at any strides"),
            Role("scheduler", 1, "finds and describes tiles"),
        )
        return Roles(members, self.resident_ctas)

    @cached_property
    def pipeline(self) -> Pipeline:
        ring, (_, tiles, scales, _) = self._pipeline(scale_span=BLOCK), self.roles.members
        if self.by_tma:
            return ring
        copier = replace(tiles, warps=tiles.warps + scales.warps)
        return replace(ring, by_tma=(), by_threads=ring.buffers, copier=copier)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        shapes = zip(self.pipeline.buffers, ("[m, k]", "[n, k]"), strict=False)
        return (
            *(
                TensorMap(x.name, x.tile, about)
                if self.by_tma
                else Strided(x.name, DataType.e4m3, 2, about)
                for x, about in shapes
            ),
            *self._factor_arguments(),
            Strided("out", self.out, 2, "[m, n]", written=True),
            *SIZES,
            *[Int32("k", "columns")] * (not self.by_tma),
            Int32("band", "rows of tiles that sweep n together"),
            *stream_k.ARGUMENTS,
        )

    def _validate(self) -> None:
        super()._validate()
        self._validate_tile()

    def _validate_tile(self) -> None:
        self._require_among(tile_m=(16, 32, 64), tile_n=(128, 256), resident_ctas=(1, 2))

    def _name_words(self) -> list[str]:
        return ["mma", f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        *readers, scheduler = self.roles.members
        work = Buffer("work", Tile(DataType.s32, 1, _WORK_WORDS), _NOTES, "describes a tile")
        tiles = Pipeline("tiles", (), (work,), scheduler, tuple(readers))
        return [*self.pipeline.buffers, work, self.pipeline, tiles]
