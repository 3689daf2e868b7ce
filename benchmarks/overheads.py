"""What a caller pays besides kernel time: memory, compile time and the kernel count.

Host times come from host.py, as the family `overheads/host`.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import cutegen
from benchmarks import decode, fp8_moe, gemm, grouped, host, moe, prefill
from benchmarks.case import OURS
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.render import emit
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.jit.build import target_of
from cutegen.runtime import compiler
from cutegen.tune import timing


def _gemm() -> dict[str, float]:
    results: dict[str, float] = {}
    for label, m in (("few tokens", 8), ("many tokens", 1024)):
        call = partial(cutegen.blockwise_gemm, *gemm.Operands.random(m, 2112, 512))
        results[f"temporary bytes, blockwise_gemm, {label}"] = _temporary_bytes(call)
    slowdowns = [_row_major_slowdown(m, n, k) for m in gemm.TOKENS for n, k in gemm.WEIGHTS]
    results["% more time with row-major a_scale, mean"] = statistics.mean(slowdowns)
    results["% more time with row-major a_scale, most"] = max(slowdowns)
    return results


def _marlin() -> dict[str, float]:
    results, excess = {}, []
    for model in moe.MODELS.values():
        for tokens in (moe.TOKENS[0], moe.TOKENS[-1]):
            call = moe.trial(model, tokens, with_baselines=False).calls[OURS]
            needed = 2 * tokens * model.top_k * (max(2 * model.inner, model.hidden) + model.inner)
            excess.append((_temporary_bytes(call) - needed) / 1e6)
    results["temporary MB of fused_moe beyond vLLM's, most"] = max(excess)
    for format in ("int4", "mxfp4", "nvfp4"):
        weights, packed = moe.layer_of(moe.MODELS["qwen3-30b"], format)
        torch.cuda.synchronize()
        start = time.perf_counter()
        cutegen.pack_experts(weights[0], weights[1], weights[2])
        torch.cuda.synchronize()
        results[f"GB/s packed, {format}"] = packed.nbytes / (time.perf_counter() - start) / 1e9
    for m in (16, 4096):
        results[f"time of half of K in activation order over a plain weight's, M = {m}"] = (
            _lookup_slowdown(m)
        )
    return results


def _lookup_slowdown(m: int, size: int = 8192) -> float:
    def make() -> dict[str, Callable[[], object]]:
        x = torch.randn(m, size, dtype=torch.bfloat16, device="cuda")
        whole = moe.random_weight("int4", size, 2 * size)
        groups = torch.randperm(2 * size, device="cuda").int() // 128
        ordered = cutegen.QuantizedWeight("int4", whole.codes, whole.scales, g_idx=groups)
        halves = {"plain": whole.shard(1, 0, size), "ordered": ordered.shard(1, 0, size)}
        return {
            name: partial(cutegen.marlin_gemm, x, cutegen.pack_weight(half))
            for name, half in halves.items()
        }

    sets = timing.rotation(make(), make, size * size / 2)
    for call in sets[0].values():
        call()
    us = timing.race({name: [each[name] for each in sets] for name in sets[0]}, 3, 11)
    return us["ordered"] / us["plain"]


def _attention() -> dict[str, float]:
    results: dict[str, float] = {}
    causal = partial(cutegen.attention, causal=True)
    for length in (131072, 16384):
        q, k, v = (x[None] for x in prefill.operands(length, 32, 8, 128, 128))
        results[f"temporary bytes, {length} tokens"] = _temporary_bytes(partial(causal, q, k, v))

    mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril_()
    variants = {
        "causal": partial(causal, q, k, v),
        "window": partial(causal, q, k, v, window=(1023, 0)),
        "mask": partial(cutegen.attention, q, k, v, mask=mask),
    }
    for call in variants.values():
        call()
    us = timing.race({name: [call] for name, call in variants.items()}, warm_rounds=5, rounds=15)
    share = sum(min(row + 1, 1024) for row in range(length)) / (length * (length + 1) / 2)
    results["time per visible score at 16k, window of 1,024 over causal"] = (
        us["window"] / share / us["causal"]
    )
    results["time at 16k, causal as a boolean mask over causal=True"] = us["mask"] / us["causal"]
    return results


def _paged() -> dict[str, float]:
    results = {}
    for length in (2048, 131072):
        call = decode.Step.random([16], [length]).ours()
        results[f"workspace MB, 16 drafts over {length} keys"] = _temporary_bytes(call) / 1e6

    step, calls = decode.Step.random([4096] * 2, [4096] * 2), {}
    lengths = step.indices()[0]
    for size in (16, 4, 1):
        parts = torch.arange(decode.PAGE // size, device="cuda")
        table = (step.table[..., None] * len(parts) + parts).flatten(1)
        k, v = (x.view(-1, size, *x.shape[2:]) for x in (step.k, step.v))
        call = partial(cutegen.paged_attention, step.q.unflatten(0, (2, -1)), k, v, table, lengths)
        call()
        calls[str(size)] = [call]
    us = timing.race(calls, warm_rounds=3, rounds=11)
    for size in (4, 1):
        results[f"time of prefill at 4k, pages of {size} over 16"] = us[str(size)] / us["16"]
    return results


def _grouped() -> dict[str, float]:
    counts = grouped.uneven(4, 16)
    small = grouped.trial("masked", counts, 16, 256, 256).calls[OURS]
    layer = fp8_moe.trial(moe.MODELS["qwen3-30b"], 16, with_baselines=False).calls[OURS]
    return {
        "temporary bytes, grouped_blockwise_gemm": _temporary_bytes(small),
        "temporary bytes per route, qwen3-30b in FP8, 16 tokens": _temporary_bytes(layer) / 128,
    }


def _compiling() -> dict[str, float]:
    return {
        "seconds to compile the slowest GEMM kernel, one core": _compile_seconds(),
        "kernels for M = 1 to 16,384, most for one weight": max(
            _kernel_count(n, k) for n, k in gemm.WEIGHTS
        ),
    }


def _temporary_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def _row_major_slowdown(m: int, n: int, k: int) -> float:
    make = partial(gemm.Operands.random, m, n, k)
    sets = timing.rotation(make(), make, gemm.moved_bytes(m, n, k))
    layouts = {"column": sets, "row": [x._replace(a_scale=x.a_scale.contiguous()) for x in sets]}
    calls = {
        name: [partial(cutegen.blockwise_gemm, *x) for x in xs] for name, xs in layouts.items()
    }
    times = timing.race(calls, warm_rounds=3, rounds=11)
    return 100 * (times["row"] / times["column"] - 1)


def _compile_seconds() -> float:
    """Each schedule's general kernel, and the widest that needs CuTe's extended wgmma headers."""
    specs = variants.specs(SM90, Epilogue())
    chosen = [*variants.samples(SM90), *(spec for spec in specs if spec.tile_n == 224)]
    cores, times = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    try:
        for spec in chosen:
            start = time.perf_counter()
            compiler.find().compile(emit(spec), target_of(SM90))
            times.append(time.perf_counter() - start)
    finally:
        os.sched_setaffinity(0, cores)
    return max(times)


def _kernel_count(n: int, k: int) -> int:
    machine = Machine(SM90, torch.cuda.get_device_properties().multi_processor_count)
    choices = (choose(GemmProblem(m, n, k), machine) for m in range(1, 16385))
    return len({choice.spec for choice in choices if choice})


FAMILIES = {
    "overheads/gemm": _gemm,
    "overheads/grouped": _grouped,
    "overheads/moe": _marlin,
    "overheads/prefill": _attention,
    "overheads/decode": _paged,
    "overheads/host": host.measure,
    "overheads/compiling": _compiling,
}
