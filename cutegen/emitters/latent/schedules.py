"""The mma.sync and wgmma schedules of latent attention."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property

from cutegen._numbers import ceil_div, round_up
from cutegen.archs import ARCHS, Arch
from cutegen.archs.arch import MMA_M, WGMMA_M, Feature
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.latent.records import Record
from cutegen.emitters.latent.spec import HANDOFF_STAGES, LATENT, LatentSpec

# Two row tiles of Q fit in a warp's registers only with setmaxnreg, and on sm120 they still spill.
# On sm90, a half-empty wgmma block is faster.
_MMA_ROWS = {name: (MMA_M, 2 * MMA_M) if name == "sm100" else (MMA_M,) for name in ARCHS}
_ATOM_BYTES = 128
# Deeper pipelines read DRAM more slowly; docs/kernels/latent.md has the figures.
_MOST_STAGES, _MOST_RECORD_BYTES = 5, 150_000


@LATENT.register(_MMA_ROWS)
@dataclass(frozen=True, kw_only=True)
class LatentMmaSpec(LatentSpec):
    template = "latent/mma.cu.j2"
    item_cost = 2

    @classmethod
    def has_prefill_kernel(cls, arch: str, record: Record) -> bool:
        return arch == "sm90" and not record.coded  # it is measured only there

    @property
    def swizzles(self) -> bool:
        # A packed record is unaligned in the cache as well. From L2, bulk copies are the faster.
        return not (self.record.group or self.for_prefill)

    @property
    def copies_in_bulk(self) -> bool:
        # Bulk copies have been measured only on sm90.
        return not self.swizzles and self.arch == "sm90"

    @cached_property
    def roles(self) -> Roles:
        # More warps hide the upcasts, but each reads all the scores from shared memory.
        has_eight = self.record.coded and self.reallocates and self.rows == MMA_M
        warps, registers = (8, 112) if has_eight else (4, 216)
        shares = (registers, 216, 72) if self.rows == MMA_M else (registers, 232, 56)
        value, score, producer = shares if self.reallocates else (None, None, None)
        return Roles(
            (
                Role("value", warps, "softmax, and P V for a share of the columns each", value),
                Role("score", 4, "Q K^T for half of the keys and half of the columns each", score),
                *self._producer_roles(producer),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        # The two pitches of struct RecordRows. Copies from L2 to whole lines are the faster.
        pitch, keys = (ceil_div(self.record.token_bytes, 16) | 1) * 16, self.step_keys
        if self.swizzles:
            pitch = round_up(self.record.nbytes, _ATOM_BYTES)
        records, halves = Tile(DataType.u8, keys, pitch), Tile(DataType.f32, 2 * self.rows, keys)
        return (
            self._key_pipeline(records, f"{keys} records, or {MMA_M} rows of Q"),
            self._handoff(Buffer("scores", halves, HANDOFF_STAGES, "both halves of the scores")),
            self._work_queue(),
        )


@dataclass(frozen=True, kw_only=True)
class _WgmmaSpec(LatentSpec):
    """The QK GEMM reads Q and the records from shared memory, so they have one type."""

    needs = (Feature.WGMMA, Feature.REGISTER_REALLOCATION)
    uses_wgmma = True
    least_stages = 4  # the two GEMMs hold one each, and a dequantizing producer a third

    @property
    @abstractmethod
    def _probs(self) -> Buffer: ...

    @property
    def held_slices(self) -> int:
        """The 16-column slices of Q that the score warpgroup keeps in registers."""
        return 0

    @property
    def partial_dtype(self) -> DataType:
        # The merge of 64 rows is bound by L2, and fp16 has three more bits than a bf16 result.
        return DataType.f16 if self.out == DataType.bf16 else DataType.f32

    @property
    def _registers(self) -> tuple[int, int, int]:
        """The registers of a value thread, a score thread and a producer."""
        return 184, 88, 56

    @cached_property
    def roles(self) -> Roles:
        value, score, producer = self._registers
        return Roles(
            (
                Role("value", 8, "P V, with half of the columns in each warpgroup", value),
                Role("score", 4, "Q K^T and the softmax", score),
                *self._producer_roles(producer),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        def atoms(rows: int, columns: int = self.record.dim) -> Tile:
            count = ceil_div(columns * byte_size(self.dtype), _ATOM_BYTES)
            return Tile(self.dtype, rows * count, _ATOM_BYTES // byte_size(self.dtype), True)

        in_registers, probs = 16 * self.held_slices, self._probs
        q = Buffer("q", atoms(self.rows, self.record.dim - in_registers), 1, "the rows of Q")
        stats = Buffer("stats", Tile(DataType.f32, 2, self.rows), probs.count, "the softmax's")
        tile = Tile(DataType.f32, self.step_keys, 4)
        scales = [Buffer("scales", tile, self.stages, "the records'")] if self.record.group else []
        return (
            self._key_pipeline(atoms(self.step_keys), f"{self.step_keys} records", *scales),
            Pipeline(
                "queries",
                (),
                (q,),
                self._producers,
                (self.roles["score"],),
                by_warps=True,
                async_copies=True,
            ),
            self._handoff(probs, stats),
            self._work_queue(),
        )


@LATENT.register({"sm90": (WGMMA_M,)})
@dataclass(frozen=True, kw_only=True)
class LatentWgmmaSpec(_WgmmaSpec):
    template = "latent/wgmma.cu.j2"

    @classmethod
    def takes(cls, dtype: DataType, record: Record) -> bool:
        return super().takes(dtype, record) and dtype != DataType.e4m3

    @property
    def dequantizes(self) -> bool:
        return self.record.coded > 0

    @property
    def slab_columns(self) -> int:
        return self.record.v_dim // 2  # each value warpgroup scales its own

    @property
    def held_slices(self) -> int:
        return 0 if self.dequantizes else self.record.v_dim // 32

    @property
    def _registers(self) -> tuple[int, int, int]:
        if self.record.has_float_scales:
            return 176, 88, 72
        return (168, 96, 80) if self.dequantizes else (168, 120, 56)

    @property
    def _probs(self) -> Buffer:
        if self.record.has_float_scales:  # two stages would not fit
            return Buffer("probs", Tile(DataType.f32, self.rows, self.step_keys), 1, "P, unrounded")
        tile = Tile(self.dtype, self.rows, self.step_keys)
        return Buffer("probs", tile, HANDOFF_STAGES, "P, as register fragments")


@LATENT.register({"sm90": (WGMMA_M,)})
@dataclass(frozen=True, kw_only=True)
class LatentFp8Spec(_WgmmaSpec):
    template = "latent/wgmma_fp8.cu.j2"
    step_keys = 64

    @classmethod
    def takes(cls, dtype: DataType, record: Record) -> bool:
        return super().takes(dtype, record) and dtype == DataType.e4m3

    @property
    def _probs(self) -> Buffer:
        tile = Tile(DataType.f16, self.rows, self.step_keys, swizzled=True)
        return Buffer("probs", tile, HANDOFF_STAGES, "P, as wgmma's shared-memory operand")


@cache
def specs(
    arch: Arch, dtype: DataType, record: Record, out: DataType, debug: bool = False
) -> tuple[LatentSpec, ...]:
    """Return the kernel for each row block, lowest first, and any second one for prefill."""
    shallow = [
        schedule(
            arch=arch.name,
            dtype=dtype,
            record=record,
            out=out,
            rows=rows,
            stages=schedule.least_stages,
            for_prefill=for_prefill,
            debug=debug,
        )
        for schedule, heights in LATENT.on(arch)
        for rows in heights
        for for_prefill in dict.fromkeys((False, schedule.has_prefill_kernel(arch.name, record)))
        if schedule.takes(dtype, record)
    ]
    return tuple(_with_best_stages(x, arch) for x in shallow)


def _with_best_stages(spec: LatentSpec, arch: Arch) -> LatentSpec:
    stages = min(with_max_stages(spec, spec.pipelines[0], arch.shared_bytes).stages, _MOST_STAGES)
    if not spec.for_prefill:  # decoding reads its keys from DRAM
        stages = min(stages, _MOST_RECORD_BYTES // (spec.step_keys * spec.record.token_bytes))
    return replace(spec, stages=stages)
