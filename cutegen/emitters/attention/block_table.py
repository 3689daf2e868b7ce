"""The kernel that turns lists of key blocks into page tables for the decode kernel."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention.heads import TRIM_ARGUMENTS


@dataclass(frozen=True, kw_only=True)
class BlockTableSpec(Spec):
    op = "block_table"
    template = "attention/block_table.cu.j2"
    most_blocks = 1024  # in one list
    trimmed = True  # it takes used lengths and left padding

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "sort one list, and look up the pages of its blocks"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        s32, f32 = DataType.s32, DataType.f32
        return (
            Strided("block_indices", s32, 4, "[request, token, KV head, entry]"),
            Strided("q_bounds", s32, 1, "cu_seqlens_q; null in a padded batch"),
            Strided("k_bounds", s32, 1, "cu_seqlens_k, or null"),
            *TRIM_ARGUMENTS,
            Strided("page_table", s32, 2, "[request, column]; if null, a request is one page"),
            *(Strided(f"{x}_scale", f32, 2, "[request, KV head]; may be null") for x in "qkv"),
            Strided("table", s32, 3, "[KV head, token, column]: each piece's page", written=True),
            Strided("lengths", s32, 2, "[KV head, token]: a list's visible keys", written=True),
            Strided("bounds", s32, 1, "[tokens + 1]: each token's rows of q", written=True),
            Strided("used", s32, 1, "[tokens]: 1 for a token in use, or else 0", written=True),
            Strided("scales", f32, 3, "[q k v, KV head, token]", written=True),
            Int32("wide_indices", "whether block_indices is int64"),
            Int32("entries", "the entries of a list"),
            Int32("block_size", "the keys in a block"),
            Int32("piece_size", "the keys in a piece, which is a part of a block within one page"),
            Int32("page_size", "the slots in a page"),
            Int32("pages", "the pages in the cache"),
            Int32("page_step", "a piece's page in `table` is page * page_step + its first slot"),
            Int32("requests", "the requests in the batch"),
            Int32("q_rows", "the tokens of a request in a padded batch, or else all tokens"),
            Int32("k_rows", "the most keys of a request, or all keys with cu_seqlens_k"),
            Int32("kv_heads", "the KV heads"),
            Int32("causal", "whether the keys past a token's position are hidden"),
            Int32("first_token", "the launch's first token, counted through the whole batch"),
            Int32("tokens", "the launch's tokens"),
        )

    def _validate(self) -> None:
        pass

    def _name_words(self) -> list[str]:
        return []

    def _regions(self) -> list[Region]:
        blocks = Tile(DataType.s32, 1, self.most_blocks)
        return [
            Buffer("listed", blocks, 1, "the list's visible blocks; later in ascending order"),
            Buffer("distinct", blocks, 1, "the list without its repeats"),
        ]
