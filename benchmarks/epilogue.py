"""The `epilogue` family: a GEMM with GELU and a residual, at Llama-3-8B's sizes.

The baselines follow a GEMM with one elementwise kernel from torch.compile. `cutegen-apart` does
that after our own GEMM. The int4 cases have other baselines only beside vLLM 0.36.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import gemm, int4
from benchmarks.case import OURS, Cases, Trial
from examples.epilogue import gelu_and_residual

TOKENS = (32, 4096)
N, K = 4096, 4096
_TOLERANCE = 5e-3  # the baselines round to bf16 twice


def _in_torch(product: Tensor, residual: Tensor) -> Tensor:
    return functional.gelu(product) + residual


@cache
def _compiled() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_in_torch, fullgraph=True, dynamic=False)


def trial(plain_trial: Callable[[int, int, int], Trial], m: int) -> Trial:
    plain = plain_trial(m, N, K)
    residual = torch.randn(m, N, dtype=torch.bfloat16, device="cuda")

    def apart(multiply: Callable[[], Tensor]) -> Tensor:
        return _compiled()(multiply(), residual)

    calls: dict[str, Callable[[], Tensor]] = {
        f"{OURS}-apart" if name == OURS else name: partial(apart, multiply)
        for name, multiply in plain.calls.items()
    }
    options = {"epilogue": gelu_and_residual, "epilogue_args": {"residual": residual}}
    return replace(
        plain,
        calls={OURS: partial(plain.calls[OURS], **options), **calls},
        reference=lambda: _in_torch(plain.reference(), residual.double()),
        tolerance=max(plain.tolerance, _TOLERANCE),
        moved_bytes=plain.moved_bytes + residual.nbytes,
    )


def cases() -> Cases:
    formats = {"fp8": gemm.trial, "int4": int4.trial}
    return {
        f"epilogue/m{m}-{name}": partial(trial, plain_trial, m)
        for name, plain_trial in formats.items()
        for m in TOKENS
    }
