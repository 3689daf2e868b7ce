"""The split-K wgmma schedule, for few tokens."""

from dataclasses import dataclass
from functools import cached_property

from cutegen import archs
from cutegen.archs.arch import WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.arguments import Argument, Strided
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.emitters.cluster_reduce import cluster_sum
from cutegen.emitters.gemm.spec import SIZES, GemmSpec, producers


@dataclass(frozen=True, kw_only=True)
class SplitKSpec(GemmSpec):
    """Few tokens. One warpgroup has 64 weight rows by tile_m tokens, and a cluster divides K."""

    template = "gemm/split_k.cu.j2"
    needs = (Feature.WGMMA,)

    tile_n: int = WGMMA_M

    @cached_property
    def resident_ctas(self) -> int:
        """How many fit on an SM by their shared memory; the kernel keeps its registers to match."""
        target = archs.get(self.arch)
        return max(n for n in range(1, 5) if self.shared.nbytes <= target.shared_budget(n))

    @cached_property
    def roles(self) -> Roles:
        duty = "each multiplies, scales, sums and stores 16 weight rows"
        return Roles((Role("consumer", WARPGROUP_WARPS, duty), *producers()))

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._pipeline(scale_span=self.tile_n)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        out = Strided("out", self.out, 2, "[m, n]", written=True)
        return (*self._input_arguments(), out, *SIZES)

    def _validate(self) -> None:
        super()._validate()
        require(
            self.tile_m in (8, 16, 32, 64), f"tile_m is {self.tile_m}; it must be 8, 16, 32 or 64"
        )
        require(self.tile_n == WGMMA_M, f"tile_n is {self.tile_n}; one warpgroup takes {WGMMA_M}")

    def _name_words(self) -> list[str]:
        return ["splitk", f"{self.tile_m}x{self.tile_n}", *self._epilogue_words()]

    def _regions(self) -> list[Region]:
        return [
            *self.pipeline.buffers,
            self.pipeline,
            *cluster_sum(self.tile_m, self.roles["consumer"]),
        ]
