"""Batches with padding around each sequence, in the forms that the attention ops take."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import heads
import pages
import torch
from heads import bounds_of

import cutegen

CONTIGUOUS, CACHED = ("padded", "varlen"), ("unpaged", "paged")
FORMS = (*CONTIGUOUS, *CACHED)


def counts(values):
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def spread(rows, lengths, starts, total):
    """Return `total` rows of NaN that hold each sequence from its start on, and the rows in use."""
    places = torch.cat(
        [torch.arange(a, a + n) for a, n in zip(starts, lengths, strict=True)]
    ).cuda()
    return pages.pool(rows, places, 1, total)[0], places


class Trimmed(NamedTuple):
    inputs: pages.Batch
    form: str
    leftpad: list
    arguments: dict[str, Any]
    rows: torch.Tensor  # the queries in use, among all tokens

    @property
    def op(self):
        ops = {"unpaged": cutegen.kvcache_attention, "paged": cutegen.paged_attention}
        return partial(ops.get(self.form, cutegen.attention), **self.arguments)

    def used(self, out, lse):
        return out.flatten(0, -3)[self.rows], lse.flatten(0, -2)[self.rows]

    def compare(self, out, lse, mask=None, max_seqlen_q=None, **options):
        if mask is None or self.form in CACHED:
            return self.inputs.compare(*self.used(out, lse), mask=mask, **options)
        own = torch.stack([x.roll(-pad, -1) for x, pad in zip(mask, self.leftpad, strict=True)])
        bounds = {
            "cu_seqlens_q": bounds_of(self.inputs.q_lengths),
            "cu_seqlens_k": bounds_of(self.inputs.k_lengths),
        }
        return heads.compare(*self.used(out, lse), *self.inputs[:3], mask=own, **bounds, **options)

    def check(self, causal=True, **options):
        """Compare the rows in use with fp64, and require the others to keep their values."""
        q = self.arguments["q"]
        dtype = heads.BF16 if q.dtype == heads.E4M3 else q.dtype
        out = torch.full((*q.shape[:-1], self.inputs.v.shape[-1]), 7, dtype=dtype, device="cuda")
        _, lse = self.op(out=out, return_lse=True, causal=causal, **options)
        self.compare(out, lse, causal=causal, **options)
        assert (out.flatten(0, -3).index_fill(0, self.rows, 7) == 7).all()
        return out


def trimmed(form, inputs, leftpad=None, page_size=16):
    """Lay out a batch. With `leftpad`, each sequence's keys follow so many rows of padding."""
    size, pads = len(inputs.q_lengths), leftpad or [0] * len(inputs.q_lengths)
    ends = [pad + keys for pad, keys in zip(pads, inputs.k_lengths, strict=True)]
    q_room, k_room = [max(inputs.q_lengths) + 1] * size, [max(ends) + 5] * size
    if form == "varlen":
        q_room, k_room = [x + 1 for x in inputs.q_lengths], [x + 5 for x in ends]
    (*q_starts, q_total), (*k_starts, k_total) = (
        itertools.accumulate(room, initial=0) for room in (q_room, k_room)
    )
    q, rows = spread(inputs.q, inputs.q_lengths, q_starts, q_total)
    firsts = [start + pad for start, pad in zip(k_starts, pads, strict=True)]
    k, v = (spread(x, inputs.k_lengths, firsts, k_total)[0] for x in (inputs.k, inputs.v))
    given = {"seqused_q": counts(inputs.q_lengths), "cache_leftpad": leftpad and counts(leftpad)}
    if form == "varlen":
        given |= {"cu_seqlens_q": bounds_of(q_room), "cu_seqlens_k": bounds_of(k_room)}
    else:
        q, k, v = (x.unflatten(0, (size, -1)) for x in (q, k, v))
    if form in CONTIGUOUS:
        given |= {"k": k, "v": v, "seqused_k": counts(ends)}
    elif form == "unpaged":
        given |= {"k_cache": k, "v_cache": v, "cache_seqlens": counts(ends)}
    else:
        k, v = (torch.cat([row[:end] for row, end in zip(x, ends, strict=True)]) for x in (k, v))
        given |= pages.Batch(q, k, v, inputs.q_lengths, ends).arguments(page_size)
        del given["cu_seqlens_q"]
    return Trimmed(inputs, form, pads, given | {"q": q}, rows)
