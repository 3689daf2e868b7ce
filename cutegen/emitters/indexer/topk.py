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
    pass_keys = 16384  # the logits that a CTA filters with one round of loads
    unsplit_keys = 32768  # a row of up to this many logits stays with one CTA
    shared_bitmap_keys = 131072  # the longest row whose bitmap fits in shared memory
    most_split_rows = 256  # each needs a counter

    @property
    def counter_words(self) -> int:
        return self.most_split_rows

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 16, "sample, filter and select one row"),), resident_ctas=2)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        bitmaps = "[tokens]: a bit for each logit; null if every row's fits in shared memory"
        return (
            Strided("logits", DataType.f32, 1, "[tokens]; keys are contiguous"),
            Strided("out", DataType.s32, 1, "[all tokens]; rows are contiguous", written=True),
            Strided("bitmaps", DataType.s32, 1, bitmaps, written=True),
            Strided("counters", DataType.s32, 1, "[tokens]: a row's finished CTAs", written=True),
            *TOKEN_KEYS,
            Int32("k", "the positions to select from each row"),
            Int32("row_ctas", "the most CTAs that filter one row"),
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
            words("candidates", self.capacity, "the positions that passed the filter"),
            words("bitmap", self.shared_bitmap_keys // 32, "the filter's bits; later the choices"),
            WARP_SUMS,
            words("found", 4, "the threshold's bin, the ranks wanted from it, and its count"),
        ]
