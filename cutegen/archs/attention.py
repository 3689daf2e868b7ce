"""The terms in which a target lists its attention layouts."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class AttentionLayout:
    """It serves heads up to `dim` wide in Q and K, and `dim_v` in V."""

    dim: int
    dim_v: int
    _: KW_ONLY
    block_keys: int
    warpgroups: int = 2  # of 64 rows each
    stages: int = 2  # of K, and of V
    queries: str = "double"  # a tile's Q stays in "registers", or in a "single" or "double" buffer
    overlap: bool = True  # a warpgroup's softmax runs under its own product, which costs registers
    cost: float = 1.0  # time per row and column, against other layouts of its width


@dataclass(frozen=True)
class WarpLayout:
    """The same for the schedules that use mma.sync."""

    dim: int
    dim_v: int
    _: KW_ONLY
    block_keys: int
    warps: int = 8
    warp_rows: int = 16
    stages: int = 2  # of K, and of V
    resident_ctas: int = 1
    paired: bool = False  # two warps share their rows for the product with V, and halve its columns
    cost: float = 1.0


PrefillLayout = AttentionLayout | WarpLayout


@dataclass(frozen=True)
class DecodeLayout:
    """A consumer warp takes a tile of keys at a time, and a stage holds a step's."""

    dim: int
    dim_v: int
    _: KW_ONLY
    tile_keys: int
    step_keys: int
    stages: int
    consumers: int = 8
    loaders: int = 4


@dataclass(frozen=True)
class AttentionMenu:
    """Each list runs from narrow heads to wide ones. Batch invariance takes a width's first."""

    halves: tuple[PrefillLayout, ...]
    fp8: tuple[PrefillLayout, ...]
    widened: tuple[PrefillLayout, ...]  # for 16-bit queries and an 8-bit cache
    l2_bytes: int  # of K and V that tiles in flight may share
    decode_halves: tuple[DecodeLayout, ...]  # by the cache's type
    decode_bytes: tuple[DecodeLayout, ...]
    decode_rows: int  # a request with no more tokens times heads for each KV head always decodes
    prefill_lead: float  # an SM's speed in the prefill kernel over that in the decode kernel
    whole_steps: int  # so few steps take less time than merging their parts would
