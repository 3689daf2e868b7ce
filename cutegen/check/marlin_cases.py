"""The cases of the GEMMs on packed weights, and of the MoE layers."""

from functools import partial

import torch
from torch import Tensor

from cutegen import ops
from cutegen.check.gemm_cases import FEW, MANY
from cutegen.check.trial import (
    E4M3,
    FEW_ROUNDINGS,
    QUANTIZED_TWICE,
    Case,
    Draw,
    Sizes,
    Trial,
)
from cutegen.quant import QuantizedWeight, pack_experts, pack_weight, quantize_weight

_TOP_K = 2
_E2M1 = torch.float4_e2m1fn_x2


def _activations(draw: Draw, m: int, k: int, dtype: torch.dtype | None) -> Tensor:
    """Return values that quantize to `dtype` exactly, so that its rounding cannot hide an error."""
    if dtype is None:
        return draw.normal(m, k)
    if dtype == E4M3:
        codes = draw.normal(m, k, dtype=E4M3, std=64).bfloat16()
        codes[:, 0] = 448
        return codes * draw.normal(m, 1).round().exp2()
    codes = draw.normal(m, k, std=2).round().clamp(-4, 4)
    codes[:, ::16] = 6
    return codes * draw.normal(m, k).round().exp2()[:, ::32].repeat_interleave(32, 1)[:, :k]


def _marlin(
    draw: Draw,
    m: int,
    n: int,
    k: int,
    format: str = "int4",
    activation_dtype: torch.dtype | None = None,
    act_order: bool = False,
) -> Trial:
    x, weight = (
        _activations(draw, m, k, activation_dtype),
        quantize_weight(draw.normal(n, k), format),
    )
    if act_order:
        g_idx = draw.permutation(k) // 128
        weight = QuantizedWeight(format, weight.codes, weight.scales, g_idx=g_idx)
    return Trial(
        partial(ops.marlin_gemm, x, pack_weight(weight), activation_dtype=activation_dtype),
        lambda: x.double() @ weight.dequantize().double().T,
        FEW_ROUNDINGS,
    )


def _moe(
    draw: Draw,
    tokens: int,
    experts: int,
    hidden: int,
    intermediate: int,
    format: str | None = None,
    w8a8_dtype: torch.dtype | None = None,
) -> Trial:
    def weight(n: int, k: int) -> QuantizedWeight | Tensor:
        values = draw.normal(experts, n, k, std=k**-0.5)
        group_size = None if w8a8_dtype and format != "fp8-block" else 128
        return quantize_weight(values, format, group_size=group_size) if format else values

    weights = [weight(intermediate, hidden) for _ in range(2)] + [weight(hidden, intermediate)]
    x = draw.normal(tokens, hidden)
    gates, ids = draw.normal(tokens, experts, dtype=torch.float32).softmax(-1).topk(_TOP_K)

    def expected() -> Tensor:
        values = [w if isinstance(w, Tensor) else w.dequantize() for w in weights]
        total = torch.zeros_like(x, dtype=torch.float64)
        for expert in range(experts):
            gate, up, down = (w[expert].double().T for w in values)
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            own = x[rows].double()
            activated = torch.nn.functional.silu(own @ gate) * (own @ up)
            total.index_add_(0, rows, activated @ down * gates[rows, slots, None])
        return total

    packed = pack_experts(weights[0], weights[1], weights[2], activation_dtype=w8a8_dtype)
    bound = QUANTIZED_TWICE if w8a8_dtype else FEW_ROUNDINGS
    return Trial(partial(ops.fused_moe, x, packed, gates, ids), expected, bound)


def _fp4_weights(
    format: str, activations: str, sizes: tuple[Sizes, Sizes], for_opt_in: bool = True
) -> Case:
    make = partial(_marlin, format=format, activation_dtype=E4M3 if activations == "fp8" else _E2M1)
    return Case(f"marlin_gemm {format} x {activations}", make, *sizes, for_opt_in=for_opt_in)


_LAYER = (
    dict(tokens=150, experts=5, hidden=384, intermediate=256),
    dict(tokens=2048, experts=16, hidden=2048, intermediate=768),
)

CASES = (
    Case("marlin_gemm int4", _marlin, *MANY),
    Case("marlin_gemm int4 act-order", partial(_marlin, act_order=True), *FEW),
    _fp4_weights("mxfp4", "fp8", MANY, for_opt_in=False),
    _fp4_weights("mxfp4", "fp8", FEW),
    _fp4_weights("nvfp4", "fp4", MANY),
    _fp4_weights("nvfp4", "fp4", FEW, for_opt_in=False),
    *(
        _fp4_weights(*x, sizes)
        for x in (("mxfp4", "fp4"), ("nvfp4", "fp8"))
        for sizes in (MANY, FEW)
    ),
    Case("fused_moe int4", partial(_moe, format="int4"), *_LAYER),
    Case("fused_moe bf16", _moe, *_LAYER),
    Case("fused_moe fp8-block", partial(_moe, format="fp8-block", w8a8_dtype=E4M3), *_LAYER),
    Case("fused_moe fp8", partial(_moe, format="fp8", w8a8_dtype=E4M3), *_LAYER, for_opt_in=True),
    Case("fused_moe int8", partial(_moe, format="int8", w8a8_dtype=torch.int8), *_LAYER),
)
