"""The `w8a8` family: a scale for each token and each channel, at Llama-3-8B's sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, gemm, int4
from benchmarks.case import OURS, Cases, Trial

_FP8, _BF16 = torch.float8_e4m3fn, torch.bfloat16


def _operand(rows: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return normal values that spread over all of the type's range, and their scales."""
    values = torch.randn(rows, k, dtype=_BF16, device="cuda").mul_(140).clamp_(-448, 448)
    scales = torch.rand(rows, 1, device="cuda").add_(0.5).div_(140)
    return (values if dtype == _FP8 else values / 4).to(dtype), scales


def trial(m: int, n: int, k: int, dtype: torch.dtype) -> Trial:
    (a, a_scale), (b, b_scale) = _operand(m, k, dtype), _operand(n, k, dtype)
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.scaled_gemm, a, a_scale, b, b_scale)
    }
    if ops := baselines.vllm_module("_custom_ops"):
        calls["cutlass"] = partial(ops.cutlass_scaled_mm, a, b.T, a_scale, b_scale, _BF16)
    if dtype == _FP8 and baselines.on_hopper():
        calls["torch"] = partial(torch._scaled_mm, a, b.T, a_scale, b_scale.T, out_dtype=_BF16)

    def reference() -> Tensor:
        return (a.double() * a_scale) @ (b.double() * b_scale).T

    # vLLM's FP8 kernel sums all of K in the tensor cores. It is timed whatever that costs it.
    unchecked = frozenset({"cutlass"} if dtype == _FP8 else ())
    moved = gemm.moved_bytes(m, n, k)
    return Trial(calls, reference, gemm.TOLERANCE, 2 * m * n * k, moved, unchecked)


def cases() -> Cases:
    found: Cases = {}
    for suffix, dtype, weights in (
        ("", _FP8, int4.WEIGHTS),
        ("-int8", torch.int8, int4.WEIGHTS[:1]),
    ):
        for n, k in weights:
            for m in int4.TOKENS:
                found[f"w8a8/m{m}-n{n}-k{k}{suffix}"] = partial(trial, m, n, k, dtype)
    return found
