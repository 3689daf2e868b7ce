"""Preparing and launching attention."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen import _kernels
from cutegen._errors import ArgumentError
from cutegen._settings import Settings
from cutegen.emitters.attention.choose import FP8_VALUE_COLUMNS, AttentionProblem, choose
from cutegen.emitters.attention.variants import Features
from cutegen.emitters.choice import Machine
from cutegen.emitters.elements import DataType
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _checks as check
from cutegen.ops import _heads as heads
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import Options, Tensors
from cutegen.ops._checks import ALIGNMENT, E4M3, FLOATS
from cutegen.runtime import counters

_TYPES = {E4M3: DataType.e4m3, **FLOATS}


class _Launch(NamedTuple):
    binding: Any
    v_offset: int  # in bytes
    out_offset: int


@dataclass(frozen=True, slots=True)
class Plan:
    device: int
    shape: tuple[int, ...]  # of the result
    strides: tuple[int, ...]
    lse_strides: tuple[int, ...]
    dtype: torch.dtype
    empty: bool = False  # there is no query or no key
    launches: tuple[_Launch, ...] = ()  # none if a tensor must be copied first
    extents: tuple[int, ...] = ()  # in bytes: out, then the tensors


def plan(settings: Settings, tensors: Tensors, options: Options, out: Tensor | None) -> Plan:
    rules.check_tensors(tensors, out)
    q, k, v = tensors[:3]
    dtype, shape = rules.out_dtype(q.dtype, options.out_dtype, out), (*q.shape[:-1], v.shape[-1])
    for name, tensor in (("q", q), ("k", k)):
        if math.prod(tensor.shape[:-2]) > rules.LONGEST:
            raise ArgumentError(
                f"{name} has shape {list(tensor.shape)}; it may hold {rules.LONGEST} tokens at most"
            )
    if out is not None:
        check.writable("out", out)
    machine = _kernels.machine(q.get_device(), settings)
    machine.arch.require("attention")
    strides, lse_strides = map(heads.dense_strides, (shape, shape[:-1]))
    result = partial(Plan, q.get_device(), shape, strides, lse_strides, dtype)
    mask = tensors.mask
    if not (
        q.numel() and k.numel() and rules.sequences(tensors) and (mask is None or mask.numel())
    ):
        return result(empty=True)
    aligned = all(heads.in_vectors(x) for x in (q, k, v, out) if x is not None)
    if not aligned or any(x is not None and x.dtype != torch.float32 for x in _per_head(tensors)):
        return result()
    target = torch.empty(shape, dtype=dtype, device="meta") if out is None else out
    step = FP8_VALUE_COLUMNS if q.dtype == E4M3 else shape[-1]
    launches = tuple(
        _prepare(machine, tensors, options, target, first, min(step, shape[-1] - first))
        for first in range(0, shape[-1], step)
    )
    return result(launches=launches, extents=tuple(map(check.extent_bytes, (out, *tensors))))


def _per_head(tensors: Tensors) -> tuple[Tensor | None, Tensor | None]:
    return tensors.sinks, tensors.alibi_slopes


def features(options: Options, masked: bool, alibi: bool) -> Features:
    return Features(options.left >= 0 or options.chunk > 0, masked, options.softcap > 0, alibi)


def _prepare(
    machine: Machine, tensors: Tensors, options: Options, out: Tensor, first: int, columns: int
) -> _Launch:
    """The launch for `columns` of V, from the `first`."""
    q, k, v = tensors[:3]
    problem = AttentionProblem(
        rules.sequences(tensors), math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2], q.shape[-1],
        columns, _TYPES[q.dtype], FLOATS[out.dtype],
        features(options, tensors.mask is not None, tensors.alibi_slopes is not None),
    )  # fmt: skip
    geometry = _geometry(tensors, options, out) | {"value_dim": columns}
    for name, tensor, width in (("q", q, problem.dim), ("k", k, problem.dim), ("v", v, columns)):
        geometry[f"{name}_shape"] = (1, *tensor.shape[:-1], width)[-4:]
        geometry[f"{name}_strides"] = (*heads.row_strides(tensor, q.dim() - 1), 1)
    binding = _kernels.bind(problem, partial(choose, problem, machine), q.get_device(), geometry)
    return _Launch(binding, first * v.element_size(), first * out.element_size())


def _geometry(tensors: Tensors, options: Options, out: Tensor) -> dict[str, Any]:
    """Sizes and strides, under the names that the binding has for them."""

    def strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
        """Of the tensor when broadcast. The kernel reads the low word of a 64-bit index."""
        pairs = () if tensor is None else zip(tensor.shape, tensor.stride(), strict=True)
        words = 2 if tensor is not None and tensor.dtype == torch.int64 else 1
        return (*[0] * rank, *(words * stride * (size > 1) for size, stride in pairs))[-rank:]

    q, k, mask = tensors.q, tensors.k, tensors.mask
    q_rows, k_rows, rank = q.shape[-3], k.shape[-3], q.dim() - 1
    mask_queries, mask_keys = (1, 1, *(() if mask is None else mask.shape))[-2:]
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    return {
        "out_strides": heads.row_strides(out, rank),
        "lse_strides": heads.row_strides(torch.empty(out.shape[:-1], device="meta"), rank),
        "counters_strides": (1,),
        "q_bounds_strides": strides(tensors.cu_seqlens_q, 1),
        "k_bounds_strides": strides(tensors.cu_seqlens_k, 1),
        **{f"{x}_scale_strides": strides(getattr(tensors, f"{x}_scale"), 2) for x in "qkv"},
        "sinks_strides": strides(tensors.sinks, 1),
        "slopes_strides": strides(tensors.alibi_slopes, 2),
        "mask_strides": strides(mask, 4),
        "mask_queries": q_rows if mask_queries == 1 else min(mask_queries, q_rows),
        "mask_keys": k_rows if mask_keys == 1 else min(mask_keys, k_rows),
        "sequences": rules.sequences(tensors), "q_rows": q_rows, "k_rows": k_rows,
        "kv_heads": k.shape[-2],
        "left": k_rows if options.left < 0 else options.left,
        "right": q_rows if options.right < 0 else options.right,
        "chunk": options.chunk, "softcap": options.softcap,
        "score_scale": scale * options.qk_factor, "value_scale": options.v_factor,
    }  # fmt: skip


_PLANS = library.Plans(plan)


def run(tensors: Tensors, options: Options, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    key = options, *[x if x is None else library.describe(x) for x in (*tensors, out)]
    return launch(_PLANS.get(key, tensors, options, out), tensors, options, out)


def launch(
    plan: Plan, tensors: Tensors, options: Options, out: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    q, k, v = addresses[:3]
    if not plan.empty:
        if not plan.launches or (q | k | v) % ALIGNMENT:
            return _through_copies(tensors, options, out)
        if out is not None and (
            out.data_ptr() % ALIGNMENT or library.overlaps(out.data_ptr(), addresses, plan.extents)
        ):
            return _through_copies(tensors, options, out)
    if out is None:
        out = library.allocate(plan.shape, plan.strides, plan.dtype, plan.device)
    lse = None
    if options.return_lse:
        lse = library.allocate(plan.shape[:-1], plan.lse_strides, torch.float32, plan.device)
    if plan.empty:
        if lse is not None:
            lse[...] = -math.inf if tensors.sinks is None else tensors.sinks
        return out.zero_(), lse

    stream, target = library.current_stream(plan.device), out.data_ptr()
    others = (
        0 if lse is None else lse.data_ptr(),
        counters.address(plan.device, stream),
        *addresses[3:-2],
        *filter(None, addresses[-2:]),  # only a kernel that has the feature takes these
    )
    for binding, v_offset, out_offset in plan.launches:
        binding.launch(stream, q, k, v + v_offset, target + out_offset, *others)
    return out, lse


def _through_copies(
    tensors: Tensors, options: Options, out: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    q, k, v = map(heads.usable, tensors[:3])
    sinks, slopes = (None if x is None else x.float() for x in _per_head(tensors))
    ready = tensors._replace(q=q, k=k, v=v, sinks=sinks, alibi_slopes=slopes)
    if out is None or (
        heads.in_vectors(out)
        and not out.data_ptr() % ALIGNMENT
        and not library.shares_memory(out, ready)
    ):
        return run(ready, options, out)
    result, lse = run(ready, options, out.clone(memory_format=torch.contiguous_format))
    return out.copy_(result), lse
