"""MiniMax-M3's `block_indices`, as transformers passes them."""

import torch
from torch import Tensor

from cutegen._errors import UnsupportedError
from cutegen.emitters.attention.block_table import BlockTableSpec


def fit_the_op(block_indices: Tensor, query: Tensor, key: Tensor) -> bool:
    """Return whether the lists are [batch, kv_heads or 1, queries, k], and short enough."""
    (batch, _, queries, _), shape = query.shape, block_indices.shape
    return (
        shape[:-1] in ((batch, 1, queries), (batch, key.shape[1], queries))
        and shape[-1] <= BlockTableSpec.most_blocks
        and block_indices.dtype in (torch.int32, torch.int64)
    )


def keys_in_use(slots: Tensor, queries: int, keys: int) -> int | None:
    """Return the keys up to the last query's slot, if the queries fill the slots just before it.

    A static cache has unused keys last. A compiled graph must serve every step, so it gets None.
    """
    if torch.compiler.is_compiling() or slots.shape != (queries,):
        return None
    used = int(slots[-1]) + 1
    last = torch.arange(used - queries, used, device=slots.device)
    return used if 0 < used <= keys and bool((slots == last).all()) else None


def block_size(module: torch.nn.Module) -> int:
    size = getattr(getattr(module, "config", None), "index_block_size", None)
    if not isinstance(size, int):
        raise UnsupportedError(
            "block_indices is given, but the layer's config has no index_block_size to say how "
            'many keys a block holds; use attn_implementation="eager"'
        )
    return size


def refuse_padding(
    block_indices: Tensor, mask: Tensor | None, slots: Tensor | None, positions: Tensor | None
) -> None:
    """Refuse the padded batches for which `block_indices` does not say which keys to attend to."""
    is_padded = False
    if slots is not None:
        # transformers 5.27 passes no mask, so the padding inside a chosen block is unknown. Padding
        # shows in queries that chose no block, or in positions that differ from the cache's slots.
        is_padded = bool((block_indices < 0).all(-1).any())
        is_padded |= positions is not None and bool((positions != slots).any())
    elif mask is not None and positions is not None:
        # transformers 5.17 takes positions for slots, so left padding makes it choose wrongly.
        visible_slots = mask[:, 0, -1] * torch.arange(mask.shape[-1], device=mask.device)
        is_padded = bool((visible_slots.amax(-1) > positions[..., -1]).any())
    if is_padded:
        raise UnsupportedError(
            "block_indices is given for a padded batch, whose blocks do not account for the "
            "padding; run the requests one at a time"
        )
