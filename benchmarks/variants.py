"""The `variants` family: users' attention variants over 16,384 tokens, beside FlexAttention.

Both sides get the same Python function, and a block mask that was built outside the time.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import cutegen
from benchmarks import prefill
from benchmarks.case import OURS, Cases, Trial
from examples import attention_variants

HEADS, KV_HEADS, DIM = 32, 8, 128
NAMES = "causal", "soft-cap", "documents", "prefix-lm", "t5-bias", "neighbourhood"
_REFERENCE_QUERIES = 2048  # at a time

Function = Callable[..., Tensor]


@cache
def _compiled_flex() -> Function:
    torch._dynamo.config.recompile_limit = 64  # past the limit, a case would run uncompiled
    return torch.compile(
        flex.flex_attention, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs"
    )


def _closures(options: dict[str, Any]) -> tuple[Function | None, Function | None]:
    """Return the score_mod and the mask_mod with their arguments captured, for FlexAttention."""
    args = options.get("mod_args", {})
    if function := options.get("score_mod"):
        return lambda score, b, h, q, kv: function(score, b, h, q, kv, **args), None
    return None, lambda b, h, q, kv: options["mask_mod"](b, h, q, kv, **args)


def _flex(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Callable[[], Tensor]:
    (batch, length), (score_mod, mask_mod) = q.shape[:2], _closures(options)
    blocks = mask_mod and flex.create_block_mask(mask_mod, batch, None, length, length, q.device)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))

    def call() -> Tensor:
        return _compiled_flex()(q, k, v, score_mod, blocks, enable_gqa=True).transpose(1, 2)

    call()  # it must not compile while a graph is captured
    return call


def _reference(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    score_mod, mask_mod = _closures(options)
    result, kv_pos = torch.empty_like(q, dtype=torch.float64), torch.arange(k.shape[1]).to(q.device)
    for batch, head in torch.cartesian_prod(*map(torch.arange, (len(q), HEADS))).tolist():
        keys, values = (x[batch, :, head * KV_HEADS // HEADS].double() for x in (k, v))
        for q_pos in kv_pos.split(_REFERENCE_QUERIES):
            place = batch, head, q_pos[:, None], kv_pos
            scores = q[batch, q_pos, head].double() @ keys.T * DIM**-0.5
            if score_mod:
                scores = score_mod(scores, *place)
            if mask_mod:
                scores.masked_fill_(~mask_mod(*place), -torch.inf)
            result[batch, q_pos, head] = scores.softmax(1) @ values
    return result


def _visible_scores(q: Tensor, mask_mod: Function | None) -> int:
    """Return one head's visible scores, over the whole batch."""
    if mask_mod is None:
        return len(q) * q.shape[1] ** 2
    positions = torch.arange(q.shape[1], device=q.device)
    return sum(int(mask_mod(i, 0, positions[:, None], positions).sum()) for i in range(len(q)))


def trial(name: str, length: int) -> Trial:
    batch, operands = prefill.TOKENS // length, (prefill.TOKENS, HEADS, KV_HEADS, DIM, DIM)
    q, k, v = (x.unflatten(0, (batch, length)) for x in prefill.operands(*operands))
    options = attention_variants.variants(batch, length, HEADS, "cuda")[name]
    attend, ours = partial(cutegen.attention, q, k, v), options
    if name == "neighbourhood":  # FlexAttention makes constants of the image's sizes too
        ours = {"mask_mod": partial(options["mask_mod"], **options["mod_args"])}
    calls: dict[str, Callable[[], Any]] = {OURS: partial(attend, **ours)}
    if mask_mod := ours.get("mask_mod"):
        blocks = cutegen.create_block_mask(mask_mod, q, k, mod_args=ours.get("mod_args"))
        calls = {OURS: partial(attend, block_mask=blocks), f"{OURS}-with-table": calls[OURS]}
    if name == "causal":
        calls[f"{OURS}-built-in"] = partial(attend, causal=True)
    elif name == "soft-cap":
        calls[f"{OURS}-built-in"] = partial(attend, softcap=options["mod_args"]["cap"])
    calls["flex"] = _flex(q, k, v, options)
    flops = 4 * HEADS * DIM * _visible_scores(q, _closures(options)[1])
    expected, moved = partial(_reference, q, k, v, options), 2 * q.nbytes + k.nbytes + v.nbytes
    return Trial(calls, expected, prefill.TOLERANCES[q.dtype], flops, moved)


def cases() -> Cases:
    return {
        f"variants/{name}-s{length}": partial(trial, name, length)
        for name in NAMES
        for length in (4096, 16384)
    }
