"""The kernel and the plan of project_heads."""

from dataclasses import dataclass
from functools import cached_property

from cutegen._numbers import ceil_div
from cutegen.archs.arch import MMA_M
from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.plan import Planner
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec
from cutegen.core.symbolic import maximum
from cutegen.core.tensors import TensorInfo, check_addressable
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.fusion import rows
from cutegen.emitters.fusion.rows import CONSTANT_WEIGHTS, PIECE_TOKENS, WORKER_WARPS

DEPTHS = (128, 256, 512)
_BANK_PADDING = 4  # floats, so that a fragment's four pairs of tokens go to different banks


@dataclass(frozen=True, kw_only=True)
class HeadsSpec(Spec):
    op = "project_heads"
    template = "fusion/heads.cu.j2"
    warp_columns = DEPTHS[0]
    resident_ctas = 3

    dtype: DataType
    depth: int  # the most columns of K

    @property
    def tile_n(self) -> int:
        return WORKER_WARPS * MMA_M * self.warp_columns // self.depth

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", WORKER_WARPS, "each multiplies 16 weight rows"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return (
            Strided("x", self.dtype, 2, "[tokens, heads]; columns are contiguous"),
            Strided("weight", self.dtype, 2, "[heads, n]; columns are contiguous"),
            Strided("out", self.dtype, 1, "[tokens]; columns are contiguous", written=True),
            Int32("tokens", "the rows of x"),
            Int32("heads", "the heads of x"),
            Int32("n", "the output columns of a head, a multiple of 8"),
            Int32("k", "the input columns of a head, a multiple of 8"),
            Int32("cta_tokens", "the tokens of each CTA, a multiple of 8"),
            CONSTANT_WEIGHTS,
        )

    def _validate(self) -> None:
        self._require_among(dtype=TYPES_16_BIT, depth=DEPTHS)

    def _name_words(self) -> list[str]:
        return [short_name(self.dtype), f"{self.tile_n}x{self.depth}"]

    def _regions(self) -> list[Region]:
        tile = Tile(DataType.f32, PIECE_TOKENS, WORKER_WARPS * MMA_M + _BANK_PADDING)
        return [Buffer("sums", tile, 2, "each warp's accumulators, transposed")]


def plan_heads(planner: Planner, *, out: TensorInfo, x: TensorInfo, weight: TensorInfo) -> None:
    tokens, (heads, n, k), machine = x.shape[0], weight.shape, planner.machine
    if tokens == 0:
        return
    check_addressable("the output", out.shape)
    depth = next(depth for depth in DEPTHS if depth >= k)
    spec = HeadsSpec(arch=machine.arch.name, dtype=x.dtype, depth=depth)
    tiles, pieces = heads * ceil_div(n, spec.tile_n), ceil_div(tokens, PIECE_TOKENS)
    cta_pieces = ceil_div(pieces, maximum(machine.room(spec.resident_ctas) // tiles, 1))
    inputs = {"x": rows.row_starts(planner, x), "weight": rows.weight_rows("weight", weight)}
    with rows.writing(planner, out, (x, weight)) as result:
        planner.launch(
            planner.first_of(spec, ctas=tiles * ceil_div(pieces, cta_pieces)),
            {"tokens": tokens, "heads": heads, "n": n, "k": k, **inputs, "out": result.leading(1)}
            | {"cta_tokens": cta_pieces * PIECE_TOKENS, **rows.early_weights(planner)},
        )
