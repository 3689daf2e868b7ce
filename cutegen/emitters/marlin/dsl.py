"""The wgmma Marlin schedule in CuTe DSL, for sorted routing and int4."""

from dataclasses import dataclass

from cutegen.core.dsl import DslTwin
from cutegen.core.spec import Spec
from cutegen.emitters import activations
from cutegen.emitters.marlin import cost
from cutegen.emitters.marlin.wgmma import WgmmaMarlinSpec


@dataclass(frozen=True, kw_only=True)
class DslMarlinSpec(DslTwin, WgmmaMarlinSpec):
    template = "dsl/marlin.py.j2"
    covers = (
        "marlin_moe_gemm and fused_moe on int4 weights with 16-bit activations, without act-order "
        "groups that a shard cuts, or per-channel float zero points"
    )
    options = ("routing", "bias", "row_weight", "activation", "gated")
    raster_group = cost.RASTER_GROUP

    @classmethod
    def takes(cls, spec: Spec) -> bool:
        assert isinstance(spec, WgmmaMarlinSpec)
        is_int4 = spec.packing.code == "int4" and not spec.packing.row_bytes
        is_routed = spec.routing == "sorted" and not spec.splits_k
        return super().takes(spec) and is_int4 and is_routed and spec.resident_ctas == 1

    @property
    def activation_limit(self) -> float | None:
        return activations.limit_of(str(self.activation))
