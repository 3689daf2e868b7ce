"""The kernel arguments that say which keys each token sees. The logits and the top-k share them."""

from cutegen.core.arguments import Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.tile import Buffer, Tile

TOKEN_KEYS = (
    Strided("starts", DataType.s32, 1, "[all tokens]: each token's first key; null means 0"),
    Strided("ends", DataType.s32, 1, "[all tokens]: the key after each token's last"),
    Strided("cu_seqlens_q", DataType.s32, 1, "[requests + 1]; null means one token each"),
    Strided("page_table", DataType.s32, 2, "[request, column]; null for contiguous keys"),
    Int32("requests", "the rows of page_table"),
    Int32("key_count", "the contiguous keys, or the slots that a row of page_table reaches"),
    Int32("max_keys", "the most keys that a token sees"),
    Int32("pages", "the pages in the cache; contiguous keys count as one"),
    Int32("page_size", "the slots in a page"),
    Int32("first_token", "the launch's first token, which has row 0 of the logits"),
    Int32("tokens", "the launch's tokens"),
)

WARP_SUMS = Buffer("warp_sums", Tile(DataType.s32, 2, 32), 1, "for prefix sums over the CTA")
SHARE_START = Buffer("start", Tile(DataType.s32, 1, 4), 1, "where the CTA's share begins")
