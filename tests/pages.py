"""Paged caches with shuffled pages, and NaN in every slot that is not in use."""

from typing import NamedTuple

import heads
import torch
from heads import BF16, bounds_of

import cutegen

UNUSED = 2**31 - 1  # fills a page table past each request's length


class Batch(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor  # [keys, kv_heads, dim], request after request
    v: torch.Tensor
    q_lengths: list
    k_lengths: list

    def slots(self, page_size):
        """The page table, each key's slot, and the number of pages."""
        counts = [-(-length // page_size) for length in self.k_lengths]
        order = torch.randperm(sum(counts) + 3, generator=torch.Generator().manual_seed(0))
        table, slots = torch.full((len(counts), max(counts) + 2), UNUSED), []
        for row, pages, length in zip(table, order[3:].split(counts), self.k_lengths, strict=True):
            row[: len(pages)] = pages
            slots.append((pages[:, None] * page_size + torch.arange(page_size)).flatten()[:length])
        return table.int().cuda(), torch.cat(slots).cuda(), len(order)

    def arguments(self, page_size=16):
        table, slots, pages = self.slots(page_size)
        k_cache, v_cache = (pool(x, slots, pages, page_size) for x in (self.k, self.v))
        lengths = torch.tensor(self.k_lengths, dtype=torch.int32, device="cuda")
        return {
            "q": self.q, "k_cache": k_cache, "v_cache": v_cache, "page_table": table,
            "kv_lens": lengths, "cu_seqlens_q": bounds_of(self.q_lengths),
        }  # fmt: skip

    def whole_mask(self, tree):
        """A mask of the new tokens as one of all keys."""
        tree = tree.expand(len(self.q_lengths), -1, -1)
        mask = tree.new_ones(len(tree), 1, max(self.q_lengths), max(self.k_lengths))
        for index, (new, keys) in enumerate(zip(self.q_lengths, self.k_lengths, strict=True)):
            shown = min(new, keys)
            mask[index, 0, :new, keys - shown : keys] = tree[index, :new, new - shown : new]
        return mask

    def compare(self, out, lse, causal=True, mask=None, max_seqlen_q=None, **options):
        """With fp64. An 8-bit cache must do as well as a 16-bit one that holds the same values."""
        bounds = {
            "cu_seqlens_q": bounds_of(self.q_lengths),
            "cu_seqlens_k": bounds_of(self.k_lengths),
        }
        mask = None if mask is None else self.whole_mask(mask)
        heads.compare(out, lse, *self[:3], causal=causal, mask=mask, **bounds, **options)

    def check(self, page_size=16, **options):
        out = self.q.new_full((*self.q.shape[:-1], self.v.shape[-1]), torch.nan)
        _, lse = cutegen.paged_attention(
            **self.arguments(page_size), return_lse=True, out=out, **options
        )
        self.compare(out, lse, **options)
        return out


def batch(q_lengths, k_lengths, group=4, kv_heads=2, cache=None, dtype=BF16, **options):
    (q, k, v), _ = heads.ragged(
        q_lengths, k_lengths, heads=group * kv_heads, kv_heads=kv_heads, dtype=dtype, **options
    )
    if cache == torch.int8:
        k, v = ((x.float() * 40).round().clamp(-128, 127) for x in (k, v))
        q = q / 40
    return Batch(q, k.to(cache or dtype), v.to(cache or dtype), q_lengths, k_lengths)


def pool(rows, slots, pages, page_size):
    """Heads start on multiples of 16 bytes, and all bytes but those of `rows` are 0xFF."""
    raw = rows.contiguous().view(torch.uint8)
    flat = raw.new_full((pages * page_size, raw.shape[1], -(-raw.shape[2] // 16) * 16), 0xFF)
    flat[slots, :, : raw.shape[2]] = raw
    return flat.view(rows.dtype).unflatten(0, (pages, page_size))[..., : rows.shape[2]]
