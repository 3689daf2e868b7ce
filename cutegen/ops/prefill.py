"""cutegen.attention"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutegen._settings import Settings
from cutegen.core.choice import Machine
from cutegen.core.dtypes import byte_size
from cutegen.emitters.attention.choose import choose
from cutegen.emitters.attention.problem import BYTE_VALUE_COLUMNS, AttentionProblem
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _attention_launch as launcher
from cutegen.ops import _attention_ops
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import Options, Tensors
from cutegen.ops._attention_launch import Launch, Plan, Result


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
    if isinstance(mask, Tensor) and mask.dim() > 1:
        rules.longest(max_seqlen_q, mask, sides=1)
    if library.needs_dispatcher((q, k, v), (*tensors[3:], out)):
        return dispatch(tensors, options, out)
    result = _run(tensors, options, out)
    if out is not None:
        library.mark_written(out)
    return result if return_lse else result[0]


def plan(settings: Settings, tensors: Tensors, options: Options, out: Tensor | None) -> Plan:
    rules.check_tensors(tensors, out)
    rules.check_length("q", tensors.q)
    rules.check_length("k", tensors.k)
    machine = launcher.machine(tensors, options, settings)
    prepare = partial(_prepare, machine, tensors, options)
    return launcher.plan(tensors, options, out, lambda t, o: _run(t, options, o), prepare)


def _prepare(machine: Machine, tensors: Tensors, options: Options, out: Tensor) -> Iterator[Launch]:
    geometry = launcher.geometry(tensors, options, out, tensors.k.shape[-3])
    return launches(machine, launcher.problem(tensors, options, out), tensors[:3], geometry)


def launches(
    machine: Machine, problem: AttentionProblem, qkv: Sequence[Tensor], geometry: dict[str, Any]
) -> Iterator[Launch]:
    """One for each range of V's columns that a kernel can hold."""
    q, k, v = qkv
    step = BYTE_VALUE_COLUMNS if v.element_size() == 1 else problem.dim_v
    for first in range(0, problem.dim_v, step):
        part = replace(problem, dim_v=min(step, problem.dim_v - first))
        sizes = geometry | {"value_dim": part.dim_v}
        for name, tensor in zip("qkv", (q, k, v[..., : part.dim_v]), strict=True):
            sizes[f"{name}_shape"] = (1, *tensor.shape)[-4:]
            sizes[f"{name}_strides"] = (*layouts.row_strides(tensor, tensor.dim() - 1), 1)
        binding = kernels.bind(part, partial(choose, part, machine), q.get_device(), sizes)
        yield Launch(binding, first * v.element_size(), first * byte_size(problem.out))


_PLANS = library.Plans(plan)


def _run(tensors: Tensors, options: Options, out: Tensor | None) -> Result:
    key = options, *[x if x is None else library.describe(x) for x in (*tensors, out)]
    return launcher.launch(
        _PLANS.get(key, tensors.q.get_device(), tensors, options, out), tensors, options, out
    )


dispatch = _attention_ops.register("attention", Tensors, _run)
