"""Inputs for attention, and what it should give."""

import inspect
import itertools
from functools import partial

import torch
from operands import E4M3
from weights import assert_as_good_as_torch

import cutegen

BF16, FP16 = torch.bfloat16, torch.float16
FP8_BOUND = 0.031  # on the error's relative norm: 1.5 times FlashAttention-3's in the benchmark
COUNTS = "seqused_q", "seqused_k", "cache_leftpad"


def bounds_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def padded(batch, queries, keys, heads=4, kv_heads=2, dim=128, dim_v=None, dtype=BF16, seed=0):
    torch.manual_seed(seed)
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, dim_v or dim)
    return [torch.randn(batch, *shape, device="cuda").to(dtype) for shape in shapes]


def ragged(q_lengths, k_lengths, **options):
    """Returns q, k and v, and the bounds as keywords."""
    tensors = [x[0] for x in padded(1, sum(q_lengths), sum(k_lengths), **options)]
    return tensors, {"cu_seqlens_q": bounds_of(q_lengths), "cu_seqlens_k": bounds_of(k_lengths)}


def visible(queries, keys, causal=False, window=None, chunk=None, device="cuda"):
    position = torch.arange(keys - queries, keys, device=device)[:, None]
    return _sees(position, torch.arange(keys, device=device), causal, window, chunk)


def _sees(position, key, causal=False, window=None, chunk=None):
    left, right = window or (-1, -1)
    seen = (key <= position) | (not causal)
    seen &= ((key >= position - left) | (left < 0)) & ((key <= position + right) | (right < 0))
    return seen & (key // chunk == position // chunk) if chunk else seen


def visible_if_trimmed(queries, keys, seqused_q, seqused_k, cache_leftpad, **mask_bounds):
    """Return what the queries of a padded batch see, on the CPU: [batch, 1, queries, keys]."""
    if seqused_k is None:
        return visible(queries, keys, **mask_bounds, device="cpu")
    end, used, first = (
        otherwise if x is None else x[:, None, None, None]
        for x, otherwise in ((seqused_k, keys), (seqused_q, queries), (cache_leftpad, 0))
    )
    query, key = torch.arange(queries)[:, None], torch.arange(keys)
    seen = _sees(query + end - first - used, key - first, **mask_bounds)
    return seen & (key >= first) & (key < end) & (query < used)


def _call(function, args, *inputs):
    """Call a score_mod or a mask_mod on tensors, with those of `args` that it takes."""
    names = inspect.signature(function).parameters
    return function(*inputs, **{name: x for name, x in (args or {}).items() if name in names})


def _modified(scores, index, score_mod=None, mask_mod=None, mod_args=None):
    """Apply the functions to the [heads, queries, keys] scores of a sequence."""
    if not scores.numel():
        return scores
    heads, queries, keys = scores.shape
    head, q_pos, kv_pos = (torch.arange(size, device=scores.device) for size in scores.shape)
    place = head.new_tensor(index), head.view(heads, 1, 1), q_pos[:, None] + keys - queries, kv_pos
    if score_mod:
        scores = _call(score_mod, mod_args, scores, *place)
    if mask_mod:
        scores = scores.masked_fill(~_call(mask_mod, mod_args, *place), -torch.inf)
    return scores


def _sequence(
    q, k, v, dtype, mask, slopes, sinks=None, scale=None, softcap=None, modify=None, **mask_bounds
):
    """One sequence in plain torch, with both GEMMs in `dtype`."""
    (queries, heads, dim), keys = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.transpose(0, 1).to(dtype) for x in (q, k, v))
    scores = (q @ k.mT).double() * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        position, key = (torch.arange(a, keys, device="cuda") for a in (keys - queries, 0))
        scores -= slopes[:, None, None] * (position[:, None] - key).abs()
    if modify:
        scores = modify(scores)
    seen = visible(queries, keys, **mask_bounds) & (True if mask is None else mask)
    scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None].double())
    weights = (scores - lse[..., None]).exp().nan_to_num(0).to(dtype)
    return (weights @ v).transpose(0, 1), lse.T


def reference(q, k, v, dtype=torch.float64, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    if cu_seqlens_q is None:
        sequences = list(zip(q.double(), k.double(), v.double(), strict=True))
    else:
        spans = [itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k)]
        sequences = [
            (q[a:b].double(), k[c:d].double(), v[c:d].double())
            for (a, b), (c, d) in zip(*spans, strict=True)
        ]
    batch, heads, kv_heads = len(sequences), q.shape[-2], k.shape[-2]
    mask, slopes = options.pop("mask", None), options.pop("alibi_slopes", None)
    scales = [torch.as_tensor(options.pop(f"{x}_scale", 1.0)).cuda() for x in "qkv"]
    mods = {x: options.pop(x) for x in ("score_mod", "mask_mod", "mod_args") if x in options}
    results = []
    for index, parts in enumerate(sequences):
        scaled = [
            x * s.expand(batch, kv_heads)[index].repeat_interleave(x.shape[1] // kv_heads)[:, None]
            for x, s in zip(parts, scales, strict=True)
        ]
        own_mask = own_slopes = None
        if mask is not None:
            own_mask = mask[(None,) * (4 - mask.dim())].expand(batch, -1, -1, -1)[index]
            own_mask = own_mask[:, : len(parts[0]), : len(parts[1])]
        if slopes is not None:
            own_slopes = slopes.expand(batch, heads)[index]
        modify = partial(_modified, index=index, **mods) if mods else None
        results.append(_sequence(*scaled, dtype, own_mask, own_slopes, modify=modify, **options))
    join = torch.stack if cu_seqlens_q is None else torch.cat
    return [join(parts) for parts in zip(*results, strict=True)]


def check(q, k, v, **options):
    """Runs attention into memory full of NaN, and compares both results with fp64's."""
    dtype = BF16 if q.dtype == E4M3 else q.dtype
    out = torch.full((*q.shape[:-1], v.shape[-1]), torch.nan, dtype=dtype, device="cuda")
    _, lse = cutegen.attention(q, k, v, return_lse=True, out=out, **options)
    compare(out, lse, q, k, v, **options)
    return out


def compare(out, lse, q, k, v, **options):
    expected, expected_lse = reference(q, k, v, **options)
    if q.dtype == E4M3:
        assert (out - expected).norm() <= FP8_BOUND * expected.norm()
        assert ((out - expected).norm(dim=-1) <= 4 * FP8_BOUND * expected.norm(dim=-1)).all()
    else:
        assert_as_good_as_torch(out, reference(q, k, v, q.dtype, **options)[0], expected)
    # tanh.approx has a relative error of 2^-11.
    has_tanh = options.get("softcap") or "cap" in options.get("mod_args", ())
    slack = 2e-2 if q.dtype == E4M3 or has_tanh else 1e-4
    torch.testing.assert_close(lse.double(), expected_lse, atol=slack, rtol=1e-5)
