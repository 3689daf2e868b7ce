"""The `int4` family: dense W4A16 layers with symmetric groups of 128, at Llama-3-8B's sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines, moe
from benchmarks.case import OURS, Cases, Trial

TOKENS = (1, 32, 256, 4096)
WEIGHTS = ((6144, 4096), (28672, 4096), (4096, 14336))  # QKV, gate with up, and down
_GROUP_SIZE = 128


def _baseline_calls(x: Tensor, n: int) -> dict[str, Callable[[], Tensor]]:
    """Return the baselines' calls on random weights, which are new each time to keep L2 cold."""
    ops = baselines.vllm_module("_custom_ops")
    if ops is None:
        return {}
    (m, k), uint4b8 = x.shape, baselines.vllm_module("scalar_type").scalar_types.uint4b8
    words, scales = (tensor[0] for tensor in moe.random_marlin_weight(1, n, k))
    locks = words.new_zeros(1024)
    calls: dict[str, Callable[[], Tensor]] = {
        "marlin": partial(
            ops.marlin_gemm, a=x, c=None, b_q_weight=words, b_bias=None, b_scales=scales,
            global_scale=None, b_zeros=None, workspace=locks, b_q_type=uint4b8,
            size_m=m, size_n=n, size_k=k, use_fp32_reduce=True,
        )
    }  # fmt: skip
    if not baselines.on_hopper():
        return calls
    column_major = words.view(n, k // 8).T  # Machete packs from [K / 8, N], with K contiguous.
    prepacked = ops.machete_prepack_B(column_major, x.dtype, uint4b8, scales.dtype)
    calls["machete"] = partial(
        ops.machete_mm, x, prepacked, uint4b8, b_group_scales=scales, b_group_size=_GROUP_SIZE
    )
    calls["humming"] = partial(moe.random_humming_layer(None, n, k), x)
    return calls


def trial(m: int, n: int, k: int) -> Trial:
    weight = moe.random_weight("int4", n, k)
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    packed, theirs = cutegen.pack_weight(weight), _baseline_calls(x, n)
    return Trial(
        calls={OURS: partial(cutegen.marlin_gemm, x, packed), **theirs},
        reference=lambda: x.double() @ weight.dequantize().double().T,
        tolerance=moe.TOLERANCE,
        flops=2 * m * n * k,
        moved_bytes=packed.nbytes + 2 * m * (n + k),
        unchecked=frozenset(theirs),
    )


def cases() -> Cases:
    return {f"int4/m{m}-n{n}-k{k}": partial(trial, m, n, k) for n, k in WEIGHTS for m in TOKENS}
