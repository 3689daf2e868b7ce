"""Other models' shapes, to show whether a family's ratio holds away from its usual cases."""

import itertools
import random
from collections import Counter
from functools import partial

import torch

from benchmarks import (
    decode,
    fp8_moe,
    gemm,
    gemm_sweep,
    grouped,
    index,
    latent,
    moe,
    plain_moe,
    prefill,
)
from benchmarks.case import HELD_OUT, Cases
from cutegen._numbers import ceil_div

TOKENS = (7, 200, 3000)
WEIGHTS = ((10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600))  # Qwen3-32B's
MODEL = moe.Model(128, 8, 4096, 1536)  # Qwen3-235B
HEADS = 64, 8
PROMPTS = (300, 3000, 20000)
BATCHES = (3, 40, 200)
_SHORTEST, _LONGEST = 100, 8000


def lengths(batch: int) -> list[int]:
    """Evenly spread, in no order."""
    spread = [_SHORTEST + (_LONGEST - _SHORTEST) * i // (batch - 1) for i in range(batch)]
    return random.Random(batch).sample(spread, batch)


def counts(tokens: int) -> list[int]:
    """Return each expert's number of rows under random routing."""
    draw, experts = random.Random(tokens), range(MODEL.experts)
    rows = Counter(expert for _ in range(tokens) for expert in draw.sample(experts, MODEL.top_k))
    return [rows[expert] for expert in experts]


def _grouped() -> Cases:
    """Engines decode in the masked layout, and prefill in the contiguous one."""
    found: Cases = {}
    halves = (2 * MODEL.inner, MODEL.hidden), (MODEL.hidden, MODEL.inner)
    for tokens, (n, k) in itertools.product(TOKENS, halves):
        layout = "masked" if tokens <= grouped.CAPACITY else "contiguous"
        mean_rows = ceil_div(tokens * MODEL.top_k, MODEL.experts)
        found[f"grouped/{layout}-t{tokens}-n{n}-k{k}"] = partial(
            grouped.trial, layout, counts(tokens), mean_rows, n, k
        )
    return found


def _latent() -> Cases:
    """Kimi K2 has 64 heads, and a rank of four has 32 of DeepSeek-V3's."""
    found: Cases = {}
    for name, dtype in (("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
        for batch, new, heads in zip(BATCHES, (3, 1, 1), (32, 64, 32), strict=True):
            found[f"latent/h{heads}-b{batch}-q{new}-{name}"] = partial(
                latent.dense, lengths(batch), new, heads, dtype
            )
    return found


def _sparse() -> Cases:
    found: Cases = {}
    for name, cache_format in (("bf16", None), ("fp8", "deepseek_v32")):
        for batch, heads in zip(BATCHES, (32, 64, 8), strict=True):
            found[f"sparse/h{heads}-b{batch}-{name}"] = partial(
                latent.sparse, batch, 1, 4096, heads, cache_format
            )
    found["sparse/v4-h32-b40"] = partial(latent.sparse_v4, 40, 32, 1024)
    found["sparse/h32-prefill"] = partial(latent.sparse, 1, 3000, 20480, 32, None)
    return found


def _index() -> Cases:
    """Contexts are ten times as long as for dense attention, since short ones need no indexer."""
    found: Cases = {}
    for batch, heads in zip(BATCHES, (64, 32, 64), strict=True):
        longer = [10 * length for length in lengths(batch)]
        found[f"index/h{heads}-b{batch}"] = partial(index.decode_trial, longer, heads)
    for tokens, length, heads in ((300, 100_000, 64), (3000, 20_000, 32)):
        found[f"index/h{heads}-prefill-t{tokens}-s{length}"] = partial(
            index.prefill_trial, tokens, length, heads
        )
    return found


def cases() -> Cases:
    found: Cases = {}
    for m, (n, k) in itertools.product(TOKENS, WEIGHTS):
        found[f"gemm/m{m}-n{n}-k{k}"] = partial(gemm.trial, m, n, k)
    found |= gemm_sweep.cases() | _grouped()
    for length in PROMPTS:
        found[f"prefill/h64kv8-s{length}-causal"] = partial(
            prefill.trial, [length], HEADS, (128, 128), True
        )
    for (name, cache), batch in itertools.product(decode.CACHES.items(), BATCHES):
        found[f"decode/h64kv8-b{batch}-{name}"] = partial(
            decode.trial, [1] * batch, lengths(batch), HEADS, cache
        )
    for tokens in TOKENS:
        found[f"moe/qwen3-235b-t{tokens}"] = partial(moe.trial, MODEL, tokens)
    for tokens in TOKENS:
        found[f"fp8-layer/qwen3-235b-t{tokens}"] = partial(fp8_moe.trial, MODEL, tokens)
    for tokens in TOKENS:
        found[f"bf16-layer/qwen3-235b-t{tokens}"] = partial(plain_moe.trial, MODEL, tokens)
    found |= _latent() | _sparse() | _index()
    return {HELD_OUT + name: make for name, make in found.items()}
