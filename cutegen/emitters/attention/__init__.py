"""FlashAttention prefill, split-KV decode, and the kernels that append to and merge around them."""

# Importing a schedule registers it.
from cutegen.emitters.attention import (
    decode,
    dsl,
    prefill_cluster,
    prefill_mma,
    prefill_tcgen05,
    prefill_wgmma,
)

__all__ = ["decode", "dsl", "prefill_cluster", "prefill_mma", "prefill_tcgen05", "prefill_wgmma"]
