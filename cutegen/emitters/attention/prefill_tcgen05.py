"""The opt-in prefill schedule that uses tcgen05 and tensor memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.archs.arch import WARPGROUP_WARPS, Feature
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType
from cutegen.core.pipeline import Barriers
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tmem import TMEM_LANES, TmemAddress, TmemBuffer, TmemPlan
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.configs import Tcgen05PrefillConfig
from cutegen.emitters.attention.prefill import PREFILL, TmaPrefillSpec
from cutegen.emitters.attention.problem import Features


@PREFILL.register(configs.PREFILL_TCGEN05)
@dataclass(frozen=True, kw_only=True)
class Tcgen05PrefillSpec(TmaPrefillSpec):
    template = "attention/prefill_tcgen05.cu.j2"
    opt_in = Feature.TCGEN05
    needs = (Feature.TMA, Feature.REGISTER_REALLOCATION)
    value_columns = 128
    takes_fp8_queries = False
    operand_reader = "mma_issuer"
    work_slots = 2  # Q has one buffer, so the key producer could not use more

    warpgroups: int

    @classmethod
    def fit_config(
        cls,
        config: Tcgen05PrefillConfig,
        dtype: DataType,
        cache: DataType | None,
        features: Features,
    ) -> Tcgen05PrefillConfig:
        has_four_warpgroups = config.warpgroups == 1 or cache in TYPES_8_BIT  # on its SM
        if features.needs_registers or (features.masked and has_four_warpgroups):
            return replace(config, block_keys=64)
        return config

    @property
    def upcasts(self) -> bool:
        return self.cache in TYPES_8_BIT

    @property
    def tile_rows(self) -> int:
        return TMEM_LANES * self.warpgroups

    @property
    def schedule_name(self) -> str:
        """Each set of producers has barriers of its own, so each is checked apart."""
        source = "_upcast" if self.upcasts else "_paged" if self.paged else ""
        return super().schedule_name + ("_masked" if self.masked else source)

    @cached_property
    def roles(self) -> Roles:
        helpers = [*self._producer_duties, ("mma_issuer", 1, "issues the QK and PV GEMMs")]
        if self.masked:
            helpers.append(("mask_reader", 1, "packs the mask and drops hidden blocks"))
        if self.upcasts:  # the CTA has a fourth warpgroup
            helpers.append(("key_upcaster", 2, "upcast K to 16 bits"))
            helpers.append(("value_upcaster", 2 if self.masked else 3, "upcast V to 16 bits"))
        elif not self.masked:
            helpers.append(("spare", 1, "idle"))
        producer = self._mask_reader_registers if self.masked else 56
        resident_ctas = 2 // self.warpgroups
        helper_groups = resident_ctas * sum(warps for _, warps, _ in helpers) // WARPGROUP_WARPS
        registers = (504 - producer) // 2 if helper_groups == 1 else 256 - producer
        softmax = Role(
            "softmax", WARPGROUP_WARPS * self.warpgroups, "one row for each thread", registers
        )
        return Roles((softmax, *(Role(*helper, producer) for helper in helpers)), resident_ctas)

    @cached_property
    def tmem(self) -> TmemPlan:
        count, keys = self.warpgroups, self.block_keys
        return TmemPlan.of(
            [
                TmemBuffer("scores", keys, count, "S in fp32, for each warpgroup"),
                TmemBuffer("probs", keys // 2, count, "P, with two keys in a column", "scores"),
                TmemBuffer("output", self.dim_v, count, "O in fp32"),
            ]
        )

    def _regions(self) -> list[Region]:
        return [
            *super()._regions(),
            Barriers("scores_ready", self.warpgroups, "a warpgroup's QK GEMM has finished"),
            Barriers("probs_ready", self.warpgroups, "it has stored P"),
            Barriers("output_ready", self.warpgroups, "its last PV GEMM has finished"),
            TmemAddress(),
        ]

    def _validate(self) -> None:
        super()._validate()
        require(self.dtype in TYPES_16_BIT, f"dtype is {self.dtype}; it must be bf16 or fp16")
        self._require_among(
            warpgroups=(2,) if self.upcasts else (1, 2),
            block_keys=(64, 128),
            dim=(64, 128),
            dim_v=(64, 128),
        )
        ctas = self.roles.resident_ctas
        room = self.target.shared_budget(ctas)
        self.shared.require_within(room, self.arch if ctas == 1 else "half of an SM")

    def _name_words(self) -> list[str]:
        return self._named(f"{self.tile_rows}x{self.block_keys}x{self.stages}", "tcgen05")
