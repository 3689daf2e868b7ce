"""What all schedules of latent_attention and sparse_attention share."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from cutegen.archs.arch import Feature
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType, byte_size, require_float, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention.problem import usual_out
from cutegen.emitters.latent import caches
from cutegen.emitters.latent.records import RECORDS, Record

HANDOFF_STAGES = 2
_WORK_QUEUE_STAGES = 4
_DESCRIPTOR = Tile(DataType.s32, 1, 12)  # struct LatentSplit

# A schedule's table lists the heights of its row blocks.
LATENT: Schedules["LatentSpec", tuple[int, ...]] = Schedules("latent_attention")


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Spec):
    op = "latent_attention"
    uses_wgmma: ClassVar[bool] = False
    least_stages: ClassVar[int] = 2
    step_keys = 32
    item_cost = 3  # starting and ending a work item takes as long as so many steps
    tail_columns = 64  # the RoPE part of Q, which may be a tensor of its own
    counter_words = 256  # one for each CTA

    dtype: DataType
    record: Record
    out: DataType
    rows: int
    stages: int
    for_prefill: bool = False  # its loads suit keys that are mostly in L2; the bits are the same

    @property
    def reallocates(self) -> bool:
        return Feature.REGISTER_REALLOCATION in self.target.features

    @property
    def copies_in_bulk(self) -> bool:
        """Whether a record is loaded by one bulk copy, which cannot swizzle it."""
        return False

    @property
    def swizzles(self) -> bool:
        """Whether a stage holds whole 128-byte lines, in which a key permutes its vectors."""
        return True

    @property
    def hints_l2(self) -> bool:
        """Whether keys that are read once are marked to leave L2 first."""
        return self.target.evict_first_keys and not self.dequantizes

    @property
    def dequantizes(self) -> bool:
        """Whether the producers turn the records' codes into 16-bit values in shared memory."""
        return False

    @property
    def row_floats(self) -> int:
        """The size of struct LatentPartial, in floats."""
        columns = self.record.v_dim
        return columns * byte_size(self.partial_dtype) // 4 + 8 * (columns // self.slab_columns)

    @property
    def partial_dtype(self) -> DataType:
        """The type in which a split's output waits for its merge."""
        return DataType.f32

    @property
    def slab_columns(self) -> int:
        """The columns of a partial result that share a scale."""
        return self.record.v_dim

    @classmethod
    def takes(cls, dtype: DataType, record: Record) -> bool:
        """Whether the schedule can run queries of this type on these records."""
        return record in RECORDS and dtype in record.query_dtypes

    @classmethod
    def has_prefill_kernel(cls, arch: str, record: Record) -> bool:
        """Whether the schedule has a second kernel, for the index lists of a long prompt."""
        return False

    @property
    @abstractmethod
    def pipelines(self) -> tuple[Pipeline, ...]:
        """The kernel's pipelines, of which the first holds the records."""

    @staticmethod
    def _producer_roles(registers: int | None) -> tuple[Role, Role]:
        return (
            Role("scheduler", 1, "a producer that also describes the CTA's splits", registers),
            Role("producer", 3, "producers: gather Q and the records", registers),
        )

    @property
    def _producers(self) -> Role:
        """All the warps that copy, as one role."""
        scheduler, producer = self.roles["scheduler"], self.roles["producer"]
        return replace(producer, warps=scheduler.warps + producer.warps)

    def _key_pipeline(self, records: Tile, purpose: str, *others: Buffer) -> Pipeline:
        kv = Buffer("kv", records, self.stages, purpose)
        listed = Tile(DataType.u8, 1, self.step_keys // 8)
        buffers = (
            kv,
            Buffer("listed", listed, self.stages, "a bit for each key that exists"),
            *others,
        )
        consumers = self.roles["score"], self.roles["value"]
        options = {"by_warps": True, "bulk_copies": self.copies_in_bulk}
        options["async_copies"] = not self.dequantizes  # the producers wait for their own copies
        return Pipeline("stages", (), buffers, self._producers, consumers, **options)

    def _handoff(self, *buffers: Buffer) -> Pipeline:
        score, value = self.roles["score"], self.roles["value"]
        return Pipeline("handoff", (), buffers, score, (value,), by_warps=True)

    def _work_queue(self) -> Pipeline:
        work = Buffer("work", _DESCRIPTOR, _WORK_QUEUE_STAGES, "a split's descriptor")
        consumers = self.roles["score"], self.roles["value"], self._producers
        return Pipeline("tiles", (), (work,), self.roles["scheduler"], consumers)

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        rows = "[request, token, head]; columns are contiguous"
        return (
            Strided("q", self.dtype, 3, rows),
            Strided("q_tail", self.dtype, 3, f"the last {self.tail_columns} columns of q"),
            Strided("out", self.out, 3, rows, written=True),
            Strided("lse", DataType.f32, 3, "[request, token, head], or null", written=True),
            Strided("q_bounds", DataType.s32, 1, "cu_seqlens_q, or null in a padded batch"),
            *self._source_arguments(""),
            *self._source_arguments("extra_"),
            Strided("q_scale", DataType.f32, 1, "[request], or null"),
            Strided("kv_scale", DataType.f32, 1, "[request], or null"),
            Strided("sinks", DataType.f32, 1, "[head], or null"),
            Strided("workspace", DataType.f32, 1, "the splits' partial results", written=True),
            Strided("counters", DataType.u32, 1, "zero between launches", written=True),
            Float32("score_scale", "the softmax scale, times the scales that are numbers"),
            Float32("value_scale", "kv_scale, if it is a number"),
            Int32("requests", "the batch size; with index lists, each token is a request"),
            Int32("q_rows", "the size of q's token dimension"),
            Int32("heads", "the query heads"),
            Int32("paged", "whether `entries` is a page table, and not a list of slots"),
            Int32("streams", "whether other requests are unlikely to read a request's keys"),
            Int32("causal", "whether a token sees no keys past its own"),
            Int32("groups", "the groups of CTAs, which take different rows on the same keys"),
            Int32("ranks", "the CTAs of each group"),
            Int32("item_cost", "the cost of starting and ending a work item, in steps"),
            Int32("least_steps", "the fewest steps that a CTA is given"),
            Int32("whole_steps", "a work item with no more steps than this is never split"),
            Int32("own_ranks", "each request's own ranks, or a rule: see LatentBatch"),
            Int32("polls", "how often a CTA looks for the other parts before it leaves the merge"),
        )

    def _source_arguments(self, prefix: str) -> tuple[Argument, ...]:
        return (
            *caches.declare(self.record, prefix),
            Strided(f"{prefix}entries", DataType.s32, 2, "[request, entry]: pages or slots"),
            Strided(f"{prefix}counts", DataType.s32, 1, "[request]: its keys, or null for all"),
            Int32(f"{prefix}most_keys", "the keys that a request's entries can name"),
        )

    def _validate(self) -> None:
        self._require_among(
            rows=LATENT.table(type(self), self.target), dtype=self.record.query_dtypes
        )
        require(
            self.takes(self.dtype, self.record),
            f"record is {self.record}; {self.template} cannot read it with "
            f"{short_name(self.dtype)} queries",
        )
        require_float("out", self.out)
        self._require_among(for_prefill=(False, self.has_prefill_kernel(self.arch, self.record)))
        require(self.stages >= 2, f"stages is {self.stages}; it must be at least 2")

    def _name_words(self) -> list[str]:
        words = [short_name(self.dtype), self.record.name]
        words.append(f"{self.rows}x{self.step_keys}x{self.stages}")
        words += ["prefill"] if self.for_prefill else []
        return words if self.out == usual_out(self.dtype) else [*words, "to", short_name(self.out)]

    def _regions(self) -> list[Region]:
        pending = Buffer("pending", _DESCRIPTOR, 2, "the splits that wait for their merge")
        walk = Buffer("walk", Tile(DataType.s32, 1, 8), 1, "the scheduler's progress")
        return [
            *(x for each in self.pipelines for x in each.buffers),
            pending,
            walk,
            *self.pipelines,
        ]
