"""The base of the Marlin schedules' specs: their tiles, roles, pipelines and arguments."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from cutegen._numbers import round_up
from cutegen.archs.arch import WARP_THREADS, WARPGROUP_WARPS, Arch
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.choice import Choice, Machine
from cutegen.core.dtypes import TYPES_16_BIT, DataType, require_float, short_name
from cutegen.core.expr import Functor
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import Spec, require, with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import activations
from cutegen.emitters.marlin.configs import MarlinConfig, MarlinTable
from cutegen.emitters.marlin.packing import BLOCK, SUB_TILE_CHANNELS, Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.emitters.marlin.routing import routing_arguments

ROUTINGS = ("dense", "sorted", "direct")
ROW_WEIGHTS = (None, "input", "output")
WORK_QUEUE_STAGES = 4


def activation_dtypes(packing: Packing) -> tuple[DataType, ...]:
    """Return the 8-bit activation dtypes that every target has for a packing.

    Their MMA is 32 columns deep.
    """
    if packing.group not in (None, 32, 64, 128) or packing.zeros == "float":
        return ()
    return {"int4": (DataType.s8, DataType.e4m3), "mxfp4": (DataType.e4m3,)}.get(packing.code, ())


@dataclass(frozen=True, kw_only=True)
class MarlinSpec(Spec, activations.Activated):
    """A swap-AB GEMM: dequantized weights are the MMA's M side, and tokens are its N side."""

    op = "marlin_gemm"
    warpgroups = 2

    dtype: DataType
    packing: Packing
    widths: tuple[int, ...]
    sub_tiles: int  # the 64-channel sub-tiles of each warpgroup
    resident_ctas: int
    stages: int
    routing: str = "dense"
    mapped: bool = False  # direct routing goes through an expert map
    bias: DataType | None = None
    row_weight: str | None = None  # whether a router weight scales the input or the output
    activation: activations.Activation | None = None
    gated: bool = False  # even channels are the gate projection, and odd ones the up projection
    activation_dtype: DataType | None = None  # 8-bit or FP4, with a scale for each token
    epilogue: Functor | None = None

    @classmethod
    def multiplies(cls, packing: Packing, activation_dtype: DataType | None) -> bool:
        """Whether the schedule multiplies these weights by these activations."""
        return activation_dtype in (None, *activation_dtypes(packing))

    @classmethod
    def serves(cls, packing: Packing, variant: MarlinVariant) -> bool:
        """Whether the schedule has kernels for this packing and variant."""
        return cls.multiplies(packing, variant.activation_dtype)

    @classmethod
    def configs_for(
        cls, arch: Arch, packing: Packing, variant: MarlinVariant
    ) -> Sequence[MarlinConfig]:
        """Return the schedule's tile configs for this packing and variant on the target."""
        return SCHEDULES.table(cls, arch).configs

    @classmethod
    def fit_config(
        cls, config: MarlinConfig, packing: Packing, variant: MarlinVariant
    ) -> MarlinConfig:
        """Return the config without the widths that this variant has no registers for.

        8-bit activations need partial accumulators, and act-order needs its group lookups.
        """
        if not (variant.activation_dtype or packing.lookup):
            return config
        return replace(config, widths=tuple(width for width in config.widths if width <= 128))

    @classmethod
    def direct_configs(cls, configs: Sequence[MarlinConfig]) -> list[MarlinConfig]:
        """Return the configs that suit direct routing, whose tiles have one row."""
        return [min(configs, key=lambda config: config.widths[-1])]

    def with_max_stages(self, budget: int) -> Self:
        """Return the spec with as many stages as fit in `budget` bytes."""
        return with_max_stages(self, self.pipeline, budget)

    @abstractmethod
    def launches(self, problem: MarlinProblem, machine: Machine) -> Iterator[Choice]:
        """Yield every way to launch this kernel on a problem, with its estimated time."""

    @property
    def tile_m(self) -> int:
        return self.widths[-1]

    @property
    def tile_n(self) -> int:
        return self.warpgroups * self.sub_tiles * SUB_TILE_CHANNELS

    @property
    def gathers_scales(self) -> bool:
        """Whether the activation producer copies the tokens' scales, in place of the scheduler."""
        return False

    def _stages(self) -> Pipeline:
        """Return the main pipeline, with the weights loaded by bulk copies."""
        packing = self.packing
        sub_tile_bytes = packing.block_bytes + packing.window_rows * packing.row_bytes
        weights = Tile(DataType.u8, self.tile_n // SUB_TILE_CHANNELS, sub_tile_bytes)
        groups = Buffer("groups", Tile(DataType.u8, 1, BLOCK), self.stages, "each column's group")
        return Pipeline(
            "stages",
            by_tma=(
                Buffer("weights", weights, self.stages, "a packed block per 64 channels"),
                *([groups] if packing.lookup else []),
            ),
            by_threads=(self._token_buffer(),),
            copier=self.roles["activation_producer"],
            consumers=(self.roles["consumer"],),
        )

    def _token_buffer(self) -> Buffer:
        tokens = Tile(self.dtype, 2 * self.tile_m, BLOCK // 2, swizzled=True)
        purpose = "activations, in two halves of a K block"
        if self.activation_dtype:
            tokens, purpose = Tile(self.activation_dtype, self.tile_m, BLOCK, True), "activations"
        return Buffer("tokens", tokens, self.stages, purpose)

    def _roles(
        self,
        weight_duty: str | None,
        consumer: int | None,
        producer: int | None,
        epilogue_warp: bool = False,
    ) -> Roles:
        """Return the roles. With no `weight_duty`, an activation producer loads the weights too."""
        warps = self.warpgroups * WARPGROUP_WARPS
        others = [Role("scheduler", 1, "finds each tile's expert and rows", producer)]
        duty = "producer: gathers the rows of x by cp.async"
        if weight_duty:
            others.append(Role("weight_producer", 1, f"producer: {weight_duty}", producer))
        else:
            duty += "; one thread also loads weights"
        if epilogue_warp:
            others.append(Role("epilogue", 1, "epilogue warp: stores the output's rows", producer))
        members = (
            Role("consumer", warps, "dequantize, multiply and store", consumer),
            *others,
            Role("activation_producer", WARPGROUP_WARPS - len(others), duty, producer),
        )
        return Roles(members, self.resident_ctas)

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    def _work_queue(self, *more: tuple[str, DataType, int, str]) -> Pipeline:
        """Return the pipeline of tile descriptors. `more` has (name, dtype, count, purpose)."""

        def each(name: str, dtype: DataType, count: int, purpose: str) -> Buffer:
            return Buffer(name, Tile(dtype, 1, count), WORK_QUEUE_STAGES, purpose)

        listed = round_up(self.tile_m, WARP_THREADS)
        sources = Tile(DataType.s64, 8, listed // 8)
        buffers = [
            each("work", DataType.s32, 4, "a tile's expert, first channel and row count"),
            Buffer(
                "sources",
                sources,
                WORK_QUEUE_STAGES,
                "addresses of x's rows, as [row % 8, row / 8]",
            ),
            each("targets", DataType.s64, listed, "addresses of out's rows, or -1"),
            *itertools.starmap(each, more),
        ]
        if self.row_weight:
            buffers.append(
                each("row_weights", DataType.f32, self.tile_m, "each row's router weight")
            )
        if self.activation_dtype:
            buffers.append(each("token_scales", DataType.f32, self.tile_m, "each row's scale"))
        if self.epilogue:
            buffers.append(each("first_rows", DataType.s32, 4, "a tile's first row of out"))
        readers = tuple(role for role in self.roles.members if role.name != "scheduler")
        return Pipeline("tiles", (), tuple(buffers), self.roles["scheduler"], readers)

    def _arguments(self) -> tuple[Argument, ...]:
        pairs = 1 if self.packing.group else "n / 2"
        arguments: list[Argument] = [
            Strided("x", self.activation_dtype or self.dtype, 2, "[input rows, k]"),
            Strided("packed", DataType.u8, 3, "[experts, n / 64, k_blocks] of packed blocks"),
            Strided("channel_scale", DataType.f32, 3, f"[experts, {pairs}, 2]"),
            Strided("out", self.dtype, 2, "[rows, n / 2]" if self.gated else "[rows, n]", True),
        ]
        if self.packing.row_bytes:
            arguments.append(
                Strided("table", DataType.u8, 3, "[experts, n / 64, table_rows] of scale rows")
            )
        if self.packing.lookup:
            arguments += [
                Strided("visits", DataType.s32, 2, "[experts, k / 128] of act-order K steps"),
                Int32("code_blocks", "the packed blocks for each 64 channels"),
                Int32("table_rows", "the table's rows for each 64 channels"),
            ]
        if self.activation_dtype:
            arguments.append(Strided("x_scale", DataType.f32, 1, "[input rows]"))
        if self.bias is not None:
            arguments.append(Strided("bias", self.bias, 2, "[experts, n]"))
        if self.row_weight:
            arguments.append(Strided("router_weights", DataType.f32, 1, "[rows]"))
        return (
            *arguments,
            *routing_arguments(self.routing, self.mapped),
            Int32("n", "channels, a multiple of 8, or of 16 with a gate"),
            Int32("k", "columns of x, a multiple of 8"),
            Int32("k_offset", "the K offset: packed columns before x's first, a multiple of 8"),
            Int32("group_m", "the row blocks in a raster group (GROUP_M)"),
            *self._activation_arguments(),
            *(self.epilogue.arguments if self.epilogue else ()),
        )

    def _validate(self) -> None:
        self._require_among(
            dtype=TYPES_16_BIT,
            sub_tiles=(1, 2),
            resident_ctas=(1, 2),
            routing=ROUTINGS,
            row_weight=ROW_WEIGHTS,
        )
        if self.bias is not None:
            require_float("bias", self.bias)
        require(
            self.multiplies(self.packing, self.activation_dtype),
            f"the activations are {short_name(self.activation_dtype or self.dtype)} and the weight "
            f"is {self.packing}; this schedule has no kernel for that pair",
        )
        activations.require_form(self.activation, self.gated)
        require(
            self.routing == "direct" or not self.mapped, "only direct routing takes an expert map"
        )
        is_dense = self.routing == "dense" and not self.activation
        require(is_dense or not self.epilogue, "only a dense layer takes an epilogue")
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        require(
            list(self.widths) == sorted(set(self.widths)) and not any(w % 8 for w in self.widths),
            f"widths are {self.widths}; they must be rising multiples of 8",
        )
        registers = self.sub_tiles * self.tile_m // 2
        limit = 160 if self.resident_ctas == 1 else 32
        require(
            registers <= limit,
            f"accumulators take {self.sub_tiles} x {self.tile_m} / 2 = {registers} registers; "
            f"at most {limit} fit",
        )

    def _name_words(self) -> list[str]:
        words = [
            str(self.packing),
            short_name(self.dtype),
            f"{self.routing}mapped" if self.mapped else self.routing,
            f"{self.tile_m}x{self.tile_n}",
            f"{self.stages}stage",
            self.bias and f"{short_name(self.bias)}bias",
            self.activation_dtype and f"{short_name(self.activation_dtype)}tokens",
            self.row_weight and f"weighted{self.row_weight}",
            *activations.name_words(self.activation, self.gated),
            self.epilogue and self.epilogue.word,
        ]
        return [word for word in words if word]


SCHEDULES: Schedules[MarlinSpec, MarlinTable[Any]] = Schedules(MarlinSpec.op)
