"""Inputs for the indexer's ops, and what they should give."""

import itertools
from dataclasses import dataclass

import torch
from operands import E4M3


def ints(values, device="cuda"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def top_k(logits, lengths, k):
    """topk_indices by a stable sort."""
    rows, columns = logits.shape
    positions = torch.arange(columns, device=logits.device)
    absent = (positions >= lengths[:, None]) | logits.isnan()
    order = (logits + 0.0).masked_fill(absent, -torch.inf).sort(descending=True, stable=True)[1]
    best = order[:, :k].sort()[0]
    result = torch.full((rows, k), -1, dtype=torch.int32, device=logits.device)
    result[:, :columns] = best.where(best < lengths[:, None], -1)
    return result


@dataclass
class Problem:
    """The ops' arguments, and each token's keys in order: those of `codes` from its `first` on."""

    arguments: dict
    codes: torch.Tensor
    scales: torch.Tensor
    slots: torch.Tensor  # of each row of `codes`
    first: torch.Tensor
    lengths: torch.Tensor

    @property
    def longest(self):
        return max(int(self.lengths.max()), 1)

    @property
    def seen(self):
        return torch.arange(self.longest, device=self.first.device) < self.lengths[:, None]

    def rows(self, positions):
        return (self.first[:, None] + positions).clamp(0, len(self.codes) - 1).long()

    def logits(self, transform=lambda x: x):
        """Return the fp64 logits, with zeros past each length."""
        q, weights = (transform(self.arguments[x].double()) for x in ("q", "weights"))
        codes = transform(self.codes.double())
        parts = zip(q.split(64), weights.split(64), strict=True)
        every = torch.cat([(w[:, None] @ (x @ codes.T).relu())[:, 0] for x, w in parts])
        rows = self.rows(torch.arange(self.longest, device=q.device))
        return (every * self.scales).gather(1, rows).where(self.seen, 0)

    def as_slots(self, positions):
        return self.slots[self.rows(positions)].where(positions >= 0, -1).int()


def operands(tokens, heads, count, dim, exact, device):
    """Exact operands are small integers with scales in eighths, so every partial sum is exact."""
    generator = torch.Generator(device).manual_seed(tokens + count)

    def draw(*shape, most):
        if exact:
            return torch.randint(-most, most + 1, shape, generator=generator, device=device).float()
        return (torch.randn(shape, generator=generator, device=device) * 140).clamp(-448, 448)

    q, codes = draw(tokens, heads, dim, most=2).to(E4M3), draw(count, dim, most=2).to(E4M3)
    return q, draw(tokens, heads, most=4), codes, (draw(count, most=6).abs() + 1) / 8


def contiguous(ends, count, heads=64, starts=None, dim=128, exact=True, device="cuda"):
    q, weights, codes, scales = operands(len(ends), heads, count, dim, exact, device)
    arguments = {"q": q, "weights": weights, "keys": codes, "ends": ints(ends, device)}
    arguments |= {"key_scales": scales, "starts": starts and ints(starts, device)}
    first = ints(starts or [0] * len(ends), device).clamp(0, count)
    lengths = (arguments["ends"].clamp(0, count) - first).clamp_min(0)
    return Problem(arguments, codes, scales, torch.arange(count, device=device), first, lengths)


def write_cache(cache, slots, codes, scales):
    size, dim = cache.shape[1], codes.shape[1]
    pages, offsets = slots // size, slots % size
    code_plane, scale_plane = cache.flatten(1).split([size * dim, size * 4], 1)
    code_plane.unflatten(1, (size, dim))[pages, offsets] = codes.view(torch.uint8)
    scale_plane.unflatten(1, (size, 4))[pages, offsets] = scales[:, None].view(torch.uint8)


def paged(
    lengths, tokens=None, heads=64, page_size=64, window=None, dim=128, exact=True, device="cuda"
):
    """Causal requests in shuffled, padded pages. Unused bytes are NaN, and unused entries huge."""
    counts = tokens or [1] * len(lengths)
    q, weights, codes, scales = operands(sum(counts), heads, sum(lengths), dim, exact, device)
    used = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(used) + 2, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(lengths), max(used) + 1), 2**31 - 1)
    slots = []
    for row, pages, length in zip(table, order[2:].split(used), lengths, strict=True):
        row[: len(pages)] = pages
        slots.append((pages[:, None] * page_size + torch.arange(page_size)).flatten()[:length])
    slots = torch.cat(slots).to(device)
    pool = torch.full((len(order), page_size + 4, dim + 4), 0xFF, dtype=torch.uint8, device=device)
    write_cache(cache := pool[:, :page_size], slots, codes, scales)

    requests = list(zip(itertools.accumulate(lengths, initial=0), lengths, counts, strict=False))
    ends = ints((max(n - i, 0) for _, n, count in requests for i in range(count)[::-1]), device)
    bases = ints((base for base, _, count in requests for _ in range(count)), device)
    starts = (ends - (window or 2**30)).clamp_min(0)
    arguments = {"q": q, "weights": weights, "keys": cache, "ends": ends}
    arguments |= {"page_table": table.int().to(device), "starts": starts if window else None}
    arguments["cu_seqlens_q"] = tokens and ints(itertools.accumulate(tokens, initial=0), device)
    return Problem(arguments, codes, scales, slots, bases + starts, ends - starts)
