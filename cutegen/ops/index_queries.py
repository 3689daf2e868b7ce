"""cutegen.rope_index_queries"""

from typing import Any, cast

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen.emitters.indexer.queries import plan_index_queries
from cutegen.ops import _checks as check
from cutegen.ops import _index_checks as rules
from cutegen.ops import _rows as rows
from cutegen.ops._checks import E4M3
from cutegen.ops._define import Op
from cutegen.ops._signature import Output, Outputs


def rope_index_queries(
    q: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    scale: float = 1.0,
    interleaved: bool = False,
    latent_q: Tensor | None = None,
    latent_cos_sin: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Apply RoPE to the indexer's queries and quantize them to FP8, as `index_topk` takes them.

    Each head of each token gets the scale `max(amax, 1e-4) / 448`, rounded up to a power of two,
    which is folded into its weight. The same launch can rotate latent attention's queries.

    Args:
        q: [tokens, heads, dim] in bfloat16 or float16, with a dim of 64 or 128.
        weights: [tokens, heads] in the dtype of `q`.
        positions: int32 or int64 [tokens]. A token whose position is outside the table is not
            rotated.
        cos_sin: [positions, rope_dim] in the dtype of `q` or float32, as vLLM's `cos_sin_cache`:
            `rope_dim / 2` cosines and then as many sines. RoPE applies to a head's first
            `rope_dim` columns, a multiple of 16.
        scale: A factor on all weights, such as `(dim * heads) ** -0.5`.
        interleaved: Pair adjacent columns of `q`, as GLM-5.2 does. By default column `i` is paired
            with `i + rope_dim / 2`, as in DeepSeek-V3.2.
        latent_q: [tokens, any heads, rope_dim] in the dtype of `q`: the RoPE columns of
            attention's queries. Adjacent columns are always paired, and nothing is quantized.
        latent_cos_sin: The table for `latent_q`, with the shape and dtype of `cos_sin`. By default
            it is `cos_sin`.
        out: float8_e4m3fn with the shape of `q`, to receive the queries.

    Returns:
        The FP8 queries and the float32 weights, and then the rotated `latent_q` if it is given.

    Raises:
        ArgumentError: A shape, dtype or device breaks these rules.

    Examples:
        >>> q = torch.randn(5, 64, 128, device="cuda", dtype=torch.bfloat16)
        >>> angles = torch.arange(99.0, device="cuda").outer(torch.rand(32, device="cuda"))
        >>> cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        >>> positions = torch.arange(5, device="cuda")
        >>> q, weights = cutegen.rope_index_queries(q, q[..., 0], positions, cos_sin)
        >>> q.dtype, weights.shape
        (torch.float8_e4m3fn, torch.Size([5, 64]))
    """
    check.flag("interleaved", interleaved)
    tensors = q, weights, positions, cos_sin, latent_q, latent_cos_sin
    results = _OP(out, *tensors, check.host_factor("scale", scale), interleaved)
    return cast("tuple[Tensor, ...]", results[: 2 if latent_q is None else 3])


def _check(call: Any) -> Outputs:
    q = call.q
    rows.check_queries(q)
    rules.check_dim("q", q)
    check.dtype("weights", call.weights.dtype, [q.dtype])
    check.shape("weights", call.weights, q.shape[:2], "[tokens, heads]")
    rows.check_table(call.positions, call.cos_sin, q)
    if call.out is not None:
        check.dtype("out", call.out.dtype, [E4M3])
        check.matches("out", call.out, q.shape, "out must match q")
    return {
        "out": Output(tuple(q.shape), E4M3),
        "out_weights": Output(tuple(q.shape[:2]), torch.float32),
        "out_latent_q": _check_latent(call),
    }


def _check_latent(call: Any) -> Output | None:
    latent, table = call.latent_q, call.latent_cos_sin
    if latent is None:
        if table is not None:
            raise ArgumentError("latent_cos_sin is given, but latent_q is None")
        return None
    shape = call.q.shape[0], latent.shape[1] if latent.dim() == 3 else 1, call.cos_sin.shape[1]
    check.dtype("latent_q", latent.dtype, [call.q.dtype])
    check.shape("latent_q", latent, shape, "[tokens, heads, rope_dim]")
    if table is not None:
        check.dtype("latent_cos_sin", table.dtype, [call.cos_sin.dtype])
        check.matches("latent_cos_sin", table, call.cos_sin.shape, "it must match cos_sin")
    return Output(shape, latent.dtype)


_OP = Op(
    "rope_index_queries",
    "Tensor q, Tensor weights, Tensor positions, Tensor cos_sin, Tensor? latent_q, "
    "Tensor? latent_cos_sin, float scale, bool interleaved",
    outputs=["out", "out_weights", "out_latent_q"],
    check=_check,
    plan=plan_index_queries,
    fixed=["cos_sin", "latent_cos_sin"],
    fp8=["out"],
)
