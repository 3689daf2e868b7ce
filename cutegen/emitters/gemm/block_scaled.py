"""The mma.sync schedule's FP8 GEMMs on sm120's block-scaled instruction, with hardware scales of 1.

Only the instruction differs. The operands, their fp32 scales and the tiles are those of mma.py.
"""

from dataclasses import dataclass

from cutegen.archs.arch import Feature
from cutegen.core.dtypes import DataType
from cutegen.emitters.gemm import configs
from cutegen.emitters.gemm.grouped import GROUPED, MmaGroupedSpec
from cutegen.emitters.gemm.mma import MmaGemmSpec
from cutegen.emitters.gemm.problem import DenseVariant, GroupedVariant, ScaledVariant
from cutegen.emitters.gemm.scaled import SCALED, ScaledMmaSpec
from cutegen.emitters.gemm.spec import DENSE

_TARGET = "sm120"


@DENSE.register({_TARGET: configs.MMA[_TARGET]})
@dataclass(frozen=True, kw_only=True)
class BlockScaledGemmSpec(MmaGemmSpec):
    opt_in = Feature.BLOCK_SCALED_MMA

    @property
    def schedule_name(self) -> str:
        return f"{self.op}/block_scaled"

    def _name_words(self) -> list[str]:
        return [*super()._name_words(), "blockscaled"]


@SCALED.register({_TARGET: configs.MMA[_TARGET]})
@dataclass(frozen=True, kw_only=True)
class ScaledBlockScaledSpec(BlockScaledGemmSpec, ScaledMmaSpec):
    @classmethod
    def serves(cls, variant: DenseVariant | GroupedVariant) -> bool:
        return isinstance(variant, ScaledVariant) and variant.operand is DataType.e4m3

    def _validate(self) -> None:
        super()._validate()
        self._require_among(operand=(DataType.e4m3,))


@GROUPED.register({_TARGET: configs.GROUPED_MMA[_TARGET]})
@dataclass(frozen=True, kw_only=True)
class GroupedBlockScaledSpec(BlockScaledGemmSpec, MmaGroupedSpec):
    pass
