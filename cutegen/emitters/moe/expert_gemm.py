"""The MoE GEMM, which gathers its tokens and reads row-major 16-bit or 8-bit weights."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import MMA_M, WARPGROUP_WARPS, Feature
from cutegen.core.arguments import Argument, AtomMap, Int32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType, byte_size, short_name
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import activations
from cutegen.emitters.marlin.routing import choice_arguments
from cutegen.emitters.moe import configs
from cutegen.emitters.moe.align import MAX_EXPERTS
from cutegen.emitters.moe.problem import ExpertVariant

ATOM_BYTES = 128
MOST_UNSORTED_ROWS = 256  # the assignments that the scheduler warp can sort for itself
WIDTH_STEP = 16  # between the widths of the wgmmas
_WORK_QUEUE_STAGES = 3
_BATCH_TOKENS = 32  # as in moe/scattered_store.cuh
_WGMMA_SUFFIXES = {
    DataType.bf16: "x16_F32BF16BF16_SS<GMMA::Major::K, GMMA::Major::K>",
    DataType.f16: "x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>",
    DataType.e4m3: "x32_F32E4M3E4M3_SS_TN<>",
    DataType.s8: "x32_S32S8S8_SS_TN",
}

EXPERT_GEMM: Schedules["ExpertGemmSpec", tuple[configs.ExpertConfig, ...]] = Schedules(
    "expert_gemm"
)


@EXPERT_GEMM.register(configs.CONFIGS)
@dataclass(frozen=True, kw_only=True)
class ExpertGemmSpec(Spec, activations.Activated):
    """Routing, biases and router weights are run-time options, so they need no kernels."""

    op = EXPERT_GEMM.op
    template = "moe/expert_gemm.cu.j2"
    counter_words = 2
    claim_ahead = 4  # stages

    operand: DataType
    out: DataType
    activation: activations.Activation | None
    gated: bool
    blockwise: bool
    tile_m: int
    tile_n: int
    sub_tiles: int
    atoms: int
    gather_warps: int
    resident_ctas: int
    stages: int

    @property
    def on_wgmma(self) -> bool:
        return Feature.WGMMA in self.target.features

    @property
    def by_tma(self) -> bool:
        return Feature.TMA in self.target.features

    @property
    def is_8_bit(self) -> bool:
        return self.operand in TYPES_8_BIT

    @property
    def is_integer(self) -> bool:
        return self.operand is DataType.s8

    @property
    def is_promoted(self) -> bool:
        """Whether each K block's sums are added to fp32 accumulators outside the tensor cores."""
        return self.operand is DataType.e4m3

    @property
    def upcasts(self) -> bool:
        """Whether FP8 operands go through fp16 MMAs."""
        has_fp8 = self.on_wgmma or Feature.FP8_MMA_SYNC in self.target.features
        return self.is_promoted and not has_fp8

    @property
    def has_row_scales(self) -> bool:
        return self.is_8_bit and not self.blockwise

    @property
    def title(self) -> str:
        scales = " and 128 x 128 scales" if self.blockwise else " and scales for rows"
        return f"{short_name(self.operand)} operands{scales if self.is_8_bit else ''}"

    @property
    def widths(self) -> range:
        return range(WIDTH_STEP, self.tile_m + 1, WIDTH_STEP)

    @property
    def wgmma_suffix(self) -> str:
        return _WGMMA_SUFFIXES[self.operand]

    @property
    def partial_registers(self) -> int:
        """The registers that a thread has for the FP8 wgmmas in flight."""
        return 64 if self.resident_ctas == 1 else 32

    @property
    def atom_columns(self) -> int:
        return ATOM_BYTES // byte_size(self.operand)

    @cached_property
    def roles(self) -> Roles:
        consumers = self.tile_n // (MMA_M * self.sub_tiles)
        weight_warps, gather_warps = (1, self.gather_warps) if self.by_tma else (2, 1)
        spare = -(weight_warps + gather_warps + 1) % WARPGROUP_WARPS
        many, few = None, None
        if self.on_wgmma and consumers > WARPGROUP_WARPS:
            many, few = (216, 40) if spare else (224, 56)
        duty = f"each multiplies and stores {MMA_M * self.sub_tiles} weight rows"
        by = "TMA" if self.by_tma else "cp.async"
        members = (
            Role("consumer", consumers, duty, many),
            Role("weight_producer", weight_warps, f"loads the weights by {by}", few),
            Role("activation_producer", gather_warps, "gathers the tokens by cp.async", few),
            Role("scheduler", 1, "claims runs of tiles and lists their assignments", few),
            *([Role("spare", spare, "complete the warpgroup", few)] if spare else []),
        )
        return Roles(members, self.resident_ctas)

    @cached_property
    def pipeline(self) -> Pipeline:
        def staged(name: str, tile: Tile, purpose: str) -> Buffer:
            return Buffer(name, tile, self.stages, purpose)

        def operand(name: str, rows: int) -> Buffer:
            tile = Tile(self.operand, self.atoms * rows, self.atom_columns, swizzled=True)
            return staged(name, tile, f"{rows} rows in each swizzle atom column")

        weights, gathered = operand("weights", self.tile_n), [operand("activations", self.tile_m)]
        if self.blockwise:
            f32 = DataType.f32
            gathered += [
                staged("token_scales", Tile(f32, self.atoms, self.tile_m), "by K block and token"),
                staged("weight_scales", Tile(f32, self.atoms, 4), "two for each K block"),
            ]
        consumer, weight_producer, copier = self.roles.members[:3]
        if self.by_tma:
            return Pipeline("stages", (weights,), tuple(gathered), copier, (consumer,))
        both = Role("producer", weight_producer.warps + copier.warps, copier.duty)
        return Pipeline("stages", (), (weights, *gathered), both, (consumer,))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            *self._operand_arguments(),
            *_routing_arguments(),
            Strided("counters", DataType.u32, 1, "runs claimed and CTAs done", written=True),
            Int32("n", "an expert's weight rows"),
            Int32("k", "the columns of x, which fill a multiple of 16 bytes"),
            *([Int32("gate_rows", "the rows that gate and up alternate by")] if self.gated else []),
            Int32("run_tiles", "the tiles side by side that a CTA claims at once"),
            Int32("group_m", "the blocks in a raster group (GROUP_M)"),
            *([Int32("single_use", "whether the weights leave L2 first")] if self.by_tma else []),
            Int32("only_x_pending", "whether the routing and the weights are ready at launch"),
            *self._activation_arguments(),
        )

    def _operand_arguments(self) -> list[Argument]:
        f32 = DataType.f32
        weights: Argument = Strided("weights", self.operand, 2, "[experts, n], rows of k")
        if self.by_tma:
            shape = "[experts, row / 8, 2, 8, k]" if self.gated else "[experts, n, k]"
            weights = AtomMap("weights", self.pipeline.by_tma[0].tile, shape)
        found = [
            weights,
            Strided("x", self.operand, 1, "[rows / fan_out], rows of k"),
            Strided("out", self.out, 1, "[rows], rows of the channels padded to 8", written=True),
        ]
        if self.blockwise:
            return [
                *found,
                Strided("x_scale", f32, 1, "[rows / fan_out], rows of ceil(k / 128)"),
                Strided("weight_scale", f32, 3, "[experts, ceil(n / 128), ceil(k / 128)]"),
            ]
        if self.is_8_bit:
            found.append(Strided("x_scale", f32, 1, "[rows / fan_out]"))
            found.append(Strided("weight_scale", f32, 2, "[experts, n]"))
        return [
            *found,
            Strided("bias", f32, 2, "[experts, n], or null"),
            Strided("router_weights", f32, 1, "[rows]: factors on x, or null"),
        ]

    def _validate(self) -> None:
        self._require_among(
            operand=(DataType.e4m3,) if self.blockwise else (*TYPES_16_BIT, *TYPES_8_BIT),
            out=(*TYPES_16_BIT, DataType.f32) if self.is_8_bit else (self.operand,),
            tile_m=range(WIDTH_STEP, 257, WIDTH_STEP),
            sub_tiles=(1, 2),
            gather_warps=(2, 4),
            tile_n=[warps * MMA_M * self.sub_tiles for warps in (4, 8)],
        )
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        require(self.on_wgmma or not self.blockwise, "block scales need wgmma")
        activations.require_form(self.activation, self.gated)

    def _name_words(self) -> list[str]:
        variant = ExpertVariant(self.operand, self.out, self.activation, self.gated, self.blockwise)
        tile = f"{self.tile_m}x{self.tile_n}x{self.atoms * self.atom_columns}"
        return [*variant.words(), tile, f"{self.stages}stage"]

    def _regions(self) -> list[Region]:
        *readers, scheduler = self.roles.members[:4]
        lists = 2 if self.blockwise else 4 if self.is_8_bit else 3
        descriptor = Tile(DataType.s32, 1, 4 + lists * self.tile_m)
        work = Buffer("work", descriptor, _WORK_QUEUE_STAGES, "a run of tiles and its assignments")
        channels = MMA_M * self.sub_tiles // (2 if self.gated else 1)
        staging = Tile(DataType.u16, _BATCH_TOKENS, channels)
        return [
            *self.pipeline.buffers,
            Buffer("staging", staging, readers[0].warps, "a consumer warp's transposed results"),
            Buffer("keys", Tile(DataType.s32, 1, MOST_UNSORTED_ROWS), 1, "WarpSort's keys"),
            Buffer("leaders", Tile(DataType.u8, 1, MOST_UNSORTED_ROWS), 1, "its blocks"),
            Buffer("counts", Tile(DataType.u8, 1, MAX_EXPERTS), 1, "its counts"),
            work,
            self.pipeline,
            Pipeline("tiles", (), (work,), scheduler, tuple(readers)),
            Barriers("ending", 1, "the weight producer is near a run's end"),
        ]


def _routing_arguments() -> list[Argument]:
    s32 = DataType.s32
    return [
        Strided("sorted_ids", s32, 1, "moe_align's assignments, or null to sort topk_ids here"),
        Strided("block_experts", s32, 1, "[most_blocks]: each sorted block's expert"),
        Strided("padded_rows", s32, 1, "[1]: the length of the used blocks"),
        Int32("most_blocks", "the blocks that sorted_ids can hold"),
        Int32("block_rows", "the size of a sorted block, at most kTileM"),
        *choice_arguments(mapped=True),
        Int32("experts", "the local experts"),
        Int32("rows", "tokens * top_k"),
        Int32("fan_out", "the assignments that share a row of x"),
    ]
