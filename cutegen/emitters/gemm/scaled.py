"""The W8A8 GEMM with scales for each token and channel, on the dense GEMM's three schedules."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutegen.core.arguments import Argument, Float32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, DataType, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.spec import GemmSpec
from cutegen.emitters.gemm.split_k import SplitKSpec

SCALED: Schedules[GemmSpec, configs.GemmTable[Any]] = Schedules("scaled_gemm")


@dataclass(frozen=True, kw_only=True)
class ScaledSpec(GemmSpec):
    """No scale changes along K, so the scales and the bias are loaded once for each tile."""

    op = SCALED.op
    is_blockwise = False
    scale_duty = "producer: stages each tile's scales and bias"

    operand: DataType

    @property
    def operand_dtype(self) -> DataType:
        return self.operand

    @cached_property
    def factors(self) -> Pipeline:
        """One stage is enough, since the producer has a whole K loop in which to fill it."""
        tokens = Buffer("token_scales", Tile(DataType.f32, self.tile_m, 1), 1, "a_scale")
        channels = Buffer("channels", Tile(DataType.f32, self.tile_n, 2), 1, "b_scale and bias")
        roles = self.roles
        return Pipeline(
            "factors", (), (tokens, channels), roles["scale_producer"], (roles["consumer"],)
        )

    def _pipeline(
        self, scale_span: int, multicast: bool = False, unrolled: bool = False
    ) -> Pipeline:
        blockwise = super()._pipeline(scale_span, multicast, unrolled and not self.is_integer)
        return replace(blockwise, by_threads=(), copier=None)

    def _validate(self) -> None:
        super()._validate()
        self._require_among(operand=TYPES_8_BIT)
        require(not self.accumulate, "accumulate is True; scaled_gemm has no such option")

    def _factor_arguments(self) -> list[Argument]:
        return [
            Strided("a_scale", DataType.f32, 1, "[m], or null"),
            Strided("b_scale", DataType.f32, 1, "[n], or null"),
            Float32("factor", "the product of the scales that are numbers"),
            *([] if self.bias is None else [Strided("bias", self.bias, 1, "[n]")]),
        ]

    def _name_words(self) -> list[str]:
        return [short_name(self.operand), *super()._name_words()]  # type: ignore[safe-super]

    def _regions(self) -> list[Region]:
        own: list[Region] = super()._regions()  # type: ignore[safe-super]
        tiles = [x for x in own if isinstance(x, Buffer)]
        return [*tiles, *self.factors.buffers, *(x for x in own if x not in tiles), self.factors]


@SCALED.register(configs.PERSISTENT)
@dataclass(frozen=True, kw_only=True)
class ScaledPersistentSpec(ScaledSpec, PersistentSpec):
    template = "gemm/scaled.cu.j2"

    @property
    def mma_n(self) -> int:
        """int32 sums are exact and need no promotion, so one wgmma covers the whole tile."""
        return self.tile_n if self.is_integer else self.sub_tile_n


@SCALED.register(configs.SPLIT_K)
@dataclass(frozen=True, kw_only=True)
class ScaledSplitKSpec(ScaledSpec, SplitKSpec):
    pass


@SCALED.register(configs.MMA)
@dataclass(frozen=True, kw_only=True)
class ScaledMmaSpec(ScaledSpec, MmaGemmSpec):
    pass
