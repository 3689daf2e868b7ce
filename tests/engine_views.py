"""The views that a serving engine such as vLLM passes to an attention back end."""

import torch

# The orders in memory of a pool's layers, blocks (pages), heads, slots (N) and columns.
POOL_ORDERS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")


def layer_caches(order, pages, page_size, kv_heads, dim, dtype, device):
    """Return the middle layer's K and V caches, and the pool of three layers, filled with NaN.

    A slot's head holds its key and then its value.
    """
    sizes = {"L": 3, "B": pages, "H": kv_heads, "N": page_size, "C": 2 * dim * dtype.itemsize}
    pool = torch.full([sizes[axis] for axis in order], 0xFF, dtype=torch.uint8, device=device)
    layer = pool.view(dtype).permute([order.index(axis) for axis in "LBNHC"])[1]
    return *layer.split(dim, dim=-1), pool


def fused_rows(tokens, heads, kv_heads, dim, dtype, device):
    """Return random q, k and v as column slices of one QKV projection."""
    rows = torch.randn(tokens, (heads + 2 * kv_heads) * dim, device=device).to(dtype)
    parts = rows.split([heads * dim, kv_heads * dim, kv_heads * dim], dim=1)
    return [part.unflatten(1, (-1, dim)) for part in parts]
