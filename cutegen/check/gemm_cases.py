"""The cases of the FP8 and W8A8 GEMMs, and of their quantizers."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen import ops
from cutegen._numbers import ceil_div, round_up
from cutegen.check.trial import E4M3, ONE_ROUNDING, QUANTIZED, Case, Draw, Trial

_BLOCK = 128


def _operand(draw: Draw, *shape: int, block_rows: int) -> tuple[Tensor, Tensor]:
    *groups, rows, k = shape
    scales = draw.scales(*groups, ceil_div(rows, block_rows), ceil_div(k, _BLOCK))
    return draw.normal(*shape, dtype=E4M3), scales


def _dequantized(codes: Tensor, scales: Tensor, block_rows: int = 1) -> Tensor:
    rows, k = codes.shape
    spread = scales.repeat_interleave(block_rows, 0)[:rows].repeat_interleave(_BLOCK, 1)[:, :k]
    return codes.double().mul_(spread)


def _dense(draw: Draw, m: int, n: int, k: int, out: torch.dtype, has_bias: bool = False) -> Trial:
    a, b = _operand(draw, m, k, block_rows=1), _operand(draw, n, k, block_rows=_BLOCK)
    bias = draw.normal(n, dtype=out, std=k**0.5) if has_bias else None

    def expected() -> Tensor:
        product = _dequantized(*a) @ _dequantized(*b, _BLOCK).T
        return product if bias is None else product + bias

    a_scale = a[1].new_empty(a[1].shape[1], round_up(m, 4)).T[:m].copy_(a[1])  # DeepGEMM's strides
    call = partial(ops.blockwise_gemm, a[0], a_scale, *b, bias=bias, out_dtype=out)
    return Trial(call, expected, ONE_ROUNDING)


def _grouped(draw: Draw, groups: int, rows: int, n: int, k: int, form: str = "offsets") -> Trial:
    counts = [0 if group == 1 else rows * (2 + group % 5) // 4 for group in range(groups)]
    spans = {
        "offsets": counts,
        "m_indices": [round_up(count, _BLOCK) for count in counts],
        "masked_m": [max(counts)] * groups,
    }[form]
    starts = [0, *itertools.accumulate(spans)]
    a = _operand(draw, starts[-1], k, block_rows=1)
    b = _operand(draw, groups, n, k, block_rows=_BLOCK)

    def expected() -> Tensor:
        x = _dequantized(*a)
        result = x.new_full((len(x), n), torch.nan)
        for group, count in enumerate(counts):
            own = slice(starts[group], starts[group] + count)
            result[own] = x[own] @ _dequantized(b[0][group], b[1][group], _BLOCK).T
        return result

    owners = [g if row < counts[g] else -1 for g in range(groups) for row in range(spans[g])]
    table = draw.integers({"offsets": starts, "m_indices": owners, "masked_m": counts}[form])
    codes, scales = (x.unflatten(0, (groups, -1)) if form == "masked_m" else x for x in a)
    options: dict[str, Any] = {form: table, "expected_m": rows}
    call = partial(ops.grouped_blockwise_gemm, codes, scales, *b, **options)
    return Trial(call, expected, ONE_ROUNDING, lambda result: result.flatten(0, -2))


def _scaled(draw: Draw, m: int, n: int, k: int, dtype: torch.dtype) -> Trial:
    a, b = (draw.normal(rows, k, dtype=dtype, std=16) for rows in (m, n))
    a_scale, b_scale = draw.scales(m, 1), draw.scales(n, 1)
    return Trial(
        partial(ops.scaled_gemm, a, a_scale, b, b_scale),
        lambda: a.double().mul_(a_scale) @ b.double().mul_(b_scale).T,
        ONE_ROUNDING,
    )


def _quantize_fp8(draw: Draw, m: int, k: int) -> Trial:
    x = draw.normal(m, k)
    return Trial(partial(ops.quantize_fp8, x), x.double, QUANTIZED, lambda q: _dequantized(*q))


def _scaled_quantize(draw: Draw, m: int, k: int) -> Trial:
    x = draw.normal(m, k)
    call = partial(ops.scaled_quantize, x, torch.int8)
    return Trial(call, x.double, QUANTIZED / 2, lambda q: q[0].double() * q[1])


FEW = dict(m=13, n=392, k=1168), dict(m=16, n=7168, k=8192)
MANY = dict(m=300, n=584, k=656), dict(m=4096, n=4096, k=4096)
_SOME = dict(m=83, n=392, k=656), dict(m=256, n=7168, k=4096)
_SHORT_GROUPS = dict(groups=5, rows=9, n=392, k=656), dict(groups=16, rows=16, n=2048, k=2048)
_TALL_GROUPS = dict(groups=4, rows=150, n=392, k=400), dict(groups=8, rows=1024, n=2048, k=4096)
# The cost model takes other opt-in schedules at these sizes, and each is judged where it is taken.
_NARROW = _TALL_GROUPS[0], dict(groups=16, rows=100, n=2048, k=2048)
_DEEP = _SHORT_GROUPS[0], dict(groups=8, rows=80, n=2048, k=4096)
_ROWS = dict(m=37, k=656), dict(m=4096, k=7168)

_bf16, _fp16 = partial(_dense, out=torch.bfloat16), partial(_dense, out=torch.half, has_bias=True)
_variant = partial(Case, for_opt_in=True, only_choice=True)
CASES = (
    Case("blockwise_gemm", _bf16, *MANY),
    Case("blockwise_gemm", _bf16, *FEW),
    _variant("blockwise_gemm fp16 bias", _fp16, *_SOME),
    Case("grouped_blockwise_gemm", _grouped, *_TALL_GROUPS),
    Case("grouped_blockwise_gemm", _grouped, *_SHORT_GROUPS),
    _variant("grouped_blockwise_gemm indices", partial(_grouped, form="m_indices"), *_NARROW),
    _variant("grouped_blockwise_gemm masked", partial(_grouped, form="masked_m"), *_DEEP),
    Case("scaled_gemm fp8", partial(_scaled, dtype=E4M3), *MANY),
    Case("scaled_gemm int8", partial(_scaled, dtype=torch.int8), *FEW),
    _variant("scaled_gemm fp8", partial(_scaled, dtype=E4M3), *FEW),
    Case("quantize_fp8", _quantize_fp8, *_ROWS),
    Case("scaled_quantize int8", _scaled_quantize, *_ROWS),
)
