"""Launching attention's kernels, on contiguous keys or on pages."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutegen._settings import Settings
from cutegen.core.choice import Machine
from cutegen.emitters.attention.problem import AttentionProblem, Features
from cutegen.jit import kernels
from cutegen.ops import _attention_checks as rules
from cutegen.ops import _caches
from cutegen.ops import _checks as check
from cutegen.ops import _layouts as layouts
from cutegen.ops import _library as library
from cutegen.ops._attention_checks import AnyTensors, Options
from cutegen.ops._checks import ALIGNMENT, FLOATS
from cutegen.runtime import counters

Result = tuple[Tensor, Tensor | None]


class Launch(NamedTuple):
    binding: Any
    v_offset: int = 0  # in bytes
    out_offset: int = 0
    counter_words: int = 2
    workspace_floats: int = 0


@dataclass(frozen=True, slots=True)
class Plan:
    device: int
    shape: tuple[int, ...]  # of the result
    strides: tuple[int, ...]
    lse_strides: tuple[int, ...]
    dtype: torch.dtype
    again: Callable[[Any, Tensor | None], Result]  # the same call on other tensors
    empty: bool  # there is no query or no key
    launches: tuple[Launch, ...] = ()  # none if a tensor must be copied first
    extents: tuple[int, ...] = ()  # in bytes: out, then the tensors


def machine(tensors: AnyTensors, options: Options, settings: Settings) -> Machine:
    settings = settings._replace(arch=options.arch or settings.arch)
    return kernels.machine(tensors.q.get_device(), settings)


def plan(
    tensors: AnyTensors,
    options: Options,
    out: Tensor | None,
    again: Callable[[Any, Tensor | None], Result],
    prepare: Callable[[Tensor], Iterable[Launch]],
) -> Plan:
    """Of checked tensors. `prepare` gives the launches that write a tensor like its argument."""
    q, v = tensors[0], tensors[2]
    dtype, shape = rules.out_dtype(q.dtype, options.out_dtype, out), (*q.shape[:-1], v.shape[-1])
    if out is not None:
        check.writable("out", out)
    empty = not rules.sequences(tensors) or any(x is not None and not x.numel() for x in tensors)
    strides, lse_strides = map(layouts.dense_strides, (shape, shape[:-1]))
    bare = Plan(q.get_device(), shape, strides, lse_strides, dtype, again, empty)
    aligned = all(layouts.in_vectors(x) for x in (*tensors[:3], out) if x is not None)
    in_fp32 = all(x is None or x.dtype == torch.float32 for x in _per_head(tensors))
    if empty or not (aligned and in_fp32):
        return bare
    launches = prepare(torch.empty(shape, dtype=dtype, device="meta") if out is None else out)
    extents = map(layouts.extent_bytes, (out, *tensors))
    return replace(bare, launches=tuple(launches), extents=tuple(extents))


def _per_head(tensors: AnyTensors) -> tuple[Tensor | None, Tensor | None]:
    return tensors.sinks, tensors.alibi_slopes


def problem(tensors: AnyTensors, options: Options, out: Tensor) -> AttentionProblem:
    q, k, v = tensors[:3]
    local, masked = options.left >= 0 or options.chunk > 0, tensors.mask is not None
    found = AttentionProblem(
        rules.sequences(tensors), q.shape[:-2].numel(), q.shape[-2], k.shape[-2], q.shape[-1],
        v.shape[-1], _caches.TYPES[q.dtype], FLOATS[out.dtype],
        Features(local, masked, options.softcap > 0, tensors.alibi_slopes is not None),
    )  # fmt: skip
    if isinstance(tensors, rules.PagedTensors):
        return replace(found, cache=_caches.TYPES[k.dtype], page_size=k.shape[1])
    return found


def geometry(tensors: AnyTensors, options: Options, out: Tensor, k_rows: int) -> dict[str, Any]:
    """The sizes and strides that all the kernels take, under their bindings' names."""
    q, mask, strides = tensors.q, tensors.mask, layouts.broadcast_strides
    q_rows, rank = q.shape[-3], q.dim() - 1
    mask_queries, mask_keys = (1, 1, *(() if mask is None else mask.shape))[-2:]
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    return {
        "out_strides": layouts.row_strides(out, rank),
        "lse_strides": layouts.row_strides(torch.empty(out.shape[:-1], device="meta"), rank),
        "q_bounds_strides": strides(tensors[3], 1),
        "k_bounds_strides": strides(tensors[4], 1),
        **{f"{x}_scale_strides": strides(getattr(tensors, f"{x}_scale"), 2) for x in "qkv"},
        "sinks_strides": strides(tensors.sinks, 1),
        "slopes_strides": strides(tensors.alibi_slopes, 2),
        "mask_strides": strides(mask, 4),
        "mask_queries": q_rows if mask_queries == 1 else min(mask_queries, q_rows),
        "mask_keys": k_rows if mask_keys == 1 else min(mask_keys, k_rows),
        "sequences": rules.sequences(tensors), "q_rows": q_rows, "k_rows": k_rows,
        "kv_heads": tensors[1].shape[-2], "key_dim": q.shape[-1], "value_dim": out.shape[-1],
        "left": k_rows if options.left < 0 else options.left,
        "right": q_rows if options.right < 0 else options.right,
        "chunk": options.chunk, "softcap": options.softcap,
        "score_scale": scale * options.qk_factor, "value_scale": options.v_factor,
    }  # fmt: skip


def launch(plan: Plan, tensors: AnyTensors, options: Options, out: Tensor | None) -> Result:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    q, k, v = addresses[:3]
    if not plan.empty:
        if not plan.launches or (q | k | v) % ALIGNMENT:
            return _through_copies(plan, tensors, out)
        if out is not None and (
            out.data_ptr() % ALIGNMENT or library.overlaps(out.data_ptr(), addresses, plan.extents)
        ):
            return _through_copies(plan, tensors, out)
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
    sums = 0 if lse is None else lse.data_ptr()
    # Only a kernel that has the feature takes a mask or slopes.
    others = [*addresses[3:-2], *filter(None, addresses[-2:])]
    # Decoding comes last and runs beside prefill, so its workspace must be ours before that starts.
    if floats := plan.launches[-1][-1]:
        workspace = library.allocate((floats,), (1,), torch.float32, plan.device)
    with counters.turn(plan.device, stream):
        for binding, v_offset, out_offset, words, floats in plan.launches:
            if floats:
                others.append(workspace.data_ptr())
            counts = counters.address(plan.device, stream, words)
            binding.launch(stream, q, k, v + v_offset, target + out_offset, sums, counts, *others)
    return out, lse


def _through_copies(plan: Plan, tensors: AnyTensors, out: Tensor | None) -> Result:
    sinks, slopes = (None if x is None else x.float() for x in _per_head(tensors))
    ready = tensors.usable()._replace(sinks=sinks, alibi_slopes=slopes)
    if out is None or (layouts.in_place(out) and not library.shares_memory(out, ready)):
        return plan.again(ready, out)
    result, lse = plan.again(ready, out.clone(memory_format=torch.contiguous_format))
    return out.copy_(result), lse
