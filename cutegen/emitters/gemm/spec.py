"""The base of the GEMM schedules' specs: their tiles, pipeline and arguments."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from typing_extensions import Self

from cutegen.archs import Arch
from cutegen.archs.arch import WARPGROUP_WARPS, WGMMA_M
from cutegen.core.arguments import Argument, Int32, Strided, TensorMap
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.expr import Functor
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role
from cutegen.core.spec import Spec, require, with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.gemm.configs import GemmConfig, GemmTable
from cutegen.emitters.gemm.problem import DenseVariant, GemmProblem, GroupedVariant

# A raster group this tall makes the tiles in flight about square, which minimizes memory traffic.
RASTER_GROUP_TOKENS = 2048
BLOCK = 128  # the side of a scale block, and the depth of a stage
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS
SIZES = Int32("m", "tokens"), Int32("n", "weight rows"), Int32("k_blocks", "ceil(k / 128)")


@dataclass(frozen=True, kw_only=True)
class GemmSpec(Spec):
    op = "blockwise_gemm"
    is_blockwise: ClassVar[bool] = True
    scale_duty: ClassVar[str] = "producer: copies both scales by cp.async, at any strides"

    tile_m: int  # tokens
    tile_n: int  # weight rows
    stages: int
    out: DataType = DataType.bf16
    bias: DataType | None = None
    accumulate: bool = False
    epilogue: Functor | None = None

    @classmethod
    def serves(cls, variant: DenseVariant | GroupedVariant) -> bool:
        """Whether the schedule has kernels for these options. Only an opt-in one may lack them."""
        return True

    @classmethod
    def from_config(
        cls, arch: Arch, config: GemmConfig, variant: DenseVariant | GroupedVariant, debug: bool
    ) -> Self:
        """Return the spec with as many stages as the config's share of shared memory holds."""
        fields = dataclasses.asdict(config) | variant._asdict()
        if "resident_ctas" not in cls.__dataclass_fields__:  # such a kernel derives it itself
            del fields["resident_ctas"]
        least = cls(arch=arch.name, debug=debug, stages=2, **fields)
        return with_max_stages(least, least.pipeline, arch.shared_budget(config.resident_ctas))

    @property
    def operand_dtype(self) -> DataType:
        return DataType.e4m3

    @property
    def title(self) -> str:
        if self.is_blockwise:
            return "FP8 blockwise GEMM"
        return f"{'int8' if self.is_integer else 'FP8'} scaled GEMM"

    @property
    def is_integer(self) -> bool:
        return self.operand_dtype is DataType.s8

    @abstractmethod
    def launches(self, problem: GemmProblem, machine: Machine) -> Iterator[Choice]:
        """Yield every way to launch this kernel on a dense problem, with its estimated time."""

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    def _pipeline(
        self, scale_span: int, multicast: bool = False, unrolled: bool = False
    ) -> Pipeline:
        def staged(name: str, tile: Tile, purpose: str) -> Buffer:
            return Buffer(name, tile, self.stages, purpose)

        spans = self.tile_n // scale_span
        return Pipeline(
            "stages",
            by_tma=(
                staged(
                    "a", Tile(self.operand_dtype, self.tile_m, BLOCK, swizzled=True), "activations"
                ),
                staged("b", Tile(self.operand_dtype, self.tile_n, BLOCK, swizzled=True), "weights"),
            ),
            by_threads=(
                staged("a_scale", Tile(DataType.f32, self.tile_m, 1), "one per token"),
                staged(
                    "b_scale", Tile(DataType.f32, spans, 1), f"one per {scale_span} weight rows"
                ),
            ),
            copier=self.roles["scale_producer"],
            consumers=(self.roles["consumer"],),
            multicast=multicast,
            unrolled=unrolled,
        )

    def _producers(self, registers: int | None = None) -> tuple[Role, Role]:
        return (
            Role("tile_producer", 1, "producer: one thread loads A and B by TMA", registers),
            Role("scale_producer", 1, self.scale_duty, registers),
        )

    def _validate(self) -> None:
        require_float("out", self.out)
        if self.bias is not None:
            require_float("bias", self.bias)
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        require(not (self.accumulate and self.epilogue), "accumulate excludes an epilogue")

    def _input_arguments(self) -> list[Argument]:
        a, b = (buffer.tile for buffer in self.pipeline.by_tma)
        return [
            TensorMap("a", a, "[m, k]"),
            TensorMap("a_tail", a, "a again, for a last tile that is not full", tail_of="a"),
            TensorMap("b", b, "[n, k]", multicast=self.pipeline.multicast),
            *self._factor_arguments(),
        ]

    def _factor_arguments(self) -> list[Argument]:
        return [
            Strided("a_scale", DataType.f32, 2, "[m, k_blocks]"),
            Strided("b_scale", DataType.f32, 2, "[ceil(n / 128), k_blocks]"),
            *([] if self.bias is None else [Strided("bias", self.bias, 1, "[n]")]),
        ]

    def _epilogue_arguments(self) -> tuple[Argument, ...]:
        return self.epilogue.arguments if self.epilogue else ()

    def _epilogue_words(self) -> list[str]:
        bias = [f"{short_name(self.bias)}bias"] if self.bias is not None else []
        accumulate = ["acc"] if self.accumulate else []
        epilogue = [self.epilogue.word] if self.epilogue else []
        return [f"{self.stages}stage", short_name(self.out), *bias, *accumulate, *epilogue]


DENSE: Schedules[GemmSpec, GemmTable[Any]] = Schedules(GemmSpec.op)
