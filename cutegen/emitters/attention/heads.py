"""The base of the prefill and decode specs: their dtypes, features and common arguments."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Float32, Int32, Strided
from cutegen.core.dtypes import TYPES_8_BIT, TYPES_16_BIT, DataType, require_float, short_name
from cutegen.core.expr import Functor
from cutegen.core.spec import Spec, require
from cutegen.emitters.attention.caches import PAGE_SIZE_ARGUMENTS
from cutegen.emitters.attention.folding import FoldedScore, fold
from cutegen.emitters.attention.problem import WIDEST
from cutegen.emitters.attention.score_options import chained

FEATURES = ("local", "masked", "softcap", "alibi", "trimmed")
WORK_QUEUE_STAGES = 4  # the pipeline of mask blocks has as many
TRIM_ARGUMENTS = (
    Strided("q_used", DataType.s32, 1, "[sequences] the queries in use, or null for all"),
    Strided("k_used", DataType.s32, 1, "[sequences] the end of the keys in use, or null for all"),
    Strided("k_leftpad", DataType.s32, 1, "[sequences] the first key in use, or null for 0"),
)
BLOCK_MASK_SIZES = (
    Int32("mask_columns", "the columns of 64 keys in a row of the block mask"),
    Int32("sequence_rows", "the block mask's rows for each sequence; 0 if they share their rows"),
)


def cache_types(dtype: DataType) -> tuple[DataType, ...]:
    """Return the dtypes that a paged cache may have for queries of this dtype."""
    if dtype in TYPES_16_BIT:
        return (dtype, *TYPES_8_BIT)
    return (dtype,) if dtype == DataType.e4m3 else ()


@dataclass(frozen=True, kw_only=True)
class HeadsSpec(Spec):
    """The compile-time options of an attention kernel.

    Lengths, head counts, the causal bound, sinks, scales and the log-sum-exp are run-time values,
    because they cost nothing inside a tile.
    """

    dtype: DataType
    cache: DataType | None = None  # the dtype of K and V, if they are paged
    out: DataType
    dim: int
    dim_v: int
    local: bool = False  # a sliding window or chunked attention
    masked: bool = False  # a boolean mask
    softcap: bool = False
    alibi: bool = False
    trimmed: bool = False  # used lengths, left padding, or a cache without pages
    score_mod: Functor | None = None
    mask_mod: Functor | None = None

    @property
    def functors(self) -> list[Functor]:
        return [x for x in (self.score_mod, self.mask_mod) if x]

    @cached_property
    def folded_score(self) -> FoldedScore | None:
        """The functor that applies the soft cap, ALiBi and the score_mod, if there is any."""
        functor = chained(self.softcap, self.alibi, self.score_mod)
        return fold(functor, is_moderate=not self.score_mod) if functor else None

    @property
    def printed_functors(self) -> list[Functor]:
        """The functors in the kernel's `Problem`, in their order."""
        folded = self.folded_score
        return [
            x for x in (folded and folded.functor, folded and folded.factor, self.mask_mod) if x
        ]

    @property
    def paged(self) -> bool:
        return self.cache is not None

    def _shared_arguments(self) -> list[Argument]:
        """Return the arguments that follow Q, K and V in both prefill and decode."""
        f32, s32, rows = DataType.f32, DataType.s32, "[sequence, token, head]"
        or_null = ", or null if sequence i has page i" if self.trimmed else ""
        optional: dict[str, list[Argument]] = {
            "paged": [
                Strided("page_table", s32, 2, f"[sequence, page]{or_null}"),
                *PAGE_SIZE_ARGUMENTS,
                Int32("short_tokens", "the largest q_len that the decode kernel takes"),
            ],
            "local": [
                Int32("left", "how many keys before its own position a query sees"),
                Int32("chunk", "the size of an attention chunk, or 0 for none"),
            ],
            "masked": [
                Strided("mask", DataType.u8, 4, "[sequence, head, query, key]"),
                Int32("mask_queries", "the queries that the mask covers"),
                Int32("mask_keys", "the keys that the mask covers"),
            ],
            "softcap": [Float32("softcap", "the largest magnitude of a score")],
            "alibi": [Strided("slopes", f32, 2, "[sequence, head]")],
            "trimmed": list(TRIM_ARGUMENTS),
            "mask_mod": [Strided("block_mask", s32, 2, "[KV head, row]"), *BLOCK_MASK_SIZES],
        }
        has_lengths = self.paged and not self.trimmed
        bounds = "[sequences + 1] cumulative lengths, or null"
        most = "the rows of a padded sequence, or of the whole batch if it has bounds"
        return [
            Strided("out", self.out, 3, f"{rows}; columns are contiguous", written=True),
            Strided("lse", f32, 3, f"{rows}, or null", written=True),
            Strided("counters", DataType.u32, 1, "zero between launches", written=True),
            Strided("q_bounds", s32, 1, bounds),
            Strided("k_bounds", s32, 1, "[sequences] lengths" if has_lengths else bounds),
            *(Strided(f"{x}_scale", f32, 2, "[sequence, KV head], or null") for x in "qkv"),
            Strided("sinks", f32, 1, "[head], or null"),
            Int32("sequences", "the batch size"),
            Int32("q_rows", most),
            Int32("k_rows", "the keys that a row of the page table covers" if self.paged else most),
            Int32("kv_heads", "the heads of K and V"),
            Int32("value_dim", "the columns of out"),
            Int32("right", "how many keys past its own position a query sees"),
            Float32("score_scale", "the softmax scale, times Q's and K's if they are numbers"),
            Float32("value_scale", "V's scale, if it is a number"),
            *(each for name, group in optional.items() if getattr(self, name) for each in group),
            *(each for functor in self.functors for each in functor.arguments),
        ]

    def _validate_heads(self, step: int) -> None:
        require_float("out", self.out)
        require(
            not self.paged or self.cache in cache_types(self.dtype),
            f"dtype is {self.dtype} and cache is {self.cache}; a paged cache takes bf16 or fp16 "
            "queries, and must have their dtype, e4m3 or int8, or else both must be e4m3",
        )
        require(not (self.masked and self.mask_mod), "masked is True; it excludes a mask_mod")
        for name, width in (("dim", self.dim), ("dim_v", self.dim_v)):
            require(
                width % step == 0 and width <= WIDEST,
                f"{name} is {width}; it must be a multiple of {step} up to {WIDEST}",
            )

    def _named(self, *config_words: str) -> list[str]:
        return [
            short_name(self.dtype),
            f"d{self.dim}" if self.dim_v == self.dim else f"d{self.dim}v{self.dim_v}",
            *config_words,
            *([f"paged_{short_name(self.cache)}"] if self.cache else []),
            *(name for name in FEATURES if getattr(self, name)),
            *(functor.word for functor in self.functors),
            *([f"to_{short_name(self.out)}"] if self.out != self.dtype else []),
        ]
