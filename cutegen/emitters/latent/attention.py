"""The mma.sync kernel of latent_attention and sparse_attention."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from cutegen.archs import ARCHS, Arch
from cutegen.archs.arch import MMA_M, Feature
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.pipeline import Pipeline
from cutegen.core.registry import Schedules
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require, with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.latent import caches
from cutegen.emitters.latent.records import RECORDS, Record

_SPLIT_WORDS = 12  # the size of struct LatentSplit
_WORK_QUEUE_STAGES, _SCORE_STAGES = 4, 2
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 216, 72

# Each target's row blocks. Two row tiles of Q or of the output fit only with setmaxnreg.
ROW_BLOCKS = {
    name: (MMA_M, 2 * MMA_M) if Feature.REGISTER_REALLOCATION in arch.features else (MMA_M,)
    for name, arch in ARCHS.items()
}
LATENT: Schedules["LatentSpec", tuple[int, ...]] = Schedules("latent_attention")


@LATENT.register(ROW_BLOCKS)
@dataclass(frozen=True, kw_only=True)
class LatentSpec(Spec):
    op = "latent_attention"
    template = "latent/attention.cu.j2"
    step_keys = 32
    tail_columns = 64  # the RoPE part of Q, which may be a tensor of its own
    counter_words = 256  # one for each CTA

    dtype: DataType
    record: Record
    out: DataType
    rows: int
    stages: int

    @property
    def reallocates(self) -> bool:
        return self.rows > MMA_M

    @property
    def row_floats(self) -> int:
        """The size of struct PartialRow, in floats."""
        return self.record.v_dim + 8

    @cached_property
    def roles(self) -> Roles:
        many, few = (_CONSUMER_REGISTERS, _PRODUCER_REGISTERS) if self.reallocates else (None, None)
        return Roles(
            (
                Role("value", 4, "softmax, and P V for a quarter of the columns each", many),
                Role("score", 4, "Q K^T for half of the keys and half of the columns each", many),
                Role("scheduler", 1, "a producer that also describes the CTA's splits", few),
                Role("producer", 3, "producers: gather Q and the records by cp.async", few),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, Pipeline, Pipeline]:
        value, score, scheduler, producer = self.roles.members
        # An odd number of 16-byte vectors from row to row keeps ldmatrix free of bank conflicts.
        pitch = (-(-self.record.token_bytes // 16) | 1) * 16
        keys = self.step_keys
        records = Tile(DataType.u8, keys, pitch)
        kv = Buffer("kv", records, self.stages, f"{keys} records, or {MMA_M} rows of Q")
        positions = Buffer("positions", Tile(DataType.s32, 1, keys), self.stages, "for the mask")
        halves = Tile(DataType.f32, 2 * self.rows, keys)
        scores = Buffer("scores", halves, _SCORE_STAGES, "the two halves of a step's scores")
        work = Buffer("work", self._descriptor, _WORK_QUEUE_STAGES, "a split's descriptor")
        producers = replace(producer, warps=scheduler.warps + producer.warps)
        return (
            Pipeline("stages", (), (kv, positions), producers, (score, value), by_warps=True),
            Pipeline("handoff", (), (scores,), score, (value,), by_warps=True),
            Pipeline("tiles", (), (work,), scheduler, (score, value)),
        )

    @property
    def _descriptor(self) -> Tile:
        return Tile(DataType.s32, 1, _SPLIT_WORDS)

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
            Int32("causal", "whether a token sees no keys past its own"),
            Int32("groups", "the groups of CTAs, which take different rows on the same keys"),
            Int32("ranks", "the CTAs of each group"),
            Int32("item_cost", "the cost of starting and ending a work item, in steps"),
            Int32("least_steps", "the fewest steps that a CTA is given"),
            Int32("whole_steps", "a work item with no more steps than this is never split"),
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
        self._require_among(record=RECORDS, rows=ROW_BLOCKS[self.arch])
        self._require_among(dtype=self.record.query_dtypes)
        require_float("out", self.out)
        require(self.stages >= 2, f"stages is {self.stages}; it must be at least 2")

    def _name_words(self) -> list[str]:
        words = [short_name(self.dtype), self.record.name]
        words.append(f"{self.rows}x{self.step_keys}x{self.stages}")
        return words if self.out == usual_out(self.dtype) else [*words, "to", short_name(self.out)]

    def _regions(self) -> list[Region]:
        pending = Buffer("pending", self._descriptor, 2, "the splits that wait for their merge")
        return [*(x for each in self.pipelines for x in each.buffers), pending, *self.pipelines]


def usual_out(dtype: DataType) -> DataType:
    return DataType.bf16 if dtype == DataType.e4m3 else dtype


@cache
def derive(
    arch: Arch, dtype: DataType, record: Record, out: DataType, rows: int, debug: bool = False
) -> LatentSpec:
    """Return the kernel with as many stages as fit."""
    spec = LatentSpec(
        arch=arch.name, dtype=dtype, record=record, out=out, rows=rows, stages=2, debug=debug
    )
    return with_max_stages(spec, spec.pipelines[0], arch.shared_bytes)
