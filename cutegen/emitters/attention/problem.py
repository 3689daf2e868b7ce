"""The sizes and options that decide an attention kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from cutegen._errors import ArgumentError
from cutegen.core.dtypes import DataType, short_name
from cutegen.core.expr import Functor

WIDEST = 512
LARGEST_PAGE = 2**30  # a cache without pages counts as one such page for each request
# The most output columns that fit in the registers of a warp with 16 rows.
WARP_COLUMNS = 256
# The most columns of an 8-bit V in one launch. FP8 needs two accumulators for each column, and
# upcasting takes registers.
BYTE_VALUE_COLUMNS = 128
_SHORT_FUNCTION_NODES = 16


class Features(NamedTuple):
    """The options that select a kernel, because they take instructions or registers."""

    local: bool = False
    masked: bool = False
    softcap: bool = False
    alibi: bool = False
    trimmed: bool = False
    score_mod: Functor | None = None
    mask_mod: Functor | None = None

    @property
    def words(self) -> list[str]:
        """The names of the options that are on."""
        named = self._asdict().items()
        return [x.word if isinstance(x, Functor) else name for name, x in named if x]

    @property
    def needs_registers(self) -> bool:
        """Whether a function loads or is long, so that the tightest tile configs would spill."""
        functors = (x for x in (self.score_mod, self.mask_mod) if x)
        return any(
            len(x.nodes) > _SHORT_FUNCTION_NODES or any(node.op == "load" for node in x.nodes)
            for x in functors
        )


@dataclass(frozen=True)
class AttentionProblem:
    sequences: int
    tokens: int  # queries in the whole batch
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    dtype: DataType
    out: DataType
    features: Features = Features()  # noqa: RUF009 (immutable)
    cache: DataType | None = None  # the dtype of K and V, if they are paged
    page_size: int = 1
    longest: int | None = None  # the most queries that one sequence is expected to have

    def __str__(self) -> str:
        sizes = (
            f"sequences={self.sequences} tokens={self.tokens} heads={self.heads}/{self.kv_heads} "
            f"dim={self.dim}/{self.dim_v}"
        )
        if self.cache:
            sizes += f" cache={short_name(self.cache)} page_size={self.page_size}"
        return " ".join(["attention", short_name(self.dtype), sizes, *self.features.words])


def usual_out(dtype: DataType) -> DataType:
    """Return the output's dtype for queries of this dtype, unless a call asks for another."""
    return DataType.bf16 if dtype == DataType.e4m3 else dtype


def check_heads(heads: int, kv_heads: int, dim: int, dim_v: int) -> None:
    if kv_heads < 1 or heads % kv_heads:
        raise ArgumentError(
            f"there are {heads} query heads and {kv_heads} KV heads; the former must be a multiple "
            "of the latter"
        )
    for name, width in (("the head dim", dim), ("V's head dim", dim_v)):
        if width % 8 or not 0 < width <= WIDEST:
            raise ArgumentError(f"{name} is {width}; it must be a multiple of 8 up to {WIDEST}")


def check_page_size(page_size: int) -> None:
    if not 0 < page_size <= LARGEST_PAGE or (page_size % 16 and 16 % page_size):
        raise ArgumentError(
            f"the page size is {page_size}; it must be 1, 2, 4, 8 or a multiple of 16 up to 2^30"
        )
