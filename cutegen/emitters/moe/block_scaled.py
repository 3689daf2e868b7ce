"""The MoE GEMM's FP8 kernels on sm120's block-scaled instruction, with hardware scales of 1."""

from dataclasses import dataclass

from cutegen.archs.arch import Feature
from cutegen.core.dtypes import DataType
from cutegen.emitters.moe import configs
from cutegen.emitters.moe.expert_gemm import EXPERT_GEMM, ExpertGemmSpec


@EXPERT_GEMM.register({"sm120": configs.CONFIGS["sm120"]})
@dataclass(frozen=True, kw_only=True)
class BlockScaledExpertSpec(ExpertGemmSpec):
    opt_in = Feature.BLOCK_SCALED_MMA

    @property
    def schedule_name(self) -> str:
        return f"{self.op}/block_scaled"

    def _validate(self) -> None:
        super()._validate()
        self._require_among(operand=(DataType.e4m3,))

    def _name_words(self) -> list[str]:
        return [*super()._name_words(), "blockscaled"]
