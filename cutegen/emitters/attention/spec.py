"""The attention kernel."""

import math
from dataclasses import dataclass
from functools import cached_property

from cutegen.archs.arch import BASIC_WGMMA_WIDTHS, WARPGROUP_WARPS, WGMMA_M
from cutegen.emitters.arguments import Argument, Float32, Int32, PanelMap, Strided
from cutegen.emitters.elements import DataType, byte_size, require_float, short_name
from cutegen.emitters.pipeline import Barriers, Pipeline
from cutegen.emitters.roles import Role, Roles
from cutegen.emitters.shared import Region
from cutegen.emitters.spec import Spec, require
from cutegen.emitters.tile import Buffer, Tile

INPUT_TYPES = (DataType.bf16, DataType.f16, DataType.e4m3)
QUERY_HOMES = ("registers", "single", "double")
FEATURES = ("local", "masked", "softcap", "alibi")
_WORK_WORDS = 16  # struct Work
_NOTE_STAGES = 4  # of the rings that carry tiles' descriptions and masks


def _panels(name: str, dtype: DataType, rows: int, columns: int, count: int) -> Buffer:
    """Rows wider than a swizzle span are cut into panels, which lie one after the other."""
    span = math.gcd(columns, 128 // byte_size(dtype))
    tile = Tile(dtype, rows * columns // span, span, swizzled=True)
    return Buffer(name, tile, count, f"[{rows}, {columns}] in panels")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    """Lengths, heads, the causal bound, sinks, scales and the log-sum-exp are run-time values:
    they cost nothing inside a tile."""

    op = "attention"
    template = "attention.cu.j2"

    dtype: DataType
    out: DataType
    dim: int
    dim_v: int
    block_keys: int
    warpgroups: int
    stages: int
    queries: str
    overlap: bool
    local: bool = False  # a left bound or chunks
    masked: bool = False  # a boolean mask
    softcap: bool = False
    alibi: bool = False

    @property
    def fp8(self) -> bool:
        return bool(self.dtype == DataType.e4m3)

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

        work = Buffer("work", Tile(DataType.s32, 1, _WORK_WORDS), _NOTE_STAGES, "describes a tile")
        rings = [
            written_by("key_loader", "tiles", work),
            Pipeline("queries", (q,), (), None, consumer),
            Pipeline("keys", (k,), (), None, consumer),
            Pipeline("values", (v,), (), roles["value_loader"], v_readers),
        ]
        if self.fp8:
            turned = _panels("v_transposed", self.dtype, self.dim_v, self.block_keys, self.stages)
            rings.append(Pipeline("transposed", (), (turned,), roles["transposer"], consumer))
        if self.masked:
            tile = Tile(DataType.u32, self.tile_rows + 2, self.block_keys // 32)
            bits = Buffer("bits", tile, _NOTE_STAGES, "a block of the mask")
            rings.append(written_by("mask_reader", "masks", bits))
        return tuple(rings)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        f32, rows = DataType.f32, "[sequence, token, head]"
        maps = (PanelMap(b.name, b.tile, "[outer, row, head, column]") for b in self._operands)
        optional: dict[str, list[Argument]] = {
            "local": [Int32("left", "see Band"), Int32("chunk", "see Band")],
            "masked": [
                Strided("mask", DataType.u8, 4, "[sequence, head, query, key]"),
                Int32("mask_queries", "that the mask covers"),
                Int32("mask_keys", "likewise"),
            ],
            "softcap": [Float32("softcap", "the largest magnitude of a score")],
            "alibi": [Strided("slopes", f32, 2, "[sequence, head]")],
        }
        return (
            *maps,
            Strided("out", self.out, 3, f"{rows}; columns are contiguous", written=True),
            Strided("lse", f32, 3, f"{rows}, or null", written=True),
            Strided("counters", DataType.u32, 1, "see Scheduler", written=True),
            *(Strided(f"{x}_bounds", DataType.s32, 1, "[sequences + 1], or null") for x in "qk"),
            *(Strided(f"{x}_scale", f32, 2, "[sequence, KV head], or null") for x in "qkv"),
            Strided("sinks", f32, 1, "[head], or null"),
            Int32("sequences", "in the batch"),
            *(Int32(f"{x}_rows", "of a padded sequence, or of all that have bounds") for x in "qk"),
            Int32("kv_heads", "of K and V"),
            Int32("pack_heads", "see Pack"),
            Int32("pack_inverse", "see Pack"),
            Int32("packs_per_kv_head", "see Batch"),
            Int32("tile_tokens", "the tile's rows over its heads"),
            Int32("section_keys", "see Batch"),
            Int32("value_dim", "the columns of out"),
            Int32("right", "see Band"),
            Float32("score_scale", "with those of Q and K that are numbers"),
            Float32("value_scale", "V's, if it is a number"),
            *(each for name in FEATURES if getattr(self, name) for each in optional[name]),
        )

    def _validate(self) -> None:
        require(self.dtype in INPUT_TYPES, f"dtype is {self.dtype}; it must be bf16, fp16 or e4m3")
        require_float("out", self.out)
        require(
            self.queries in QUERY_HOMES,
            f"queries is {self.queries!r}; it must be one of {', '.join(QUERY_HOMES)}",
        )
        require(
            self.warpgroups in ((2,) if self.masked else (2, 3)),
            f"warpgroups is {self.warpgroups}; it must be 2, or 3 without a boolean mask",
        )
        step = 64 if self.fp8 else 32
        for name, width in (("dim", self.dim), ("dim_v", self.dim_v)):
            require(
                width % step == 0 and width <= 256,
                f"{name} is {width}; it must be a multiple of {step} up to 256",
            )
        require(not self.fp8 or self.dim_v <= 128, f"dim_v is {self.dim_v}; FP8 allows 128")
        require(not (self.fp8 and self.overlap), "overlap is True; FP8 has no registers for it")
        sizes = (64, 128) if self.fp8 or self.masked else range(16, 257, 16)
        require(
            self.block_keys in sizes,
            f"block_keys is {self.block_keys}; it must be a multiple of 16 up to 256, and 64 or "
            "128 with FP8 or a boolean mask",
        )

    def _name_words(self) -> list[str]:
        return [
            short_name(self.dtype),
            f"d{self.dim}" + f"v{self.dim_v}" * (self.dim_v != self.dim),
            f"{self.tile_rows}x{self.block_keys}x{self.stages}",
            self.queries,
            *["serial"] * (not self.overlap),
            *(name for name in FEATURES if getattr(self, name)),
            *[f"to_{short_name(self.out)}"] * (self.out != self.dtype),
        ]

    def _regions(self) -> list[Region]:
        regions: list[Region] = [*(b for r in self.pipelines for b in r.buffers), *self.pipelines]
        return [*regions, Barriers("landed", 1, "a block of V that has keys to zero")]
