"""The `prefill` family: attention over 16,384 tokens, in sequences of one length or of many."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutegen
from benchmarks import baselines
from benchmarks.case import OURS, Cases, Trial

TOKENS = 16384
HEADS = {64: (32, 32), 128: (32, 8), 256: (8, 8)}  # of Q and of KV, by head dim
_FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.bfloat16: 4e-3, _FP8: 4e-2}  # the weights are rounded to the inputs' type


def operands(
    tokens: int,
    heads: int,
    kv_heads: int,
    dim: int,
    dim_v: int,
    dtype: torch.dtype = torch.bfloat16,
) -> list[Tensor]:
    shapes = (heads, dim), (kv_heads, dim), (kv_heads, dim_v)
    return [torch.randn(tokens, *s, dtype=torch.bfloat16, device="cuda").to(dtype) for s in shapes]


def reference(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """One sequence in fp64."""
    result = q.new_empty(*q.shape[:2], v.shape[2], dtype=torch.float64)
    hidden = torch.full((len(q), len(k)), causal, device="cuda").triu_(len(k) - len(q) + 1)
    group = q.shape[1] // k.shape[1]
    step = group if len(q) < 64 else 1  # the heads of one matmul
    for head in range(0, q.shape[1], step):
        keys, values = (x[:, head // group].double() for x in (k, v))
        scores = q[:, head : head + step].double() * q.shape[2] ** -0.5 @ keys.T
        weights = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(2)
        result[:, head : head + step] = weights @ values
    return result


def _references(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], causal: bool) -> Tensor:
    sequences = zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True)
    return torch.cat([reference(*each, causal=causal) for each in sequences])


def _fa3(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, causal: bool) -> Any:
    lengths = [bounds, bounds, None, None, None, longest, longest]
    unbounded, no_cap, splits_by_itself = (-1, -1), 0.0, 0
    return torch.ops._vllm_fa3_C.fwd(
        q, k, v, *[None] * 4, *lengths, *[None] * 9, q.shape[2] ** -0.5, causal, *unbounded, no_cap,
        True, None, splits_by_itself, None, 0, None, 1, 0, None,
    )[0]  # fmt: skip


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, batch: int, causal: bool) -> Tensor:
    q, k, v = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def _fa2(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, lengths: Sequence[int], causal: bool
) -> Callable[[], Tensor]:
    """PyTorch's build. It needs V as wide as K, so V is padded here, outside the time."""
    wide = torch.nn.functional.pad(v, (0, k.shape[2] - v.shape[2]))
    if len(set(lengths)) == 1:
        call = partial(_sdpa, SDPBackend.FLASH_ATTENTION, q, k, wide, len(lengths), causal)
        return lambda: call()[..., : v.shape[2]]
    options = bounds, bounds, max(lengths), max(lengths), 0.0, causal, False
    return lambda: torch.ops.aten._flash_attention_forward(q, k, wide, *options)[0][
        ..., : v.shape[2]
    ]


def trial(
    lengths: Sequence[int],
    heads: tuple[int, int],
    dims: tuple[int, int],
    causal: bool,
    dtype: torch.dtype = torch.bfloat16,
) -> Trial:
    q, k, v = operands(sum(lengths), *heads, *dims, dtype)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(
            cutegen.attention, q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=causal
        )
    }
    if baselines.fa3():
        calls["fa3"] = partial(_fa3, q, k, v, bounds, max(lengths), causal)
    if dtype != _FP8 and not baselines.on_hopper():
        calls["fa2"] = _fa2(q, k, v, bounds, lengths, causal)
    elif dtype != _FP8 and len(set(lengths)) == 1:
        calls["cudnn"] = partial(_sdpa, SDPBackend.CUDNN_ATTENTION, q, k, v, len(lengths), causal)
    flops = sum(2 * length**2 for length in lengths) * heads[0] * sum(dims) / (1 + causal)
    moved = q.nbytes + k.nbytes + v.nbytes + 2 * len(q) * heads[0] * dims[1]
    expected = partial(_references, q, k, v, lengths, causal)
    return Trial(calls, expected, TOLERANCES[dtype], flops, moved)


def cases() -> Cases:
    found: Cases = {}
    for dim, length, causal in itertools.product(HEADS, (1024, 8192), (False, True)):
        found[f"prefill/d{dim}-s{length}-{'causal' if causal else 'full'}"] = partial(
            trial, [length] * (TOKENS // length), HEADS[dim], (dim, dim), causal
        )
    ragged = [37 + i * i * 977 % 4000 for i in range(16)]
    return found | {
        "prefill/d128-ragged-causal": partial(trial, ragged, HEADS[128], (128, 128), True),
        "prefill/d192v128-s4096-causal": partial(trial, [4096] * 4, (16, 16), (192, 128), True),
        "prefill/d128-s8192-causal-fp8": partial(
            trial, [8192] * 2, HEADS[128], (128, 128), True, _FP8
        ),
    }
