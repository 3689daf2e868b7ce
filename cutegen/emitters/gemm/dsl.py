"""The persistent wgmma schedule in CuTe DSL."""

from dataclasses import dataclass

from cutegen.core.dsl import DslTwin
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.emitters.gemm.spec import RASTER_GROUP_TOKENS


@dataclass(frozen=True, kw_only=True)
class DslPersistentSpec(DslTwin, PersistentSpec):
    template = "dsl/gemm.py.j2"
    covers = "blockwise_gemm"
    options = ("out", "bias", "accumulate", "epilogue")
    raster_group_tokens = RASTER_GROUP_TOKENS
