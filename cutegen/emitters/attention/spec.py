"""The prefill kernel, for contiguous and for paged keys."""

import math
from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M
from cutegen.emitters.arguments import Argument, Int32, PanelMap
from cutegen.emitters.attention.heads import BYTES, HALVES, NOTE_STAGES, HeadsSpec
from cutegen.emitters.elements import DataType, byte_size
from cutegen.emitters.pipeline import Barriers, Pipeline
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import require
from cutegen.emitters.tile import Buffer, Tile

INPUT_TYPES = (*HALVES, DataType.e4m3)
QUERY_HOMES = ("registers", "single", "double")
_WORK_WORDS = 17  # struct Work


def _panels(name: str, dtype: DataType, rows: int, columns: int, count: int) -> Buffer:
    """Rows wider than a swizzle span are cut into panels, which lie one after the other."""
    span = math.gcd(columns, 128 // byte_size(dtype))
    tile = Tile(dtype, rows * columns // span, span, swizzled=True)
    return Buffer(name, tile, count, f"[{rows}, {columns}] in panels")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(HeadsSpec):
    op = "attention"
    template = "attention.cu.j2"

    block_keys: int
    warpgroups: int
    stages: int
    queries: str
    overlap: bool

    @property
    def fp8(self) -> bool:
        return bool(self.dtype == DataType.e4m3)

    @property
    def widens(self) -> bool:
        return self.cache in BYTES

    @property
    def tile_rows(self) -> int:
        return WGMMA_M * self.warpgroups

    @property
    def queries_in_registers(self) -> bool:
        return self.queries == "registers"

    @property
    def queries_first(self) -> bool:
        """Whether the next tile's queries can load while this one runs."""
        return self.queries != "single"

    @property
    def joins_tiles(self) -> bool:
        return self.queries_first and self.overlap

    @property
    def extended_wgmma(self) -> bool:
        return not {self.block_keys, self.dim_v} <= set(BASIC_WGMMA_WIDTHS)

    @cached_property
    def roles(self) -> Roles:
        loader = 32 if self.warpgroups == 3 else 40
        if self.masked:  # the reader has a row of the mask in flight
            loader = 56 if self.block_keys == 64 else 72
        consumer = 160 if self.warpgroups == 3 else (504 - loader) // 2
        helpers = [("mask_reader", 1, "packs the mask and drops hidden blocks")] * self.masked
        if self.fp8:
            helpers.append(("transposer", 2 - self.masked, "turns V to suit FP8 wgmma"))
        elif self.widens:  # with a fourth warpgroup
            consumer = (512 - 2 * loader) // 2
            helpers.append(("key_widener", 3 - self.masked, "turn K into 16 bits"))
            helpers.append(("value_widener", 3, "turn V into 16 bits"))
        elif spare := 2 - self.masked:
            helpers.append(("spare", spare, "exit at once"))
        return Roles(
            (
                Role("consumer", WARPGROUP_WARPS * self.warpgroups, "16 rows each", consumer),
                Role("key_loader", 1, "claims tiles, and loads Q and K by TMA", loader),
                Role("value_loader", 1, "loads V by TMA", loader),
                *(Role(*helper, loader) for helper in helpers),
            )
        )

    @cached_property
    def _operands(self) -> tuple[Buffer, Buffer, Buffer]:
        return (
            _panels("q", self.dtype, self.tile_rows, self.dim, 1 + (self.queries == "double")),
            _panels("k", self.dtype, self.block_keys, self.dim, self.stages),
            _panels("v", self.dtype, self.block_keys, self.dim_v, self.stages),
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        roles, (q, k, v) = self.roles, self._operands
        consumer = (roles["consumer"],)
        v_readers = (roles["transposer"],) if self.fp8 else consumer

        def written_by(writer: str, name: str, buffer: Buffer) -> Pipeline:
            readers = tuple(role for role in roles.members if role.name not in (writer, "spare"))
            return Pipeline(name, (), (buffer,), roles[writer], readers)

        work = Buffer("work", Tile(DataType.s32, 1, _WORK_WORDS), NOTE_STAGES, "describes a tile")
        rings = [
            written_by("key_loader", "tiles", work),
            Pipeline("queries", (q,), (), None, consumer),
        ]
        if self.widens:
            for name, buffer in (("key", k), ("value", v)):
                widener = roles[f"{name}_widener"]
                rings.append(Pipeline(f"{name}s", (), (buffer,), widener, consumer))
        else:
            rings.append(Pipeline("keys", (k,), (), None, consumer))
            rings.append(Pipeline("values", (v,), (), roles["value_loader"], v_readers))
        if self.fp8:
            turned = _panels("v_transposed", self.dtype, self.dim_v, self.block_keys, self.stages)
            rings.append(Pipeline("transposed", (), (turned,), roles["transposer"], consumer))
        if self.masked:
            tile = Tile(DataType.u32, self.tile_rows + 2, self.block_keys // 32)
            bits = Buffer("bits", tile, NOTE_STAGES, "a block of the mask")
            rings.append(written_by("mask_reader", "masks", bits))
        return tuple(rings)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        q, k, v = (buffer.tile for buffer in self._operands)
        pool = "[outer, row, head, column]"
        if self.cache:
            k = v = Tile(self.cache, self.block_keys, 128 // byte_size(self.cache), swizzled=True)
            pool = "[page, slot, head, column]"
        return (
            PanelMap("q", q, "[outer, row, head, column]"),
            PanelMap("k", k, pool),
            PanelMap("v", v, pool),
            *self._shared_arguments(),
            Int32("pack_heads", "see Pack"),
            Int32("pack_inverse", "see Pack"),
            Int32("packs_per_kv_head", "see Batch"),
            Int32("tile_tokens", "the tile's rows over its heads"),
            Int32("section_keys", "see Batch"),
            *[Int32("box_keys", "see PagedSource")] * self.paged,
        )

    def _validate(self) -> None:
        require(self.dtype in INPUT_TYPES, f"dtype is {self.dtype}; it must be bf16, fp16 or e4m3")
        self._validate_heads(step=64 if self.fp8 or self.paged else 32)
        require(
            self.queries in QUERY_HOMES,
            f"queries is {self.queries!r}; it must be one of {', '.join(QUERY_HOMES)}",
        )
        require(
            self.warpgroups in ((2,) if self.masked or self.widens else (2, 3)),
            f"warpgroups is {self.warpgroups}; it must be 2, or 3 without a boolean mask or an "
            "8-bit cache",
        )
        narrow = self.fp8 or self.widens
        require(not narrow or self.dim_v <= 128, f"dim_v is {self.dim_v}; 8-bit values allow 128")
        require(not (self.fp8 and self.overlap), "overlap is True; FP8 has no registers for it")
        sizes = (64, 128) if self.fp8 or self.masked else range(16, 257, 16)
        require(
            self.block_keys in sizes,
            f"block_keys is {self.block_keys}; it must be a multiple of 16 up to 256, and 64 or "
            "128 with FP8 or a boolean mask",
        )

    def _name_words(self) -> list[str]:
        sizes = f"{self.tile_rows}x{self.block_keys}x{self.stages}"
        return self._named(sizes, self.queries, *["serial"] * (not self.overlap))

    def _regions(self) -> list[Region]:
        regions: list[Region] = [*(b for r in self.pipelines for b in r.buffers), *self.pipelines]
        if self.widens:
            return [*regions, *(Barriers(f"{x}_landed", self.stages, "in 8 bits") for x in "kv")]
        return [*regions, Barriers("landed", 1, "a block of V that has keys to zero")]
