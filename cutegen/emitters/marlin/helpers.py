"""The small kernels around the Marlin GEMM: sorting routes, reordering columns, summing experts."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.emitters.arguments import Argument, Int32, Strided
from cutegen.emitters.elements import HALVES, DataType, short_name
from cutegen.emitters.marlin.spec import choice_arguments, routing_arguments
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import Spec, require
from cutegen.emitters.tile import Buffer, Tile

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class AlignSpec(Spec):
    op = "moe_align"
    template = "moe_align.cu.j2"

    mapped: bool = False
    places: bool = False  # give places and offsets, with no padding, instead of vLLM's tables

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (Role("worker", MAX_EXPERTS // 32, "a thread has one expert, then one route"),)
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        def table(name: str, shape: str) -> Strided:
            return Strided(name, DataType.s32, 1, shape, written=True)

        routes = (
            *choice_arguments(self.mapped),
            Int32("rows", "tokens * top_k"),
            Int32("experts", f"at most {MAX_EXPERTS}"),
        )
        if self.places:
            return table("places", "[rows], or -1"), table("offsets", "[experts + 1]"), *routes
        return (
            table("sorted_ids", "[slots]"),
            table("block_experts", "[ceil(slots / block_rows)]"),
            table("padded_rows", "[1]"),
            *routes,
            Int32("block_rows", "each expert's rows are padded to a multiple of this"),
            Int32("grain", "it divides block_rows, and the routes of a block that is not the last"),
            Int32("slots", "enough for any routing"),
        )

    def _validate(self) -> None:
        pass

    def _name_words(self) -> list[str]:
        return ["mapped"] * self.mapped + ["places"] * self.places

    def _regions(self) -> list[Region]:
        per_expert = Tile(DataType.s32, 1, MAX_EXPERTS)
        return [
            Buffer("counts", per_expert, 1, "each expert's routes: from this CTA's on, then all"),
            Buffer("next", per_expert, 1, "its routes before that; then its next free slot"),
            Buffer("first_blocks", per_expert, 1, "its first block"),
            Buffer("seen_by", per_expert, 1, "a bit for each warp that has one of its routes now"),
            Buffer("seen", Tile(DataType.u8, 32, MAX_EXPERTS), 1, "how many such a warp has"),
            Buffer("warp_sums", Tile(DataType.s32, 1, 32), 1, "the blocks of each 32 experts"),
        ]


@dataclass(frozen=True, kw_only=True)
class SumSpec(Spec):
    op = "moe_sum"
    template = "moe_sum.cu.j2"
    vector = 8

    dtype: DataType
    mapped: bool = False
    weighted: bool = True
    places: bool = False  # the parts are sorted by expert

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "a thread has eight channels of one token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        weights = [Strided("router_weights", DataType.f32, 1, "[tokens * top_k]")]
        routes = [*choice_arguments(self.mapped), Int32("experts", "local ones")]
        if self.places:
            places = Strided("places", DataType.s32, 1, "[rows]: a route's row of parts, or -1")
            routes = [places, Int32("rows", "tokens * top_k")]
        return (
            Strided("parts", self.dtype, 2, "[tokens * top_k, n]"),
            Strided("out", self.dtype, 2, "[tokens, n]", written=True),
            *weights * self.weighted,
            *routes,
            Int32("top_k", "routes per token"),
            Int32("n", "channels, a multiple of 8"),
        )

    def _validate(self) -> None:
        require(self.dtype in HALVES, f"dtype is {self.dtype}; it must be bf16 or fp16")
        require(not (self.places and self.mapped), "places need no map")

    def _name_words(self) -> list[str]:
        return [
            short_name(self.dtype),
            *(x for x in ("mapped", "weighted", "places") if getattr(self, x)),
        ]

    def _regions(self) -> list[Region]:
        return []


@dataclass(frozen=True, kw_only=True)
class ReorderSpec(Spec):
    op = "marlin_reorder"
    template = "marlin_reorder.cu.j2"

    routing: str

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, "the CTA has one row"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("x", DataType.u16, 2, "[input rows, x_columns]"),
            Strided("order", DataType.s32, 2, "[experts, k]: the column of x, or -1"),
            Strided("out", DataType.u16, 2, "[rows, k]", written=True),
            *routing_arguments(self.routing),
            Int32("x_columns", "of x"),
            Int32("k", "packed columns"),
        )

    def _validate(self) -> None:
        require(
            self.routing in ("dense", "sorted"),
            f"routing is {self.routing}; it must be dense or sorted",
        )

    def _name_words(self) -> list[str]:
        return [self.routing]

    def _regions(self) -> list[Region]:
        return []
