"""The cases of the indexer."""

from functools import partial

import torch
from torch import Tensor

from cutegen import ops
from cutegen._numbers import ceil_div
from cutegen.check.trial import E4M3, EXACT, ONE_ROUNDING, QUANTIZED, Case, Draw, Trial

_HEADS, _DIM, _ROPE_DIM, _PAGE = 32, 128, 64, 64


def _ends(draw: Draw, tokens: int, keys: int) -> tuple[Tensor, Tensor]:
    """Return each causal token's number of keys, and a mask of the keys that it does not see."""
    ends = draw.integers(list(range(keys - tokens + 1, keys + 1)))
    return ends, torch.arange(keys, device=ends.device) >= ends[:, None]


def _largest(scores: Tensor, k: int) -> Tensor:
    """Return the positions of the k largest scores, ascending. Ties go to the lowest position."""
    return scores.sort(descending=True, stable=True).indices[..., :k].sort().values


def _logits(draw: Draw, tokens: int, keys: int) -> Trial:
    q, k = draw.normal(tokens, _HEADS, _DIM, dtype=E4M3), draw.normal(keys, _DIM, dtype=E4M3)
    weights, scales = draw.normal(tokens, _HEADS, dtype=torch.float32), draw.scales(keys)
    ends, unseen = _ends(draw, tokens, keys)

    def expected() -> Tensor:
        heads = ((q[:, h].double() @ k.double().T).relu() for h in range(_HEADS))
        total = sum(weights[:, h, None] * scores for h, scores in enumerate(heads))
        return (scales * total).masked_fill(unseen, torch.nan)

    call = partial(ops.index_logits, q, weights, k, ends, max_keys=keys, key_scales=scales)
    return Trial(call, expected, ONE_ROUNDING)


def _topk(draw: Draw, tokens: int, keys: int, k: int) -> Trial:
    logits = draw.normal(tokens, keys, dtype=torch.float32)
    ends, unseen = _ends(draw, tokens, keys)
    call = partial(ops.topk_indices, logits, ends, k)
    return Trial(call, lambda: _largest(logits.masked_fill(unseen, -torch.inf), k), EXACT)


def _blocks(draw: Draw, tokens: int, keys: int, k: int) -> Trial:
    # Sums of small integers are exact, so rounding cannot change the selection.
    table = draw.permutation(ceil_div(keys, _PAGE))[None]
    q = draw.normal(tokens, 4, _DIM, std=4).round()
    cache = draw.normal(table.numel(), _PAGE, _DIM, std=4).round()
    ends, unseen = _ends(draw, tokens, table.numel() * _PAGE)

    def expected() -> Tensor:
        scores = q.double() @ cache[table].view(-1, _DIM).double().T
        scores.masked_fill_(unseen[:, None], -torch.inf)
        return _largest(scores.unflatten(-1, (-1, _PAGE)).amax(-1), k)

    inputs, starts = (q, cache, table, ends, k), draw.integers([0, tokens])
    call = partial(ops.index_blocks, *inputs, block_size=_PAGE, cu_seqlens_q=starts)
    return Trial(call, expected, EXACT)


def _appended(keys: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    ops.append_index_keys(keys, cache, slots)
    return cache


def _append(draw: Draw, pages: int) -> Trial:
    keys, slots = draw.normal(pages * _PAGE, _DIM), draw.permutation(pages * _PAGE)

    def decode(cache: Tensor) -> Tensor:
        codes, scales = cache.flatten(1).tensor_split([_PAGE * _DIM], dim=1)
        values = codes.reshape(-1, _DIM).view(E4M3).double()
        return (values * scales.reshape(-1, 4).view(torch.float32))[slots]

    cache = keys.new_zeros(pages, _PAGE, _DIM + 4, dtype=torch.uint8)
    return Trial(partial(_appended, keys, cache, slots), keys.double, QUANTIZED, decode)


def _queries(draw: Draw, tokens: int) -> Trial:
    q, weights = draw.normal(tokens, _HEADS, _DIM), draw.scales(tokens, _HEADS).bfloat16()
    angles = draw.normal(tokens, _ROPE_DIM // 2, dtype=torch.float32)
    table, positions = torch.cat([angles.cos(), angles.sin()], 1), draw.permutation(tokens)

    def expected() -> Tensor:
        cos, sin = table[positions, None].double().chunk(2, -1)
        x, y, rest = q.double().tensor_split([_ROPE_DIM // 2, _ROPE_DIM], dim=-1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1) * weights[..., None]

    call = partial(ops.rope_index_queries, q, weights, positions, table, scale=1.0)
    return Trial(call, expected, QUANTIZED, lambda x: x[0].double() * x[1][..., None])


_PROMPT = dict(tokens=37, keys=700), dict(tokens=1024, keys=8192)
CASES = (
    Case("index_logits", _logits, *_PROMPT),
    Case("topk_indices", _topk, _PROMPT[0] | dict(k=100), _PROMPT[1] | dict(k=2048)),
    Case("index_blocks", _blocks, _PROMPT[0] | dict(k=4), _PROMPT[1] | dict(k=16)),
    Case("append_index_keys", _append, dict(pages=3), dict(pages=64)),
    Case("rope_index_queries", _queries, dict(tokens=37), dict(tokens=4096)),
)
