"""One call of attention, on contiguous keys or on a cache, as its plan sees it."""

from dataclasses import dataclass
from typing import Literal

from cutegen.core.expr import Bound
from cutegen.core.symbolic import minimum
from cutegen.core.tensors import TensorInfo


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionCall:
    out: TensorInfo
    lse: TensorInfo | None = None
    q: TensorInfo
    k: TensorInfo  # or the cache
    v: TensorInfo
    cu_seqlens_q: TensorInfo | None
    cu_seqlens_k: TensorInfo | None = None
    seqused_q: TensorInfo | None = None
    seqused_k: TensorInfo | None = None  # or a cache's lengths
    cache_leftpad: TensorInfo | None = None
    cache: Literal["paged", "unpaged"] | None = None
    page_table: TensorInfo | None = None  # an unpaged cache may have one of a single column
    q_scale: TensorInfo | None = None
    k_scale: TensorInfo | None = None
    v_scale: TensorInfo | None = None
    sinks: TensorInfo | None = None
    mask: TensorInfo | None = None
    alibi_slopes: TensorInfo | None = None
    left: int = -1  # the keys that a query sees before its own position; -1 is unbounded
    right: int = -1
    chunk: int = 0  # 0 is none
    scale: float | None = None
    qk_factor: float = 1.0  # the scales of Q and K that were given as numbers
    v_factor: float = 1.0
    softcap: float = 0.0  # 0 is none
    max_seqlen_q: int | None = None
    score_mod: Bound | None = None
    mask_mod: Bound | None = None
    block_mask: TensorInfo | None = None  # the mask_mod's table, if it has been built

    @property
    def sequences(self) -> int:
        bounds = self.cu_seqlens_q
        return self.q.shape[0] if bounds is None else bounds.shape[0] - 1

    @property
    def is_trimmed(self) -> bool:
        """Whether the call needs the kernels that take used lengths and left padding."""
        if self.cache == "unpaged" or self.seqused_q is not None or self.cache_leftpad is not None:
            return True
        return self.cache is None and self.seqused_k is not None

    @property
    def longest(self) -> int:
        """The most queries that one sequence is expected to have."""
        rows, hint = self.q.shape[-3], self.max_seqlen_q
        return rows if self.cu_seqlens_q is None or hint is None else minimum(hint, rows)

    @property
    def tokens(self) -> int:
        """The number of queries in the whole batch."""
        return self.q.leading(self.q.rank - 2).numel

    @property
    def inputs(self) -> list[TensorInfo]:
        tensors = (x for name, x in vars(self).items() if name not in ("out", "lse"))
        return [x for x in tensors if isinstance(x, TensorInfo)]

    @property
    def functions(self) -> list[Bound]:
        return [x for x in (self.score_mod, self.mask_mod) if x]
