"""The kernels and the plans of rope_append_kv and rope_append_latent."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutegen._numbers import ceil_div
from cutegen.archs.arch import WARP_THREADS
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType, short_name
from cutegen.core.plan import NULL, Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention import caches
from cutegen.emitters.fusion import rows
from cutegen.emitters.fusion.rows import CONSTANT_WEIGHTS, RUN
from cutegen.emitters.latent.copies import CopySpec
from cutegen.emitters.latent.plan import copy_arguments
from cutegen.emitters.latent.records import record_of

WIDEST_HEAD = WARP_THREADS * RUN


def _table_arguments(table: DataType) -> list[Argument]:
    return [
        Strided("positions", DataType.s32, 1, "[tokens]"),
        Strided("cos_sin", table, 1, "[table_rows]: the cosines, then the sines"),
        Int32("wide_positions", "whether positions is int64"),
        Int32("table_rows", "the positions in the table"),
        Float32("eps", "added to the mean square"),
        CONSTANT_WEIGHTS,
    ]


def _table_values(
    planner: Planner, positions: TensorInfo, cos_sin: TensorInfo, eps: float
) -> dict[str, Any]:
    check_addressable("cos_sin", cos_sin.shape)
    return rows.early_weights(planner) | {
        "positions": positions,
        "cos_sin": rows.row_starts(planner, cos_sin),
        "wide_positions": int(positions.dtype == DataType.s64),
        "table_rows": cos_sin.shape[0],
        "eps": eps,
    }


@dataclass(frozen=True, kw_only=True)
class RopeAppendSpec(Spec):
    op = "rope_append_kv"
    template = "fusion/rope_append.cu.j2"
    heads_in_flight = 2

    dtype: DataType
    cache: DataType
    table: DataType  # of the cosines and sines

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, f"a thread has {RUN} columns of two heads"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        new = "[token, head]; columns are contiguous"
        pool = "[page, slot, head]; columns are contiguous"
        return (
            *(Strided(x, self.dtype, 2, new) for x in "qkv"),
            *(Strided(f"{x}_norm", self.dtype, 1, "[dim], contiguous; or null") for x in "qk"),
            Strided("out", self.dtype, 2, "as q", written=True),
            *(Strided(f"{x}_cache", self.cache, 3, pool, written=True) for x in "kv"),
            Strided("slots", DataType.s32, 1, "[tokens]: page * page size + slot"),
            *(Strided(f"{x}_scale", DataType.f32, 1, "[head], or null") for x in "kv"),
            *(Float32(f"{x}_factor", "the scale, if it is a number") for x in "kv"),
            Int32("wide_slots", "whether slots is int64"),
            Int32("pages", "the pages in the cache"),
            *caches.PAGE_SIZE_ARGUMENTS,
            Int32("tokens", "the rows of q"),
            Int32("heads", "the heads of Q"),
            Int32("kv_heads", "the heads of K and V"),
            Int32("dim", "the head dim of Q and K"),
            Int32("dim_v", "the head dim of V"),
            Int32("lane_bits", "log2 of the lanes that hold a head"),
            Int32("rope_dim", "the first columns of a head, which are rotated"),
            Int32("interleaved", "whether a pair is two adjacent columns"),
            *_table_arguments(self.table),
        )

    def _validate(self) -> None:
        self._require_among(dtype=TYPES_16_BIT)
        self._require_among(cache=(self.dtype, *TYPES_8_BIT), table=(self.dtype, DataType.f32))

    def _name_words(self) -> list[str]:
        dtype, cache, table = map(short_name, (self.dtype, self.cache, self.table))
        return [dtype, "to", cache, f"{table}table"]

    def _regions(self) -> list[Region]:
        return []


@dataclass(frozen=True, kw_only=True)
class RopeLatentSpec(CopySpec):
    op = "rope_append_latent"
    template = "fusion/rope_latent.cu.j2"

    table: DataType

    @cached_property
    def roles(self) -> Roles:
        key_warps = ceil_div(self.record.dim, RUN * WARP_THREADS)
        key = Role("key", key_warps, f"a thread has {RUN} columns of the key")
        return Roles((key, Role("query", 4, "rotate the queries")))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("q", self.dtype, 2, "[token, head]: the RoPE columns, contiguous"),
            Strided("latent", self.dtype, 1, "[token]; columns are contiguous"),
            Strided("rope", self.dtype, 1, "[token]: the columns after those of latent"),
            Strided("norm_weight", self.dtype, 1, "[latent_dim], contiguous; or null"),
            Strided("out", self.dtype, 2, "as q", written=True),
            Strided("key", self.dtype, 1, "[token]: all columns of the key", written=True),
            Int32("heads", "the heads of q"),
            Int32("latent_dim", "the columns of latent"),
            *self._cache_arguments(written=True),
            *_table_arguments(self.table),
        )

    def _validate(self) -> None:
        super()._validate()
        self._require_among(table=(self.dtype, DataType.f32))

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), "to", self.record.name, f"{short_name(self.table)}table"]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, 1, self.roles["key"].warps)
        return [Buffer("squares", tile, 1, "each key warp's sum of squares")]


def plan_rope_append(
    planner: Planner,
    *,
    out: TensorInfo,
    k_cache: TensorInfo,
    v_cache: TensorInfo,
    q: TensorInfo,
    k: TensorInfo,
    v: TensorInfo,
    positions: TensorInfo,
    cos_sin: TensorInfo,
    slots: TensorInfo,
    q_norm: TensorInfo | None,
    k_norm: TensorInfo | None,
    k_scale: TensorInfo | None,
    v_scale: TensorInfo | None,
    k_factor: float,
    v_factor: float,
    eps: float,
    interleaved: bool,
) -> None:
    (tokens, heads, _), (pages, page_size, kv_heads, dim) = q.shape, k_cache.shape
    if tokens == 0:
        return
    if pages:
        caches.check_in_place(k_cache, v_cache)
    spec = RopeAppendSpec(
        arch=planner.machine.arch.name, dtype=q.dtype, cache=k_cache.dtype, table=cos_sin.dtype
    )
    teams = tokens * ceil_div(heads + 2 * kv_heads, spec.heads_in_flight)
    check_addressable("the heads of all tokens", (teams,))
    lane_bits = (max(dim, v_cache.shape[3]) // RUN - 1).bit_length()
    arguments = {
        **{name: rows.row_starts(planner, x) for name, x in (("q", q), ("k", k), ("v", v))},
        **_table_values(planner, positions, cos_sin, eps),
        **caches.page_divisor(int(page_size)),
        "q_norm": rows.weight_rows("q_norm", q_norm),
        "k_norm": rows.weight_rows("k_norm", k_norm),
        "k_scale": NULL if k_scale is None else k_scale.broadcast(1),
        "v_scale": NULL if v_scale is None else v_scale.broadcast(1),
    }
    arguments |= {"k_cache": k_cache.rows(3), "v_cache": v_cache.rows(3), "pages": pages}
    arguments |= {"slots": slots, "wide_slots": int(slots.dtype == DataType.s64)}
    arguments |= {"k_factor": k_factor, "v_factor": v_factor, "interleaved": int(interleaved)}
    arguments |= {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "lane_bits": lane_bits}
    arguments |= {"dim": dim, "dim_v": v_cache.shape[3], "rope_dim": cos_sin.shape[1]}
    others = (positions, cos_sin, slots, q_norm, k_norm, k_scale, v_scale, *_apart(out, q, k, v))
    with rows.writing(planner, out, others, in_place=q) as result:
        planner.launch(
            planner.first_of(spec, ctas=ceil_div(teams, spec.roles.threads >> lane_bits)),
            arguments | {"out": result.leading(2)},
        )


def _apart(out: TensorInfo, q: TensorInfo, *keys: TensorInfo) -> list[TensorInfo]:
    """Return the keys that `out` must not reach into.

    The projections of a fused GEMM lie side by side in its rows, and so span the same bytes. If
    `out` is Q, a key that follows Q within each row is safe.
    """
    if out.address is None or not out.is_same_view(q):
        return list(keys)
    return [key for key in keys if not key.follows_in_rows(q)]


def plan_rope_append_latent(
    planner: Planner,
    *,
    out: TensorInfo,
    key: TensorInfo,
    cache: TensorInfo,
    q: TensorInfo,
    latent: TensorInfo,
    rope: TensorInfo,
    positions: TensorInfo,
    cos_sin: TensorInfo,
    norm_weight: TensorInfo | None,
    eps: float,
    slots: TensorInfo,
    kv_scale: TensorInfo | None,
    kv_factor: float,
    cache_format: str | None,
) -> None:
    if slots.numel == 0:
        return
    record = record_of("cache", cache_format, cache.dtype, cache.shape[2])
    spec = RopeLatentSpec(
        arch=planner.machine.arch.name, dtype=q.dtype, record=record, table=cos_sin.dtype
    )
    inputs = {"q": q, "latent": latent, "rope": rope}
    arguments = {
        **{name: rows.row_starts(planner, x) for name, x in inputs.items()},
        **_table_values(planner, positions, cos_sin, eps),
        **copy_arguments(cache, record, slots, kv_scale, kv_factor),
        "norm_weight": rows.weight_rows("norm_weight", norm_weight),
        "heads": q.shape[1],
        "latent_dim": latent.shape[1],
    }
    others = (positions, cos_sin, slots, norm_weight, kv_scale, *_apart(out, q, latent, rope))
    with rows.writing(planner, out, others, in_place=q) as result:
        planner.launch(
            planner.first_of(spec, ctas=slots.numel),
            arguments | {"out": result.leading(2), "key": key.leading(1)},
        )
