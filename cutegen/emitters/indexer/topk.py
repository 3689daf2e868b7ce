"""The kernel that selects each row's k largest logits."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.indexer.arguments import TOKEN_KEYS, WARP_SUMS


@dataclass(frozen=True, kw_only=True)
class TopKSpec(Spec):
    op = "topk_indices"
    template = "indexer/topk.cu.j2"

    capacity = 8192  # the logits that a CTA selects among in registers
    pass_keys = 8192  # the logits that a CTA filters with one round of loads
    unsplit_keys = 16384  # a row of up to this many logits stays with one CTA
    most_row_ctas = 32  # a warp adds up their counts
    saved_words = 2 * capacity + 4  # a CTA's candidates and their count
    most_split_rows = 256  # each needs a counter

    @property
    def counter_words(self) -> int:
        return self.most_split_rows

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 16, "sample, filter and select one row"),), resident_ctas=2)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        lists = "[tokens]: the candidates of each of a row's CTAs; null if it has only one"
        return (
            Strided("logits", DataType.f32, 1, "[tokens]; keys are contiguous"),
            Strided("out", DataType.s32, 1, "[all tokens]; rows are contiguous", written=True),
            Strided("lists", DataType.s32, 1, lists, written=True),
            Strided("counters", DataType.s32, 1, "[tokens]: a row's finished CTAs", written=True),
            *TOKEN_KEYS,
            Int32("k", "the positions to select from each row"),
            Int32("row_ctas", "the most CTAs that filter one row"),
            Int32(
                "follows_scorer", "whether the previous kernel has waited for all but the logits"
            ),
            Int32("as_slots", "whether to turn the positions into slots of the cache"),
        )

    def _validate(self) -> None:
        pass

    def _name_words(self) -> list[str]:
        return []

    def _regions(self) -> list[Region]:
        def words(name: str, count: int, purpose: str) -> Buffer:
            return Buffer(name, Tile(DataType.s32, 1, count), 1, purpose)

        return [
            words("histogram", 4 * self.roles.threads + 4, "the counts of one digit, and a spare"),
            Buffer("candidates", Tile(DataType.f32, 2, self.capacity), 1, "values and positions"),
            Buffer("members", Tile(DataType.f32, 1, 128), 1, "the logits in the threshold's bin"),
            WARP_SUMS,
            words("found", 8, "what one thread has found out about the threshold"),
        ]
