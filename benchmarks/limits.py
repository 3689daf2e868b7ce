"""What a card can do at most, and a case's share of that."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple


class Limits(NamedTuple):
    gb_per_s: float  # read from memory
    bf16_tflops: float
    fp8_tflops: float  # int8 MMAs run as fast


CARDS = {"NVIDIA H100 80GB HBM3": Limits(3108, 806, 1494)}
# An FP8 cache under bf16 queries is upcast, so `decode` and `paged` are not among them.
_BYTE_PRODUCTS = (
    "gemm/*",
    "gemm-sweep/*",
    "grouped/*",
    "fp8-layer/*",
    "w4a8-layer/*",
    "w8a8-layer/*",
    "prefill/*-fp8",
    "epilogue/*-fp8",
    "dense-int4-*",
    "index/*",
    "w8a8/*",
)


def share(card: str, name: str, case: dict[str, Any]) -> float | None:
    """Return our share of the limit that binds the case, or None if the card or time is unknown."""
    if card not in CARDS or "tflops" not in case:
        return None
    limits = CARDS[card]
    in_bytes = any(fnmatchcase(f"/{name}", f"*/{pattern}") for pattern in _BYTE_PRODUCTS)
    peak = limits.fp8_tflops if in_bytes else limits.bf16_tflops
    return float(max(case["tflops"] / peak, case["gb_per_s"] / limits.gb_per_s))
