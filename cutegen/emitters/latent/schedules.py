"""The mma.sync and wgmma schedules of latent attention."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cache, cached_property

from cutegen._numbers import ceil_div
from cutegen.archs import ARCHS, Arch
from cutegen.archs.arch import MMA_M, WGMMA_M, Feature
from cutegen.core.dtypes import DataType, byte_size
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.latent.records import Record
from cutegen.emitters.latent.spec import HANDOFF_STAGES, LATENT, LatentSpec

# Two row tiles fit in a warp's registers only with setmaxnreg, and on sm120 they still spill.
_MMA_ROWS = {name: (MMA_M, 2 * MMA_M) if name in ("sm90", "sm100") else (MMA_M,) for name in ARCHS}
_ATOM_BYTES = 128
# Over all stages. The wgmma schedules read DRAM fastest, and they hold about this much.
_MOST_RECORD_BYTES = 150_000


@LATENT.register(_MMA_ROWS)
@dataclass(frozen=True, kw_only=True)
class LatentMmaSpec(LatentSpec):
    template = "latent/mma.cu.j2"
    item_cost = 2

    @property
    def copies_in_bulk(self) -> bool:
        return self.arch == "sm90"  # the only target on which it has been measured

    @cached_property
    def roles(self) -> Roles:
        shares = (216, 216, 72) if self.rows == MMA_M else (216, 232, 56)
        value, score, producer = shares if self.reallocates else (None, None, None)
        return Roles(
            (
                Role("value", 4, "softmax, and P V for a quarter of the columns each", value),
                Role("score", 4, "Q K^T for half of the keys and half of the columns each", score),
                *self._producer_roles(producer),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        # An odd number of 16-byte vectors from row to row keeps ldmatrix free of bank conflicts.
        pitch, keys = (ceil_div(self.record.token_bytes, 16) | 1) * 16, self.step_keys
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

    @property
    @abstractmethod
    def _probs(self) -> Buffer: ...

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (
                Role("value", 8, "P V, with half of the columns in each warpgroup", 184),
                Role("score", 4, "Q K^T and the softmax", 88),
                *self._producer_roles(56),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        def atoms(rows: int) -> Tile:
            count = ceil_div(self.record.nbytes, _ATOM_BYTES)
            return Tile(self.dtype, rows * count, _ATOM_BYTES // byte_size(self.dtype), True)

        q = Buffer("q", atoms(self.rows), 1, f"{self.rows} rows of Q")
        stats = Tile(DataType.f32, 2, self.rows)
        return (
            self._key_pipeline(atoms(self.step_keys), f"{self.step_keys} records"),
            Pipeline("queries", (), (q,), self._producers, (self.roles["score"],), by_warps=True),
            self._handoff(self._probs, Buffer("stats", stats, HANDOFF_STAGES, "the softmax's")),
            self._work_queue(),
        )


@LATENT.register({"sm90": (WGMMA_M,)})
@dataclass(frozen=True, kw_only=True)
class LatentWgmmaSpec(_WgmmaSpec):
    template = "latent/wgmma.cu.j2"

    @classmethod
    def takes(cls, dtype: DataType, record: Record) -> bool:
        return super().takes(dtype, record) and not record.coded

    @property
    def _probs(self) -> Buffer:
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
    """Return the kernel for each row block, lowest first."""
    shallow = [
        schedule(
            arch=arch.name, dtype=dtype, record=record, out=out, rows=rows, stages=2, debug=debug
        )
        for schedule, heights in LATENT.on(arch)
        for rows in heights
        if schedule.takes(dtype, record)
    ]
    if any(x.uses_wgmma for x in shallow):  # a half-empty wgmma block beats 32 rows on mma.sync
        shallow = [x for x in shallow if x.uses_wgmma or x.rows == MMA_M]
    return tuple(_deepened(x, arch) for x in shallow)


def _deepened(spec: LatentSpec, arch: Arch) -> LatentSpec:
    fitting = with_max_stages(spec, spec.pipelines[0], arch.shared_bytes).stages
    useful = _MOST_RECORD_BYTES // (spec.step_keys * spec.record.token_bytes)
    return replace(spec, stages=min(fitting, useful))
