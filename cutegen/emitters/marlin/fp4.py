"""sm120's Marlin schedules that multiply MXFP4 and NVFP4 codes without dequantizing them."""

from dataclasses import dataclass

from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, Strided
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.marlin import configs
from cutegen.emitters.marlin.fp4_quantize import Fp4QuantizeSpec, takes_fp4
from cutegen.emitters.marlin.mma import MmaMarlinSpec
from cutegen.emitters.marlin.packing import BLOCK, Packing
from cutegen.emitters.marlin.spec import SCHEDULES
from cutegen.emitters.mma_costs import BLOCK_SCALED_SPEEDUP

MXFP4, NVFP4 = Packing("mxfp4", 32), Packing("nvfp4", 16)
TABLES = {"sm120": configs.MMA["sm120"]}


@SCHEDULES.register(TABLES)
@dataclass(frozen=True, kw_only=True)
class Fp4MarlinSpec(MmaMarlinSpec):
    """NVFP4 weights times FP8 activations on the plain FP8 instruction."""

    keeps_codes = True

    @classmethod
    def multiplies(cls, packing: Packing, activation_dtype: DataType | None) -> bool:
        return (packing, activation_dtype) == (NVFP4, DataType.e4m3)

    @property
    def is_w4a4(self) -> bool:
        return self.activation_dtype is DataType.e2m1

    @property
    def mma_speedup(self) -> float:
        """NVFP4's groups fill only half of an FP8 MMA, and an FP4 MMA is twice as deep."""
        columns = 64 if self.is_w4a4 else self.packing.group or BLOCK
        return columns / 16 * (BLOCK_SCALED_SPEEDUP if self.opt_in else 1)

    @property
    def token_bytes(self) -> int:
        return Fp4QuantizeSpec.record_bytes if self.is_w4a4 else BLOCK


@SCHEDULES.register(TABLES)
@dataclass(frozen=True, kw_only=True)
class BlockScaledMarlinSpec(Fp4MarlinSpec):
    """MXFP4 or NVFP4 weights times FP8 or FP4 activations on the block-scaled instruction."""

    opt_in = Feature.BLOCK_SCALED_MMA

    @classmethod
    def multiplies(cls, packing: Packing, activation_dtype: DataType | None) -> bool:
        return takes_fp4(packing) and activation_dtype in (DataType.e4m3, DataType.e2m1)

    @property
    def schedule_name(self) -> str:
        assert self.activation_dtype
        return f"{self.op}/block_scaled_{self.packing}_{short_name(self.activation_dtype)}"

    def _token_buffer(self) -> Buffer:
        if not self.is_w4a4:
            return super()._token_buffer()
        records = Tile(DataType.u8, self.tile_m, self.token_bytes)
        return Buffer("tokens", records, self.stages, "each token's FP4 codes and their scales")

    def _arguments(self) -> tuple[Argument, ...]:
        x, *others = super()._arguments()
        if self.is_w4a4:
            x = Strided("x", DataType.u8, 2, "[input rows, k / 128 records], from quantize_fp4")
        return x, *others

    def _name_words(self) -> list[str]:
        return [*super()._name_words(), "blockscaled"]
