"""The `wide` cases: attention at head dim 512, as in Gemma 4. They have no baseline."""

from functools import partial

import torch

import cutegen
from benchmarks import decode, prefill
from benchmarks.case import OURS, Cases, Trial

HEADS, KV_HEADS, DIM = 32, 4, 512
_TOLERANCE = prefill.TOLERANCES[torch.bfloat16]


def prefill_trial(tokens: int) -> Trial:
    q, k, v = prefill.operands(tokens, HEADS, KV_HEADS, DIM, DIM)
    call = partial(cutegen.attention, q[None], k[None], v[None], causal=True)
    expected = partial(prefill.reference, q, k, v, causal=True)
    moved = 2 * q.nbytes + k.nbytes + v.nbytes
    return Trial({OURS: call}, expected, _TOLERANCE, 2 * tokens**2 * HEADS * DIM, moved)


def decode_trial(requests: int, keys: int) -> Trial:
    step = decode.Step.random([1] * requests, [keys] * requests, (HEADS, KV_HEADS), dim=DIM)
    flops = 4 * requests * keys * HEADS * DIM
    moved = 2 * step.q.nbytes + step.k.nbytes + step.v.nbytes
    return Trial({OURS: step.ours()}, step.reference, _TOLERANCE, flops, moved)


def cases() -> Cases:
    return {
        "wide/prefill-s8192-causal": partial(prefill_trial, 8192),
        "wide/decode-b16-s4k": partial(decode_trial, 16, 4096),
    }
