"""What the Marlin GEMM's schedules share: tiles, roles, pipelines and arguments."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass

from cutegen._numbers import round_up
from cutegen.archs.arch import WARP_THREADS, WARPGROUP_WARPS
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import HALVES, DataType, require_float, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters import activations
from cutegen.emitters.activations import ACTIVATIONS
from cutegen.emitters.marlin.packing import BLOCK, SLAB, Packing

ROUTINGS = ("dense", "sorted", "direct")
ROW_WEIGHTS = (None, "input", "output")
_TILES_AHEAD = 4


def routing_arguments(routing: str, mapped: bool = False) -> list[Argument]:
    """What routing.cuh's struct of that name is made from."""
    rows = Int32("rows", "of the output")
    experts = Int32("experts", "in the weights"), Int32("fan_out", "output rows per row of x")
    if routing == "dense":
        return [rows]
    if routing == "direct":
        return [*choice_arguments(mapped), rows, *experts]
    return [
        Strided(
            "sorted_ids", DataType.s32, 1, "[most_blocks * block_rows]: output rows, by expert"
        ),
        Strided("block_experts", DataType.s32, 1, "[most_blocks]"),
        Strided("padded_rows", DataType.s32, 1, "[1]: how much of sorted_ids is in use"),
        Int32("most_blocks", "the size of block_experts"),
        Int32("block_rows", "rows in a block"),
        rows,
        *experts,
    ]


def token_types(packing: Packing) -> tuple[DataType, ...]:
    """The 8-bit types that such weights can meet. A product on them is 32 columns deep."""
    if packing.group not in (None, 32, 64, 128) or packing.zeros == "float":
        return ()
    return {"int4": (DataType.s8, DataType.e4m3), "mxfp4": (DataType.e4m3,)}.get(packing.code, ())


def check_tokens(packing: Packing, tokens: DataType) -> None:
    require(
        tokens in token_types(packing),
        f"the activations are {short_name(tokens)} and the weight is {packing}; 8-bit activations "
        "take int4 in even groups of 32 or more without float zero points, and FP8 ones also MXFP4",
    )


def choice_arguments(mapped: bool) -> list[Argument]:
    ids = Strided("topk_ids", DataType.s32, 1, "[tokens * top_k]")
    expert_map = Strided("expert_map", DataType.s32, 1, "[all_experts]: the local number, or -1")
    return [ids, expert_map, Int32("all_experts", "that the router knows")] if mapped else [ids]


@dataclass(frozen=True, kw_only=True)
class MarlinSpec(Spec):
    """Channels take the tensor cores' M side, from registers. Tokens take what they need of N."""

    op = "marlin_gemm"
    warpgroups = 2

    dtype: DataType
    packing: Packing
    widths: tuple[int, ...]
    slabs: int  # of 64 channels, per warpgroup
    resident_ctas: int
    stages: int
    routing: str = "dense"
    mapped: bool = False  # direct routing goes through an expert map
    bias: DataType | None = None
    row_weight: str | None = None  # whether a router weight scales the input or the output
    activation: str | None = None
    gated: bool = False  # even channels are the gate, and odd ones what it gates
    tokens: DataType | None = None  # an 8-bit type, with a scale for each token

    @property
    def tile_m(self) -> int:
        return self.widths[-1]

    @property
    def tile_n(self) -> int:
        return self.warpgroups * self.slabs * SLAB

    def _stages(self) -> Pipeline:
        """With the weights by bulk copies."""
        packing = self.packing
        slab_bytes = packing.block_bytes + packing.window_rows * packing.row_bytes
        weights = Tile(DataType.u8, self.tile_n // SLAB, slab_bytes)
        groups = Buffer("groups", Tile(DataType.u8, 1, BLOCK), self.stages, "each column's group")
        tokens = Tile(self.dtype, 2 * self.tile_m, BLOCK // 2, swizzled=True)
        purpose = "each half of a block's columns"
        if self.tokens:
            tokens, purpose = Tile(self.tokens, self.tile_m, BLOCK, True), "a block's columns"
        return Pipeline(
            "stages",
            by_tma=(
                Buffer("weights", weights, self.stages, "a packed block per slab"),
                *[groups] * packing.lookup,
            ),
            by_threads=(Buffer("tokens", tokens, self.stages, purpose),),
            copier=self.roles["token_loader"],
            consumers=(self.roles["consumer"],),
        )

    def _roles(
        self, weight_duty: str, consumer: int | None, loader: int | None, storer: bool = False
    ) -> Roles:
        warps = self.warpgroups * WARPGROUP_WARPS
        members = (
            Role("consumer", warps, "dequantise, multiply and store", consumer),
            Role("scheduler", 1, "finds each tile's expert and rows", loader),
            Role("weight_loader", 1, weight_duty, loader),
            *[Role("storer", 1, "moves the result's rows to global memory", loader)] * storer,
            Role("token_loader", 2 - storer, "cp.async gathers the rows of x", loader),
        )
        return Roles(members, self.resident_ctas)

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline: ...

    def _tiles(self, *more: tuple[str, DataType, int, str]) -> Pipeline:
        def each(name: str, dtype: DataType, count: int, purpose: str) -> Buffer:
            return Buffer(name, Tile(dtype, 1, count), _TILES_AHEAD, purpose)

        listed = round_up(self.tile_m, WARP_THREADS)
        sources = Tile(DataType.s64, 8, listed // 8)
        buffers = [
            each("work", DataType.s32, 4, "a tile's expert, first channel and row count"),
            Buffer("sources", sources, _TILES_AHEAD, "its rows of x, as [row % 8, row / 8]"),
            each("targets", DataType.s64, listed, "and of out: see Address"),
            *itertools.starmap(each, more),
        ]
        if self.row_weight:
            buffers.append(each("row_weights", DataType.f32, self.tile_m, "its router weights"))
        if self.tokens:
            buffers.append(each("token_scales", DataType.f32, self.tile_m, "its rows' scales"))
        readers = tuple(role for role in self.roles.members if role.name != "scheduler")
        return Pipeline("tiles", (), tuple(buffers), self.roles["scheduler"], readers)

    def _arguments(self) -> tuple[Argument, ...]:
        pairs = 1 if self.packing.group else "n / 2"
        arguments: list[Argument] = [
            Strided("x", self.tokens or self.dtype, 2, "[input rows, k]"),
            Strided("packed", DataType.u8, 3, "[experts, slabs, k_blocks] of blocks"),
            Strided("channel_scale", DataType.f32, 3, f"[experts, {pairs}, 2]"),
            Strided("out", self.dtype, 2, "[rows, n / 2]" if self.gated else "[rows, n]", True),
        ]
        if self.packing.row_bytes:
            arguments.append(
                Strided("table", DataType.u8, 3, "[experts, slabs, table_rows] of rows")
            )
        if self.packing.lookup:
            arguments += [
                Strided("visits", DataType.s32, 2, "[experts, k / 128] of visits"),
                Int32("code_blocks", "of a slab"),
                Int32("table_rows", "of a slab"),
            ]
        if self.tokens:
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
            Int32("lead", "packed columns ahead of x's first, a multiple of 8"),
            Int32("band", "blocks of rows that sweep n together"),
        )

    def _validate(self) -> None:
        self._require_among(
            dtype=HALVES,
            slabs=(1, 2),
            resident_ctas=(1, 2),
            routing=ROUTINGS,
            row_weight=ROW_WEIGHTS,
            activation=ACTIVATIONS if self.gated else (None, *ACTIVATIONS),
        )
        if self.bias is not None:
            require_float("bias", self.bias)
        if self.tokens:
            check_tokens(self.packing, self.tokens)
        activations.require_form(self.activation, self.gated)
        require(self.routing == "direct" or not self.mapped, "only direct routing takes a map")
        require(self.stages >= 2, f"stages is {self.stages}; a pipeline needs at least 2")
        require(
            list(self.widths) == sorted(set(self.widths)) and not any(w % 8 for w in self.widths),
            f"widths are {self.widths}; they must be rising multiples of 8",
        )
        sums, limit = self.slabs * self.tile_m // 2, 160 if self.resident_ctas == 1 else 32
        require(
            sums <= limit,
            f"accumulators take {self.slabs} x {self.tile_m} / 2 = {sums} registers; {limit} fit",
        )

    def _name_words(self) -> list[str]:
        words = [
            str(self.packing),
            short_name(self.dtype),
            self.routing + "mapped" * self.mapped,
            f"{self.tile_m}x{self.tile_n}",
            f"{self.stages}stage",
            self.bias and f"{short_name(self.bias)}bias",
            self.tokens and f"{short_name(self.tokens)}tokens",
            self.row_weight and f"weighted{self.row_weight}",
            *activations.name_words(self.activation, self.gated),
        ]
        return [word for word in words if word]
