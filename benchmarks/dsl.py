"""The `dsl` cases: the CuTe DSL kernels beside their C++ twins, at the families' large cases."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

import cutegen
from benchmarks import gemm, moe, prefill
from benchmarks.case import DSL, OURS, Cases, Trial

_LARGE = ("gemm/m4096-", "prefill/d64-s8192", "prefill/d128-s8192", "prefill/d256-s8192")
_LARGE_LAYER_TOKENS = 8192


def _in_dsl(call: Callable[[], Tensor]) -> Tensor:
    with cutegen.override(language="dsl"):
        return call()


def trial(make: Callable[[], Trial]) -> Trial:
    """The same call in C++ is the only baseline, so the ratio is the DSL's share of its speed."""
    original = make()
    call = original.calls[OURS]
    return replace(original, calls={OURS: partial(_in_dsl, call), "cpp": call})


def cases() -> Cases:
    large = {
        name: make
        for name, make in (gemm.cases() | prefill.cases()).items()
        if name.startswith(_LARGE) and not name.endswith("-fp8")
    }
    for name, model in moe.MODELS.items():
        make = partial(moe.trial, model, _LARGE_LAYER_TOKENS, with_baselines=False)
        large[f"moe/{name}-t{_LARGE_LAYER_TOKENS}"] = make
    return {DSL + name: partial(trial, make) for name, make in large.items()}
