"""The mma.sync and wgmma schedules of latent attention."""

from dataclasses import dataclass
from functools import cache, cached_property

from cutegen._numbers import ceil_div
from cutegen.archs import ARCHS, Arch
from cutegen.archs.arch import MMA_M, WGMMA_M, Feature
from cutegen.core.dtypes import DataType
from cutegen.core.pipeline import Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.spec import with_max_stages
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.latent.records import Record
from cutegen.emitters.latent.spec import HANDOFF_STAGES, LATENT, LatentSpec

# Two row tiles of Q or of the output fit in a warp's registers only with setmaxnreg.
_MMA_ROWS = {
    name: (MMA_M, 2 * MMA_M) if Feature.REGISTER_REALLOCATION in arch.features else (MMA_M,)
    for name, arch in ARCHS.items()
}
_ATOM_COLUMNS = 64  # 16-bit columns in the 128-byte swizzle


@LATENT.register(_MMA_ROWS)
@dataclass(frozen=True, kw_only=True)
class LatentMmaSpec(LatentSpec):
    template = "latent/mma.cu.j2"

    @cached_property
    def roles(self) -> Roles:
        value, score, producer = (216, 232, 56) if self.reallocates else (None, None, None)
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


@LATENT.register({"sm90": (WGMMA_M,)})
@dataclass(frozen=True, kw_only=True)
class LatentWgmmaSpec(LatentSpec):
    template = "latent/wgmma.cu.j2"
    needs = (Feature.WGMMA, Feature.REGISTER_REALLOCATION)
    uses_wgmma = True

    @classmethod
    def takes(cls, record: Record) -> bool:
        """wgmma reads the records from shared memory, so they must be 16-bit there."""
        return super().takes(record) and not record.coded

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            (
                Role("value", 8, "P V, with half of the columns in each warpgroup", 176),
                Role("score", 4, "Q K^T and the softmax", 96),
                *self._producer_roles(64),
            )
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        def atoms(rows: int) -> Tile:
            return Tile(self.dtype, rows * self.record.dim // _ATOM_COLUMNS, _ATOM_COLUMNS, True)

        q = Buffer("q", atoms(self.rows), 1, f"{self.rows} rows of Q")
        probs, factors = (
            Tile(self.dtype, self.rows, self.step_keys),
            Tile(DataType.f32, 1, self.rows),
        )
        return (
            self._key_pipeline(atoms(self.step_keys), f"{self.step_keys} records"),
            Pipeline("queries", (), (q,), self._producers, (self.roles["score"],), by_warps=True),
            self._handoff(
                Buffer("probs", probs, HANDOFF_STAGES, "P, as register fragments"),
                Buffer("factors", factors, HANDOFF_STAGES, "what rescales each row's output"),
            ),
            self._work_queue(),
        )


@cache
def specs(
    arch: Arch, dtype: DataType, record: Record, out: DataType, debug: bool = False
) -> tuple[LatentSpec, ...]:
    """Return the kernel for each row block, lowest first, with as many stages as fit."""
    shallow = (
        schedule(
            arch=arch.name, dtype=dtype, record=record, out=out, rows=rows, stages=2, debug=debug
        )
        for schedule, heights in LATENT.on(arch)
        for rows in heights
        if schedule.takes(record)
    )
    return tuple(with_max_stages(x, x.pipelines[0], arch.shared_bytes) for x in shallow)
