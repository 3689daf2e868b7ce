"""cutegen.attention"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutegen._errors import ArgumentError
from cutegen._numbers import as_int
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _attention_launch as launcher
from cutegen.ops import _checks as check
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import Options, Tensors


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Any:
    """Fused attention: softmax(q @ k.T * scale) @ v for each head.

    The last query of a sequence stands on its last key, and all masks given apply together.

    Args:
        q: [batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens; bfloat16, float16 or
            float8_e4m3fn. dim is a multiple of 8 up to 256.
        k: Likewise, with any length and a divisor of q's heads.
        v: As k, and may have a head dim of its own.
        cu_seqlens_q: [batch + 1] int32 or int64: where each sequence starts, then the last's end.
        cu_seqlens_k: The same for k and v.
        max_seqlen_q: Not needed, since tiles are found on the device. A mask is checked against it.
        causal: Hide the keys past a query's position.
        window: (left, right): see this many keys on either side of it; -1 is unbounded.
        chunk: See only the keys in its own chunk of this many positions.
        mask: bool, True for visible; broadcasts to [batch, heads, max_q, max_kv].
        scale: Of the scores. The default is dim ** -0.5.
        softcap: Replace each score s with softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]. Each score loses slope * distance, after the cap.
        sinks: [heads]: one more score in each row, with no value.
        q_scale: Multiplies q: a number, or float32 that broadcasts to [batch, kv_heads].
        k_scale: Likewise for k.
        v_scale: Likewise for v.
        return_lse: Also return each row's natural log-sum-exp, in float32.
        out_dtype: The default is the type of `out`, or q's, or bfloat16 for FP8.
        out: Receives the result.

    Returns:
        The result, shaped like q with v's head dim; or that and the log-sum-exp. A row that sees no
        key is zero.
    """
    options = rules.options(
        causal, window, chunk, scale, softcap, q_scale, k_scale, v_scale, return_lse, out_dtype
    )
    scales = [x if isinstance(x, Tensor) else None for x in (q_scale, k_scale, v_scale)]
    tensors = Tensors._make(
        (q, k, v, cu_seqlens_q, cu_seqlens_k, *scales, sinks, mask, alibi_slopes)
    )
    if max_seqlen_q is not None and isinstance(mask, Tensor) and mask.dim() > 1:
        longest = as_int("max_seqlen_q", max_seqlen_q, minimum=0)
        if mask.shape[-2] != 1 and mask.shape[-2] < longest:
            raise ArgumentError(
                f"mask has shape {list(mask.shape)}; it must cover max_seqlen_q = {longest} queries"
            )
    if library.needs_dispatcher((q, k, v), (*tensors[3:], out)):
        return dispatch(tensors, options, out)
    result = launcher.run(tensors, options, out)
    if out is not None:
        library.mark_written(out)
    return result if return_lse else result[0]


def dispatch(tensors: Tensors, options: Options, out: Tensor | None) -> Any:
    """The call as a registered op."""
    check.tensors(q=tensors.q, k=tensors.k, v=tensors.v)
    check.tensors(**tensors._asdict(), out=out, optional=True)
    for name, tensor in zip("qkv", tensors[:3], strict=True):
        check.dtype(name, tensor.dtype, rules.INPUTS)
    if out is None:
        out, lse = _FUNCTIONAL(*tensors, *options)
    else:
        lse = _MUTATING(out, *tensors, *options)
    return (out, lse) if options.return_lse else out


def _parts(arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    count = len(Tensors._fields)
    operands = [check.as_e4m3(tensor) for tensor in arguments[:3]]
    return Tensors._make([*operands, *arguments[3:count]]), Options(*arguments[count:])


def _run(out: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    """An op cannot leave a result out, so a log-sum-exp that nobody asked for is empty."""
    out, lse = launcher.run(*_parts(arguments), out)
    return out, out.new_empty(0, dtype=torch.float32) if lse is None else lse


def _trace(out: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _parts(arguments)
    rules.check_tensors(tensors, out, tracing=True)
    q, rows = tensors.q, tensors.q.shape[:-1]
    dtype = rules.out_dtype(q.dtype, options.out_dtype, out)
    return (
        q.new_empty((*rows, tensors.v.shape[-1]), dtype=dtype),
        q.new_empty(rows if options.return_lse else (0,), dtype=torch.float32),
    )


_SCHEMA = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {x}' for x in Tensors._fields[3:])}, "
    "int left, int right, int chunk, float? scale, float qk_factor, float v_factor, float softcap, "
    "bool return_lse, ScalarType? out_dtype"
)
_FUNCTIONAL = library.register(
    f"attention({_SCHEMA}) -> (Tensor, Tensor)",
    lambda *arguments: _run(None, *arguments),
    lambda *arguments: _trace(None, *arguments),
)
_MUTATING = library.register(
    f"attention_out(Tensor(a!) out, {_SCHEMA}) -> Tensor",
    lambda *arguments: _run(*arguments)[1],
    lambda *arguments: _trace(*arguments)[1],
)
