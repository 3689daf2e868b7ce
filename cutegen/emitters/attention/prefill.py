"""The bases of the prefill schedules' specs, for contiguous and for paged keys."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutegen._numbers import round_up
from cutegen.core.arguments import Argument, AtomMap, Int32
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType, byte_size
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention.configs import PrefillConfig, PrefillTable
from cutegen.emitters.attention.heads import WORK_QUEUE_STAGES, HeadsSpec
from cutegen.emitters.attention.problem import WARP_COLUMNS, Features

INPUT_TYPES = (*TYPES_16_BIT, DataType.e4m3)
MASK_WORD_KEYS = 32  # the keys in a word of the packed boolean mask
_DESCRIPTOR_WORDS = {"Work": 17, "MaskedWork": 62}  # the sizes of these structs
_ALIGNED_BLOCKS = "whether key blocks start at multiples of their size, for batch invariance"


def atom_tiles(name: str, dtype: DataType, rows: int, columns: int, count: int) -> Buffer:
    """Return a buffer of [rows, columns] tiles, each stored one swizzle atom column at a time."""
    span = math.gcd(columns, 128 // byte_size(dtype))
    tile = Tile(dtype, rows * columns // span, span, swizzled=True)
    return Buffer(name, tile, count, f"[{rows}, {columns}] by swizzle atom column")


@dataclass(frozen=True, kw_only=True)
class PrefillSpec(HeadsSpec):
    op = "attention"
    counter_words = 2  # of struct TileCounter
    value_columns = WARP_COLUMNS  # the most that the schedule's accumulators hold
    cluster_ctas = 1  # the CTAs that divide a tile's tokens; each has `tile_rows` rows
    takes_masks = True  # boolean ones
    takes_fp8_queries = True

    block_keys: int
    stages: int

    @classmethod
    @abstractmethod
    def fit_config(
        cls, config: Any, dtype: DataType, cache: DataType | None, features: Features
    ) -> PrefillConfig:
        """Shrink one of this schedule's configs to leave the features registers and memory."""

    @property
    def fp8(self) -> bool:
        """Whether Q, K and V reach the GEMMs as e4m3."""
        return bool(self.element == DataType.e4m3)

    @property
    def upcasts_queries(self) -> bool:
        """Whether each tile's e4m3 queries become fp16 in shared memory."""
        return self.paged and self.dtype == DataType.e4m3

    @property
    def downcasts_queries(self) -> bool:
        """Whether each tile's bf16 queries become fp16, to which the cache is cheaper to upcast."""
        return False

    @property
    def element(self) -> DataType:
        """The dtype in which the GEMMs read Q from shared memory."""
        return DataType.f16 if self.upcasts_queries or self.downcasts_queries else self.dtype

    @property
    @abstractmethod
    def tile_rows(self) -> int: ...

    @property
    def descriptor(self) -> str:
        """The C++ type of a tile's descriptor."""
        return "MaskedWork" if self.mask_mod else "Work"

    def _work_queue(self, slots: int) -> Buffer:
        tile = Tile(DataType.s32, 1, _DESCRIPTOR_WORDS[self.descriptor])
        return Buffer("work", tile, slots, "a tile descriptor")

    @property
    def _shapes(self) -> tuple[str, str, str]:
        """The shapes of Q, K and V, as text."""
        pool = "[page, slot, head, column]" if self.paged else "[outer, row, head, column]"
        return "[outer, row, head, column]", pool, pool

    def _tile_arguments(self) -> list[Argument]:
        return [
            *self._shared_arguments(),
            Int32("pack_heads", "GQA packing: the query heads of one KV head in a tile"),
            Int32("pack_inverse", "ceil(2^16 / pack_heads)"),
            Int32("packs_per_kv_head", "heads / kv_heads / pack_heads"),
            Int32("tile_tokens", "the tokens in a tile: its rows / pack_heads"),
            Int32("section_keys", "how many keys of one head fit in L2 together"),
            *([Int32("aligned_blocks", _ALIGNED_BLOCKS)] if self.local else []),
        ]

    def _validate(self) -> None:
        require(self.dtype in INPUT_TYPES, f"dtype is {self.dtype}; it must be bf16, fp16 or e4m3")
        self._validate_heads(step=64 if self.fp8 or self.paged else 32)
        narrow = self.fp8 or self.cache in TYPES_8_BIT
        require(not narrow or self.dim_v <= 128, f"dim_v is {self.dim_v}; 8-bit values allow 128")
        require(
            self.dim_v <= self.value_columns,
            f"dim_v is {self.dim_v}; {self.template} holds at most {self.value_columns} columns",
        )


PREFILL: Schedules[PrefillSpec, PrefillTable] = Schedules(PrefillSpec.op)


@dataclass(frozen=True, kw_only=True)
class TmaPrefillSpec(PrefillSpec):
    """A warp-specialized schedule whose producers use TMA."""

    operand_reader = "consumer"  # the role that reads Q, K and V from shared memory
    work_slots = WORK_QUEUE_STAGES
    _producer_duties = (
        ("key_producer", 1, "producer: claims tiles, and loads Q and K by TMA"),
        ("value_producer", 1, "producer: loads V by TMA"),
    )

    @property
    def transposes(self) -> bool:
        """Whether helper warps transpose V in shared memory."""
        return False

    @property
    def upcasts(self) -> bool:
        """Whether helper warps upcast an 8-bit cache in shared memory."""
        return False

    @property
    def query_buffers(self) -> int:
        return 1

    @property
    def queries_first(self) -> bool:
        """Whether the next tile's queries can load while this one runs."""
        return False

    @property
    def _mask_reader_registers(self) -> int:
        return 56 if self.block_keys <= 64 else 72  # it has a row of the mask in flight

    def _roles(self, warps: int, producer: int = 40) -> Roles:
        if warps == 12:
            producer = 32
        if self.masked:
            producer = self._mask_reader_registers
        consumer = 160 if warps == 12 else (504 - producer) // 2
        helpers = []
        if self.masked:
            helpers.append(("mask_reader", 1, "packs the mask and drops hidden blocks"))
        if self.transposes:
            helpers.append(("transposer", 2 - len(helpers), "transposes V for FP8 wgmma"))
        elif self.upcasts:  # the CTA has a fourth warpgroup
            consumer = (512 - 2 * producer) // 2
            helpers.append(("key_upcaster", 3 - len(helpers), "upcast K to 16 bits"))
            helpers.append(("value_upcaster", 3, "upcast V to 16 bits"))
        elif spare := 2 - len(helpers):
            helpers.append(("spare", spare, "exit at once"))
        return Roles(
            (
                Role("consumer", warps, f"{self.tile_rows // warps} rows each", consumer),
                *(Role(*helper, producer) for helper in (*self._producer_duties, *helpers)),
            )
        )

    @cached_property
    def _operands(self) -> tuple[Buffer, Buffer, Buffer]:
        stored = self.cache if self.cache and not self.upcasts else self.element
        step = 128 // byte_size(stored) if self.paged else 1  # pages fill whole swizzle atoms
        return (
            atom_tiles("q", self.element, self.tile_rows, self.dim, self.query_buffers),
            atom_tiles("k", stored, self.block_keys, round_up(self.dim, step), self.stages),
            atom_tiles("v", stored, self.block_keys, round_up(self.dim_v, step), self.stages),
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        roles, (q, k, v) = self.roles, self._operands
        consumer = (roles[self.operand_reader],)
        v_readers = (roles["transposer"],) if self.transposes else consumer

        def written_by(writer: str, name: str, buffer: Buffer) -> Pipeline:
            readers = tuple(role for role in roles.members if role.name not in (writer, "spare"))
            return Pipeline(name, (), (buffer,), roles[writer], readers)

        pipelines = [
            written_by("key_producer", "tiles", self._work_queue(self.work_slots)),
            Pipeline("queries", (q,), (), None, consumer),
        ]
        if self.upcasts:
            for name, buffer in (("key", k), ("value", v)):
                upcaster = roles[f"{name}_upcaster"]
                pipelines.append(Pipeline(f"{name}s", (), (buffer,), upcaster, consumer))
        else:
            pipelines.append(Pipeline("keys", (k,), (), None, consumer))
            pipelines.append(Pipeline("values", (v,), (), roles["value_producer"], v_readers))
        if self.transposes:
            transposed = atom_tiles(
                "v_transposed", self.dtype, self.dim_v, self.block_keys, self.stages
            )
            pipelines.append(
                Pipeline("transposed", (), (transposed,), roles["transposer"], consumer)
            )
        if self.masked:
            tile = Tile(DataType.u32, self.tile_rows + 2, self.block_keys // 32)
            bits = Buffer("bits", tile, WORK_QUEUE_STAGES, "a block of the mask")
            pipelines.append(written_by("mask_reader", "masks", bits))
        return tuple(pipelines)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        q, k, v = (buffer.tile for buffer in self._operands)
        if self.cache:
            k = v = Tile(self.cache, self.block_keys, 128 // byte_size(self.cache), swizzled=True)
        if self.element != self.dtype:
            q = Tile(self.dtype, self.tile_rows, 128 // byte_size(self.dtype), swizzled=True)
        box_keys = Int32("box_keys", "the keys in a TMA box, which never crosses a page's end")
        return (
            *map(AtomMap, "qkv", (q, k, v), self._shapes),
            *self._tile_arguments(),
            *([box_keys] if self.paged else []),
        )

    def _regions(self) -> list[Region]:
        regions: list[Region] = [*(b for r in self.pipelines for b in r.buffers), *self.pipelines]
        if self.upcasts:
            return [
                *regions,
                *(
                    Barriers(f"{x}_landed", self.stages, "the 8-bit block has arrived")
                    for x in "kv"
                ),
            ]
        return [*regions, Barriers("landed", 1, "a block of V with keys to zero has arrived")]
