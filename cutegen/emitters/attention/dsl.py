"""The wgmma prefill schedule in CuTe DSL."""

from dataclasses import dataclass

from cutegen.core.dsl import DslTwin
from cutegen.core.dtypes import TYPES_16_BIT, byte_size
from cutegen.core.spec import Spec
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.prefill_wgmma import WgmmaPrefillSpec


@dataclass(frozen=True, kw_only=True)
class DslPrefillSpec(DslTwin, WgmmaPrefillSpec):
    template = "dsl/attention.py.j2"
    covers = (
        "attention in bf16 or fp16 on contiguous keys, without mask, mask_mod, seqused_q, "
        "seqused_k or block lists"
    )
    options = ("local", "softcap", "alibi", "score_mod")

    @classmethod
    def takes(cls, spec: Spec) -> bool:
        assert isinstance(spec, WgmmaPrefillSpec)
        return super().takes(spec) and spec.dtype in TYPES_16_BIT

    @property
    def section_keys(self) -> int:
        """How many keys of one head fit in L2 together, for the file's own launch function."""
        key_bytes = (self.dim + self.dim_v) * byte_size(self.dtype)
        return configs.PREFILL_WGMMA[self.arch].l2_bytes // key_bytes
