"""The kernel that sorts token-expert assignments by expert."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.marlin.routing import choice_arguments

MAX_EXPERTS = 1024


@dataclass(frozen=True, kw_only=True)
class AlignSpec(Spec):
    op = "moe_align"
    template = "moe/align.cu.j2"

    mapped: bool = False  # whether there is an expert map
    places: bool = False  # write permuted indices and offsets, instead of vLLM's padded tables

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (Role("worker", MAX_EXPERTS // 32, "a thread has one expert, then one assignment"),)
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        def table(name: str, shape: str) -> Strided:
            return Strided(name, DataType.s32, 1, shape, written=True)

        assignments = (
            *choice_arguments(self.mapped),
            Int32("rows", "tokens * top_k"),
            Int32("experts", f"the local experts, at most {MAX_EXPERTS}"),
        )
        if self.places:
            return (
                table("places", "[rows]: permuted indices, or -1"),
                table("offsets", "[experts + 1]"),
                *assignments,
            )
        return (
            table("sorted_ids", "[slots]"),
            table("block_experts", "[ceil(slots / block_rows)]"),
            table("padded_rows", "[1]"),
            *assignments,
            Int32("block_rows", "each expert's rows are padded to a multiple of this"),
            Int32(
                "grain", "divides block_rows, and the used rows of all but an expert's last block"
            ),
            Int32("slots", "the length of sorted_ids, which is enough for any routing"),
        )

    def _validate(self) -> None:
        pass

    def _name_words(self) -> list[str]:
        return [word for word in ("mapped", "places") if getattr(self, word)]

    def _regions(self) -> list[Region]:
        per_expert = Tile(DataType.s32, 1, MAX_EXPERTS)
        return [
            Buffer("counts", per_expert, 1, "an expert's assignments from this CTA on; later all"),
            Buffer("next", per_expert, 1, "its earlier assignments; later its next free slot"),
            Buffer("first_blocks", per_expert, 1, "each expert's first block"),
            Buffer("seen_by", per_expert, 1, "a bit for each warp that now has the expert"),
            Buffer("seen", Tile(DataType.u8, 32, MAX_EXPERTS), 1, "assignments by warp and expert"),
            Buffer("warp_sums", Tile(DataType.s32, 1, 32), 1, "the blocks of each 32 experts"),
        ]
