"""The kernel that scores blocks of keys by their largest logit."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.archs import Arch
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.emitters.indexer.arguments import SHARE_START, TOKEN_KEYS, WARP_SUMS
from cutegen.emitters.indexer.logits import STAGE_KEYS

DTYPES = (DataType.bf16, DataType.f16)
HEAD_CLASSES = (1, 2, 4, 8)
BLOCK_SIZES = (16, 32, 64, 128)  # each divides a step of the scheduler
_WARP_ROWS = 40  # more query rows would not fit in a warp's registers beside two tiles of keys


@dataclass(frozen=True, kw_only=True)
class BlockScoresSpec(Spec):
    op = "index_blocks"
    template = "indexer/blocks.cu.j2"
    step_keys = STAGE_KEYS

    dtype: DataType
    heads: int
    decodes: bool  # each token is a request

    @property
    def warp_tokens(self) -> int:
        return 1 if self.decodes else _WARP_ROWS // max(self.heads, 2)

    @property
    def item_tokens(self) -> int:
        return 1 if self.decodes else self.warp_tokens * self.roles.threads // 32

    @cached_property
    def roles(self) -> Roles:
        worker = Role("worker", 4, "score keys straight from global memory")
        return Roles((worker,), resident_ctas=4 if self.decodes else 2)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        rows = "[tokens * heads]; blocks are contiguous"
        return (
            Strided("q", self.dtype, 2, "[all tokens, heads]; columns are contiguous"),
            Strided("keys", self.dtype, 2, "[page, slot]; columns are contiguous"),
            Strided("scores", DataType.f32, 1, rows, written=True),
            Strided("lengths", DataType.s32, 1, "[all tokens * heads]: a row's blocks", True),
            *TOKEN_KEYS,
            Int32("heads", "the heads of q"),
            Int32("dim", "the columns of a key"),
            Int32("block_shift", "log2 of the keys in a block"),
            Int32("first_blocks", "a token's first blocks, which always win"),
            Int32("local_blocks", "a token's last blocks, which always win"),
            Int32("skip_keys", "a token with at most this many keys needs no scores"),
        )

    def _validate(self) -> None:
        self._require_among(dtype=DTYPES, heads=HEAD_CLASSES)

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), f"h{self.heads}", *(["decode"] if self.decodes else [])]

    def _regions(self) -> list[Region]:
        return [WARP_SUMS, SHARE_START]


def scores_spec(arch: Arch, dtype: DataType, heads: int, decodes: bool) -> BlockScoresSpec:
    padded = next(x for x in HEAD_CLASSES if x >= heads)
    return BlockScoresSpec(arch=arch.name, dtype=dtype, heads=padded, decodes=decodes)
