"""The two schedules of the indexer's logits."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

from cutegen.archs import Arch
from cutegen.archs.arch import WARPGROUP_WARPS, Feature
from cutegen.core.arguments import Argument, AtomMap, Int32, Strided
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.indexer.arguments import SHARE_START, TOKEN_KEYS, WARP_SUMS

HEAD_CLASSES = (16, 32, 64)  # other head counts are padded to the next of these
DIMS = (64, 128)  # a tile is 128 wide, and narrower keys are padded with zeros
STAGE_KEYS = 128
_ITEM_STAGES = 2
_MOST_STAGES = 8
_PRODUCER_DUTY = "walks the CTA's work items and loads their keys"


@dataclass(frozen=True, kw_only=True)
class LogitsSpec(Spec):
    """What both schedules share. A group is the warps that take the same tokens."""

    op = "index_logits"
    stage_keys = STAGE_KEYS
    uses_tma: ClassVar[bool]

    heads: int

    @property
    @abstractmethod
    def group_columns(self) -> int:
        """The query rows of one group, which lie on the MMA's N side."""

    @property
    @abstractmethod
    def token_groups(self) -> int: ...

    @property
    def group_tokens(self) -> int:
        return self.group_columns // self.heads

    @property
    def item_tokens(self) -> int:
        """The most tokens that share one pass over their keys."""
        return self.token_groups * self.group_tokens

    def _shared_arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("key_scales", DataType.f32, 2, "[page, slot]"),
            Strided("weights", DataType.f32, 2, "[all tokens, head]; heads are contiguous"),
            Strided("logits", DataType.f32, 1, "[tokens]; keys are contiguous", written=True),
            *TOKEN_KEYS,
            Int32("heads", f"the query heads, at most {self.heads}"),
            Int32("box_shift", "log2 of the keys in a box, which divides a page and a stage"),
            Int32("skip_keys", "a token with at most this many keys needs no logits"),
        )

    def _validate(self) -> None:
        self._require_among(heads=HEAD_CLASSES)

    def _pipeline(self, name: str, tiles: tuple[Buffer, ...], small: Buffer) -> Pipeline:
        by_tma, by_threads = (tiles, (small,)) if self.uses_tma else ((), (*tiles, small))
        return Pipeline(name, by_tma, by_threads, self.roles["producer"], (self.roles["consumer"],))

    def _regions(self) -> list[Region]:
        rows = Tile(DataType.e4m3, self.item_tokens * self.heads, max(DIMS), swizzled=True)
        queries = (Buffer("q", rows, _ITEM_STAGES, "an item's queries"),) if self.uses_tma else ()
        work = Buffer("work", Tile(DataType.s32, 1, 8), _ITEM_STAGES, "an item's descriptor")
        items = self._pipeline("items", queries, work)
        fixed: list[Region] = [*items.buffers, items, WARP_SUMS, SHARE_START]

        keys = Tile(DataType.e4m3, STAGE_KEYS, max(DIMS), swizzled=True)
        scales = Tile(DataType.f32, 1, STAGE_KEYS)
        room = self.target.shared_bytes - sum(region.nbytes for region in fixed)
        count = min(room // (keys.nbytes + scales.nbytes + 16), _MOST_STAGES)  # with two barriers
        stages = self._pipeline(
            "stages",
            (Buffer("keys", keys, count, "the keys' codes"),),
            Buffer("scales", scales, count, "the keys' scales"),
        )
        return [*fixed, *stages.buffers, stages]


@dataclass(frozen=True, kw_only=True)
class WgmmaLogitsSpec(LogitsSpec):
    template = "indexer/logits_wgmma.cu.j2"
    needs = (Feature.WGMMA, Feature.TMA)
    uses_tma = True

    decodes: bool  # every request has one token

    @property
    def group_columns(self) -> int:
        return self.heads if self.decodes else min(256, 8 * self.heads)

    @property
    def token_groups(self) -> int:
        return 1 if self.decodes else 2

    @property
    def key_groups(self) -> int:
        """The warpgroups that divide a stage's keys."""
        return 2 if self.decodes else 1

    @cached_property
    def roles(self) -> Roles:
        warps = WARPGROUP_WARPS * self.token_groups * self.key_groups
        duty = f"a warpgroup scores 64 keys against {self.group_columns} query rows at a time"
        if self.decodes:
            return Roles((Role("consumer", warps, duty), Role("producer", 1, _PRODUCER_DUTY)))
        many, few = 216, 72
        return Roles(
            (
                Role("consumer", warps, duty, many),
                Role("producer", 1, _PRODUCER_DUTY, few),
                Role("spare", WARPGROUP_WARPS - 1, "give their registers to the consumers", few),
            )
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        atom = Tile(DataType.e4m3, 8, max(DIMS), swizzled=True)
        return (
            AtomMap("q", atom, "[all tokens, head, dim]"),
            AtomMap("keys", atom, "[page, slot, dim]"),
            *self._shared_arguments(),
        )

    def _name_words(self) -> list[str]:
        return ["wgmma", f"h{self.heads}", f"t{self.item_tokens}"]


@dataclass(frozen=True, kw_only=True)
class MmaLogitsSpec(LogitsSpec):
    template = "indexer/logits_mma.cu.j2"
    uses_tma = False

    @property
    def group_columns(self) -> int:
        return 64

    @property
    def token_groups(self) -> int:
        return 4

    @cached_property
    def roles(self) -> Roles:
        duty = f"each scores 16 keys against {self.group_columns} query rows at a time"
        return Roles(
            (Role("consumer", self.token_groups, duty), Role("producer", 1, _PRODUCER_DUTY))
        )

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("q", DataType.e4m3, 2, "[all tokens, head]; columns are contiguous"),
            Strided("keys", DataType.e4m3, 2, "[page, slot]; columns are contiguous"),
            *self._shared_arguments(),
            Int32("dim", "the columns of a query and of a key"),
        )

    def _name_words(self) -> list[str]:
        return ["mma", f"h{self.heads}", f"t{self.item_tokens}"]


@cache
def logits_spec(arch: Arch, heads: int, decodes: bool, debug: bool = False) -> LogitsSpec:
    """Return the target's kernel for so many heads. With `decodes`, a request has one token."""
    padded = next(each for each in HEAD_CLASSES if heads <= each)
    if Feature.WGMMA in arch.features:
        return WgmmaLogitsSpec(arch=arch.name, debug=debug, heads=padded, decodes=decodes)
    return MmaLogitsSpec(arch=arch.name, debug=debug, heads=padded)
