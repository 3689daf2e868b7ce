"""The cases of the fused ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen import ops
from cutegen.check.trial import (
    E4M3,
    FEW_ROUNDINGS,
    ONE_ROUNDING,
    QUANTIZED,
    QUANTIZED_TWICE,
    Case,
    Draw,
    Results,
    Trial,
)
from cutegen.quant import pack_experts, quantize_weight

_EPS, _EXPERTS, _TOP_K, _PAGE = 1e-6, 72, 4, 16


def _normalized(x: Tensor, weight: Tensor) -> Tensor:
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight


def _norm(draw: Draw, tokens: int, hidden: int) -> Trial:
    (x, residual), weight = draw.normal(2, tokens, hidden), draw.scales(hidden).bfloat16()
    call = partial(ops.rms_norm, x, weight, residual=residual, out_dtype=E4M3, block_scales=True)

    def decode(results: Any) -> Results:
        codes, scales, total = results
        return codes.double() * scales.repeat_interleave(128, 1)[:, :hidden], total

    return Trial(call, lambda: (_normalized(x + residual, weight), x + residual), QUANTIZED, decode)


def _by_expert(results: Any) -> Tensor:
    """Return each token's weight for every expert, so that a wrong choice is a large error."""
    *_, weights, ids = results
    dense: Tensor = weights.new_zeros(len(ids), _EXPERTS).scatter(1, ids.long(), weights)
    return dense


def _route(draw: Draw, tokens: int, hidden: int, after_norm: bool = False) -> Trial:
    # Sums of small integers are exact, so rounding cannot change the selection.
    x, gains = draw.normal(tokens, hidden).round(), draw.scales(hidden).round().bfloat16()
    weight = draw.normal(_EXPERTS, hidden).round() / 64
    router = ops.Router(weight, _TOP_K, renormalize=True)

    def expected() -> Tensor:
        logits = (x * gains if after_norm else x).double() @ weight.double().T
        ids = logits.sort(descending=True, stable=True).indices[:, :_TOP_K]
        if after_norm:
            logits *= (x.double().square().mean(-1, keepdim=True) + _EPS).rsqrt()
        return _by_expert((logits.gather(1, ids).softmax(-1), ids))

    routed_norm = partial(ops.rms_norm, x, gains, router=router)
    call = routed_norm if after_norm else partial(ops.moe_route, x, router)
    return Trial(call, expected, ONE_ROUNDING, _by_expert)


def _angles(draw: Draw, tokens: int) -> tuple[Tensor, Tensor]:
    """Return positions, and a table that rotates 64 columns."""
    angles = draw.normal(tokens, 32, dtype=torch.float32)
    return draw.permutation(tokens), torch.cat([angles.cos(), angles.sin()], 1)


def _rotated(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    """Rotate each pair of adjacent columns, as a complex number."""
    turns = torch.complex(*table[positions, None].double().chunk(2, -1))
    pairs = torch.complex(x[..., :64:2].double(), x[..., 1:64:2].double()) * turns
    return torch.cat([torch.view_as_real(pairs).flatten(2), x[..., 64:]], -1)


def _with_kv_cache(
    qkv: Tensor, angles: tuple[Tensor, Tensor], pool: Tensor, slots: Tensor, norm: Tensor
) -> Results:
    (q, k, v), norms = qkv.split_with_sizes([12, 2, 2], 1), {"q_norm": norm, "k_norm": norm}
    options: dict[str, Any] = {"interleaved": True, **norms}
    return ops.rope_append_kv(q, k, v, *angles, pool[0], pool[1], slots, **options), pool


def _rope(draw: Draw, pages: int) -> Trial:
    qkv, slots = draw.normal(pages * _PAGE, 16, 128), draw.permutation(pages * _PAGE)
    angles, norm = _angles(draw, len(qkv)), draw.scales(128).bfloat16()
    call = partial(_with_kv_cache, qkv, angles, qkv.new_zeros(2, pages, _PAGE, 2, 128), slots, norm)
    return Trial(
        call,
        lambda: torch.cat([_rotated(_normalized(qkv[:, :14], norm), *angles), qkv[:, 14:]], 1),
        ONE_ROUNDING,
        lambda x: torch.cat([x[0], *x[1].flatten(1, 2)[:, slots]], 1),
    )


def _with_latent_cache(
    q: Tensor, key: Tensor, angles: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, **norm: Any
) -> Results:
    parts = key[:, :512], key[:, 512:]
    return ops.rope_append_latent(q, *parts, *angles, cache, slots, **norm)[0], cache


def _latent_rope(draw: Draw, pages: int) -> Trial:
    key, slots = draw.normal(pages * _PAGE, 576), draw.permutation(pages * _PAGE)
    q, norm = draw.normal(len(key), 16, 64), draw.scales(512).bfloat16()
    angles, cache = _angles(draw, len(key)), key.new_zeros(pages, _PAGE, 576)

    def expected() -> Results:
        rope = _rotated(key[:, None, 512:], *angles)[:, 0]
        return _rotated(q, *angles), torch.cat([_normalized(key[:, :512], norm), rope], 1)

    call = partial(_with_latent_cache, q, key, angles, cache, slots, norm_weight=norm)
    return Trial(call, expected, ONE_ROUNDING, lambda x: (x[0], x[1].flatten(0, 1)[slots]))


def _heads(draw: Draw, tokens: int, n: int, k: int) -> Trial:
    x, weight = draw.normal(tokens, 16, k), draw.normal(16, n, k)
    return Trial(
        partial(ops.project_heads, x, weight),
        lambda: torch.einsum("thk,hnk->thn", x.double(), weight.double()).flatten(1),
        ONE_ROUNDING,
    )


def _mlp(draw: Draw, tokens: int, hidden: int, intermediate: int, format: str) -> Trial:
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    weights = [quantize_weight(draw.normal(n, k, std=k**-0.5), format) for n, k in shapes]
    x, dtype = draw.normal(tokens, hidden), E4M3 if format == "fp8-block" else None

    def expected() -> Tensor:
        gate, up, down = (weight.dequantize().double().T for weight in weights)
        return torch.nn.functional.silu(x.double() @ gate) * (x.double() @ up) @ down

    packed = pack_experts(weights[0], weights[1], weights[2], activation_dtype=dtype)
    bound = QUANTIZED_TWICE if dtype else FEW_ROUNDINGS
    return Trial(partial(ops.fused_mlp, x, packed), expected, bound)


_ROWS = dict(tokens=37, hidden=1160), dict(tokens=256, hidden=2048)
_PAGES = dict(pages=3), dict(pages=256)
_MLP = (
    dict(tokens=37, hidden=384, intermediate=256),
    dict(tokens=16, hidden=2048, intermediate=6144),
)
CASES = (
    Case("rms_norm", _norm, _ROWS[0], dict(tokens=4096, hidden=2048)),
    Case("rms_norm with a router", partial(_route, after_norm=True), *_ROWS),
    Case("moe_route", _route, *_ROWS),
    Case("rope_append_kv", _rope, *_PAGES),
    Case("rope_append_latent", _latent_rope, *_PAGES),
    Case("project_heads", _heads, dict(tokens=37, n=72, k=504), dict(tokens=128, n=128, k=512)),
    Case("fused_mlp int4", partial(_mlp, format="int4"), *_MLP, only_choice=True),
    Case("fused_mlp fp8-block", partial(_mlp, format="fp8-block"), *_MLP, only_choice=True),
)
