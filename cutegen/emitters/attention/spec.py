"""What the prefill kernels share, for contiguous and for paged keys."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import round_up
from cutegen.emitters.arguments import Argument, Int32, PanelMap
from cutegen.emitters.attention.heads import BYTES, NOTE_STAGES, HeadsSpec
from cutegen.emitters.elements import HALVES, DataType, byte_size
from cutegen.emitters.pipeline import Barriers, Pipeline
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import require
from cutegen.emitters.tile import Buffer, Tile

INPUT_TYPES = (*HALVES, DataType.e4m3)
WORK = Tile(DataType.s32, 1, 17)  # struct Work
_ALIGNED_BLOCKS = "whether key blocks start at multiples of their size, for batch invariance"


def panels(name: str, dtype: DataType, rows: int, columns: int, count: int) -> Buffer:
    """Rows wider than a swizzle span are cut into panels, which lie one after the other."""
    span = math.gcd(columns, 128 // byte_size(dtype))
    tile = Tile(dtype, rows * columns // span, span, swizzled=True)
    return Buffer(name, tile, count, f"[{rows}, {columns}] in panels")


@dataclass(frozen=True, kw_only=True)
class PrefillSpec(HeadsSpec):
    op = "attention"

    block_keys: int
    stages: int

    @property
    def fp8(self) -> bool:
        return bool(self.dtype == DataType.e4m3)

    @property
    @abstractmethod
    def tile_rows(self) -> int: ...

    @property
    def _shapes(self) -> tuple[str, str, str]:
        """Of Q, K and V."""
        pool = "[page, slot, head, column]" if self.paged else "[outer, row, head, column]"
        return "[outer, row, head, column]", pool, pool

    def _tile_arguments(self) -> list[Argument]:
        return [
            *self._shared_arguments(),
            Int32("pack_heads", "see Pack"),
            Int32("pack_inverse", "see Pack"),
            Int32("packs_per_kv_head", "see Batch"),
            Int32("tile_tokens", "the tile's rows over its heads"),
            Int32("section_keys", "see Batch"),
            *([Int32("aligned_blocks", _ALIGNED_BLOCKS)] if self.local else []),
        ]

    def _validate(self) -> None:
        require(self.dtype in INPUT_TYPES, f"dtype is {self.dtype}; it must be bf16, fp16 or e4m3")
        self._validate_heads(step=64 if self.fp8 or self.paged else 32)
        narrow = self.fp8 or self.cache in BYTES
        require(not narrow or self.dim_v <= 128, f"dim_v is {self.dim_v}; 8-bit values allow 128")


@dataclass(frozen=True, kw_only=True)
class TmaSpec(PrefillSpec):
    """A schedule whose warps have roles, and whose loaders use TMA."""

    @property
    def transposes(self) -> bool:
        """Whether helper warps turn V."""
        return False

    @property
    def widens(self) -> bool:
        """Whether helper warps widen an 8-bit cache in shared memory."""
        return False

    @property
    def query_buffers(self) -> int:
        return 1

    @property
    def queries_first(self) -> bool:
        """Whether the next tile's queries can load while this one runs."""
        return False

    def _roles(self, warps: int, loader: int = 40) -> Roles:
        if warps == 12:
            loader = 32
        if self.masked:  # the reader has a row of the mask in flight
            loader = 56 if self.block_keys <= 64 else 72
        consumer = 160 if warps == 12 else (504 - loader) // 2
        helpers = [("mask_reader", 1, "packs the mask and drops hidden blocks")] * self.masked
        if self.transposes:
            helpers.append(("transposer", 2 - self.masked, "turns V to suit FP8 wgmma"))
        elif self.widens:  # with a fourth warpgroup
            consumer = (512 - 2 * loader) // 2
            helpers.append(("key_widener", 3 - self.masked, "turn K into 16 bits"))
            helpers.append(("value_widener", 3, "turn V into 16 bits"))
        elif spare := 2 - self.masked:
            helpers.append(("spare", spare, "exit at once"))
        return Roles(
            (
                Role("consumer", warps, f"{self.tile_rows // warps} rows each", consumer),
                Role("key_loader", 1, "claims tiles, and loads Q and K by TMA", loader),
                Role("value_loader", 1, "loads V by TMA", loader),
                *(Role(*helper, loader) for helper in helpers),
            )
        )

    @cached_property
    def _operands(self) -> tuple[Buffer, Buffer, Buffer]:
        stored = self.cache if self.cache and not self.widens else self.dtype
        step = 128 // byte_size(stored) if self.paged else 1  # pages land in whole panels
        return (
            panels("q", self.dtype, self.tile_rows, self.dim, self.query_buffers),
            panels("k", stored, self.block_keys, round_up(self.dim, step), self.stages),
            panels("v", stored, self.block_keys, round_up(self.dim_v, step), self.stages),
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        roles, (q, k, v) = self.roles, self._operands
        consumer = (roles["consumer"],)
        v_readers = (roles["transposer"],) if self.transposes else consumer

        def written_by(writer: str, name: str, buffer: Buffer) -> Pipeline:
            readers = tuple(role for role in roles.members if role.name not in (writer, "spare"))
            return Pipeline(name, (), (buffer,), roles[writer], readers)

        rings = [
            written_by(
                "key_loader", "tiles", Buffer("work", WORK, NOTE_STAGES, "describes a tile")
            ),
            Pipeline("queries", (q,), (), None, consumer),
        ]
        if self.widens:
            for name, buffer in (("key", k), ("value", v)):
                widener = roles[f"{name}_widener"]
                rings.append(Pipeline(f"{name}s", (), (buffer,), widener, consumer))
        else:
            rings.append(Pipeline("keys", (k,), (), None, consumer))
            rings.append(Pipeline("values", (v,), (), roles["value_loader"], v_readers))
        if self.transposes:
            turned = panels("v_transposed", self.dtype, self.dim_v, self.block_keys, self.stages)
            rings.append(Pipeline("transposed", (), (turned,), roles["transposer"], consumer))
        if self.masked:
            tile = Tile(DataType.u32, self.tile_rows + 2, self.block_keys // 32)
            bits = Buffer("bits", tile, NOTE_STAGES, "a block of the mask")
            rings.append(written_by("mask_reader", "masks", bits))
        return tuple(rings)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        q, k, v = (buffer.tile for buffer in self._operands)
        if self.cache:
            k = v = Tile(self.cache, self.block_keys, 128 // byte_size(self.cache), swizzled=True)
        return (
            *map(PanelMap, "qkv", (q, k, v), self._shapes),
            *self._tile_arguments(),
            *[Int32("box_keys", "see PagedSource")] * self.paged,
        )

    def _regions(self) -> list[Region]:
        regions: list[Region] = [*(b for r in self.pipelines for b in r.buffers), *self.pipelines]
        if self.widens:
            return [*regions, *(Barriers(f"{x}_landed", self.stages, "in 8 bits") for x in "kv")]
        return [*regions, Barriers("landed", 1, "a block of V that has keys to zero")]
