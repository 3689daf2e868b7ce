"""The kernel that applies RoPE to the indexer's queries and quantizes them, with its plan."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import DataType, require_float, short_name
from cutegen.core.plan import NULL, Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.tensors import TensorInfo, check_addressable


@dataclass(frozen=True, kw_only=True)
class IndexQueriesSpec(Spec):
    op = "rope_index_queries"
    template = "indexer/queries.cu.j2"
    head_lanes = 16

    dtype: DataType
    table: DataType  # of the cosines and sines

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 8, f"{self.head_lanes} lanes take one head of one token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("q", self.dtype, 2, "[tokens, heads]; columns are contiguous"),
            Strided("weights", self.dtype, 2, "[tokens, heads]"),
            Strided("cos_sin", self.table, 1, "[table_rows]: the cosines, then the sines"),
            Strided("latent_q", self.dtype, 2, "[tokens, latent_heads], or null"),
            Strided("latent_cos_sin", self.table, 1, "as cos_sin, for latent_q"),
            Strided("positions", DataType.s32, 1, "[tokens]"),
            Strided("out", DataType.e4m3, 2, "as q", True),
            Strided("out_weights", DataType.f32, 2, "as weights", True),
            Strided("out_latent_q", self.dtype, 2, "as latent_q", True),
            Int32("rows", "tokens * (heads + latent_heads)"),
            Int32("heads", "the indexer's heads"),
            Int32("latent_heads", "attention's heads, or 0"),
            Int32("dim", "the columns of a head of q"),
            Int32("rope_dim", "the first columns of a head, which are rotated; all of latent_q's"),
            Int32("table_rows", "the positions in the tables"),
            Int32("wide_positions", "whether positions is int64"),
            Int32("interleaved", "whether q's pairs are adjacent columns; latent_q's always are"),
            Float32("scale", "a factor on the weights"),
        )

    def _validate(self) -> None:
        self._require_among(dtype=(DataType.bf16, DataType.f16))
        require_float("table", self.table)

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), f"{short_name(self.table)}table"]

    def _regions(self) -> list[Region]:
        return []


def specs(arch: str, dtype: DataType) -> list[IndexQueriesSpec]:
    """Return the kernels for queries of one dtype. A table has that dtype, or is fp32."""
    return [IndexQueriesSpec(arch=arch, dtype=dtype, table=x) for x in (dtype, DataType.f32)]


def plan_index_queries(
    planner: Planner,
    *,
    out: TensorInfo,
    out_weights: TensorInfo,
    out_latent_q: TensorInfo | None,
    q: TensorInfo,
    weights: TensorInfo,
    positions: TensorInfo,
    cos_sin: TensorInfo,
    latent_q: TensorInfo | None,
    latent_cos_sin: TensorInfo | None,
    scale: float,
    interleaved: bool,
) -> None:
    tokens, heads, dim = q.shape
    if tokens == 0:
        return
    latent_heads = 0 if latent_q is None else latent_q.shape[1]
    rows = tokens * (heads + latent_heads)
    check_addressable("q's heads, over all tokens,", (rows,))
    check_addressable("cos_sin", cos_sin.shape)
    result, inputs = out, (q, weights, positions, cos_sin, latent_q, latent_cos_sin)
    if not out.has_aligned_rows() or out.overlaps(inputs):
        result = planner.temporary("out", out.shape, out.dtype)

    def starts(tensor: TensorInfo | None) -> object:
        if tensor is None or tensor.numel == 0:
            return NULL
        return planner.with_aligned_rows(tensor).leading(tensor.rank - 1)

    table = starts(cos_sin)
    spec = IndexQueriesSpec(arch=planner.machine.arch.name, dtype=q.dtype, table=cos_sin.dtype)
    planner.launch(
        planner.first_of(spec, ctas=ceil_div(rows, spec.roles.threads // spec.head_lanes)),
        {
            "q": starts(q),
            "weights": weights,
            "cos_sin": table,
            "latent_q": starts(latent_q),
            "latent_cos_sin": table if latent_cos_sin is None else starts(latent_cos_sin),
            "positions": positions,
            "out": starts(result),
            "out_weights": out_weights,
            "out_latent_q": starts(out_latent_q),
            "rows": rows,
            "heads": heads,
            "latent_heads": latent_heads,
            "dim": dim,
            "rope_dim": cos_sin.shape[1],
            "table_rows": cos_sin.shape[0],
            "wide_positions": int(positions.dtype == DataType.s64),
            "interleaved": int(interleaved),
            "scale": scale,
        },
    )
    if result is not out:
        planner.copy(out, result)
