"""The `gemm` family: DeepSeek-V3's dense layers, from one token to 4,096."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import cutegen
from benchmarks import baselines
from benchmarks.case import OURS, Cases, Trial
from cutegen._numbers import ceil_div

TOKENS = (1, 32, 128, 1024, 4096)
WEIGHTS = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
TOLERANCE = 2.5e-3  # rounding to bf16 alone gives 1.7e-3


class Operands(NamedTuple):
    a: Tensor
    a_scale: Tensor  # in DeepGEMM's layout
    b: Tensor
    b_scale: Tensor

    @classmethod
    def random(cls, m: int, n: int, k: int) -> "Operands":
        """Normal values spread over all of e4m3's range, as quantizing by blocks leaves them."""

        def values(rows: int) -> Tensor:
            normal = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
            return normal.mul_(140).clamp_(-448, 448).to(torch.float8_e4m3fn)

        def scales(*shape: int) -> Tensor:
            return torch.rand(shape, device="cuda").add_(0.5).div_(140)

        a_scale = scales(k // 128, m + -m % 4).T[:m]
        return cls(values(m), a_scale, values(n), scales(ceil_div(n, 128), k // 128))

    def product(self) -> Tensor:
        a = self.a.double() * self.a_scale.repeat_interleave(128, 1)
        b_scale = self.b_scale.repeat_interleave(128, 0)[: len(self.b)].repeat_interleave(128, 1)
        return a @ (self.b.double() * b_scale).T


def moved_bytes(m: int, n: int, k: int) -> int:
    return (m + n) * k + 2 * m * n


def trial(m: int, n: int, k: int) -> Trial:
    a, a_scale, b, b_scale = operands = Operands.random(m, n, k)
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    unpadded = a_scale.T.contiguous().T
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: partial(cutegen.blockwise_gemm, *operands, out=out)
    }

    def deepgemm(dependent_launch: bool) -> Tensor:
        library.set_pdl(dependent_launch)
        library.fp8_gemm_nt((a, a_scale), (b, b_scale), out)
        return out

    def cutlass() -> Tensor:
        torch.ops._C.cutlass_scaled_mm(out, a, b.T, unpadded, b_scale.T, None)
        return out

    if library := baselines.deepgemm():
        calls["deepgemm"], calls["deepgemm-pdl"] = partial(deepgemm, False), partial(deepgemm, True)
    if baselines.on_hopper() and baselines.vllm_library("_C_stable_libtorch"):
        calls["cutlass"] = cutlass
    if baselines.on_hopper() and m % 4 == 0 and k % 512 == 0:  # it reads scales four at a time
        calls["cublas"] = partial(
            torch._scaled_mm, a, b.T, unpadded, b_scale.T, out_dtype=out.dtype
        )
    return Trial(calls, operands.product, TOLERANCE, 2 * m * n * k, moved_bytes(m, n, k))


def cases() -> Cases:
    return {f"gemm/m{m}-n{n}-k{k}": partial(trial, m, n, k) for m in TOKENS for n, k in WEIGHTS}
