"""The host time of a call with a repeated or a new token count, and what new counts leave behind.

It uses only public names, so `--against CHECKOUT` can time another release's repeated calls too.
"""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

import cutegen

# Takes a token count and returns a call, so that slicing the tensors is not timed.
Maker = Callable[[int], Callable[[], object]]

MOST_TOKENS = 10_240
_BURST = 16  # calls between synchronizations, too few to fill the driver's queue
_ROUND = 160  # calls that one release makes before the other has its turn
_E4M3 = torch.float8_e4m3fn


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cuda")


def _gemms() -> dict[str, Maker]:
    x = _zeros(MOST_TOKENS, 512)
    (a, a_scale), offsets = cutegen.quantize_fp8(x), _zeros(5, dtype=torch.int32)
    b = cutegen.quantize_fp8(_zeros(2112, 512), block=(128, 128))
    groups = cutegen.quantize_fp8(_zeros(4, 256, 512), block=(128, 128))
    packed = cutegen.pack_weight(cutegen.quantize_weight(_zeros(1024, 512), "int4"))
    return {
        "quantize_fp8": lambda t: partial(cutegen.quantize_fp8, x[:t]),
        "blockwise_gemm": lambda t: partial(cutegen.blockwise_gemm, a[:t], a_scale[:t], *b),
        "grouped_blockwise_gemm": lambda t: partial(
            cutegen.grouped_blockwise_gemm, a[:t], a_scale[:t], *groups, offsets=offsets
        ),
        "marlin_gemm": lambda t: partial(cutegen.marlin_gemm, x[:t], packed),
    }


def _expert_layer(format: str, activation_dtype: torch.dtype | None) -> Maker:
    weight, x = cutegen.quantize_weight(_zeros(64, 256, 256), format), _zeros(MOST_TOKENS, 256)
    experts = cutegen.pack_experts(weight, weight, weight, activation_dtype=activation_dtype)
    gates, ids = torch.rand(MOST_TOKENS, 64, device="cuda").topk(8)
    return lambda t: partial(cutegen.fused_moe, x[:t], experts, gates[:t], ids[:t])


def _attention() -> dict[str, Maker]:
    q, k, v = _zeros(MOST_TOKENS, 12, 128).split([8, 2, 2], dim=1)
    k_cache, v_cache = _zeros(64, 2, 16, 2, 128).unbind(1)
    caches = k_cache, v_cache
    starts, table = _zeros(17, dtype=torch.int32), _zeros(16, 4, dtype=torch.int32)
    slots, lengths = _zeros(MOST_TOKENS, dtype=torch.int64) - 1, table[:, 0]
    bounds = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    return {
        "attention": lambda t: partial(
            cutegen.attention, q[:t], k[:t], v[:t], causal=True, **bounds
        ),
        "paged_attention": lambda t: partial(
            cutegen.paged_attention, q[:t], *caches, table, lengths, cu_seqlens_q=starts
        ),
        "append_kv": lambda t: partial(cutegen.append_kv, k[:t], v[:t], *caches, slots[:t]),
    }


def _runner() -> Maker:
    """A runner shares its tables with `attention`, so only its repeated call is of interest."""
    q, k, v = _zeros(1, MOST_TOKENS, 12, 128).split([8, 2, 2], dim=2)
    runner = cutegen.AttentionRunner(dtype=q.dtype, heads=8, kv_heads=2, head_dim=128, causal=True)
    return lambda t: partial(runner, q[:, :t], k[:, :t], v[:, :t])


def makers() -> dict[str, Maker]:
    layers = {
        "fused_moe": _expert_layer("int4", None),
        "fused_moe in FP8": _expert_layer("fp8-block", _E4M3),
    }
    return _gemms() | layers | _attention()


def _microseconds(make: Maker, counts: Iterable[int]) -> list[float]:
    times = []
    for index, tokens in enumerate(counts):
        if index % _BURST == 0:
            torch.cuda.synchronize()
        call, start = make(tokens), time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def _repeated(make: Maker, calls: int) -> float:
    return statistics.median(_microseconds(make, [1024] * calls))


def measure(new_counts: int = 2000, distinct_counts: int = 10_000) -> dict[str, float]:
    """Time each op on one repeated count, and then on counts up to 8,192 that it has never seen."""
    results, calls = {}, makers()
    for name, make in calls.items():
        _microseconds(make, (2**power for power in range(14)))  # loads the kernels
        repeated = _repeated(make, 2000)
        results[f"host us, {name}, a repeated token count"] = repeated
        unseen = [tokens for tokens in range(1, 8193) if tokens & tokens - 1]
        if times := _microseconds(make, random.Random(0).sample(unseen, new_counts)):
            results[f"host us, {name}, a new token count, median"] = statistics.median(times)
            results[f"host us, {name}, a new token count, mean"] = statistics.mean(times)
    results["host us, AttentionRunner, a repeated token count"] = _repeated(_runner(), 2000)
    return results | (_leftovers(calls, distinct_counts) if distinct_counts else {})


def preload() -> None:
    """Load every kernel that a new count can need, as the vLLM plug-in does when it starts."""
    for make in makers().values():
        needs = cutegen.generator.plan_range(partial(_call, make), range(1, 8193))
        cutegen.generator.preload(needs.kernels)


def _call(make: Maker, tokens: int) -> object:
    return make(tokens)()


def _leftovers(calls: dict[str, Maker], counts: int) -> dict[str, float]:
    """Measure all that the ops keep, starting with new plans. Objects from before are frozen, as
    vLLM freezes them after its warm-up."""
    gc.collect()
    gc.freeze()
    tracemalloc.start()
    try:
        with cutegen.override(sm_count=10_000):  # all SMs, under settings that have no plans
            for make in calls.values():
                _microseconds(make, range(1, counts + 1))
        start = time.perf_counter()
        gc.collect()
        pause = time.perf_counter() - start
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    after = f"after {counts:,} token counts of each of {len(calls)} ops"
    return {f"MB held {after}": held / 1e6, f"ms of a full collection {after}": pause * 1e3}


def serve() -> None:
    """Time a repeated call of each op that standard input names."""
    calls = makers()
    for line in sys.stdin:
        print(_repeated(calls[line.strip()], _ROUND), flush=True)


def compare(checkout: Path, rounds: int = 30) -> dict[str, float]:
    """Time repeated calls here and in another checkout's process. The two take turns on one CPU
    core, because a machine's speed drifts by more than the difference between releases."""
    if not (checkout / "cutegen" / "__init__.py").exists():
        raise SystemExit(f"{checkout} is not a checkout of cutegen")
    script = f"import runpy; runpy.run_path({str(Path(__file__).absolute())!r})['serve']()"
    results, calls, cores = {}, makers(), os.sched_getaffinity(0)
    command, pipe = [sys.executable, "-c", script], subprocess.PIPE
    with subprocess.Popen(command, cwd=checkout, stdin=pipe, stdout=pipe, text=True) as other:

        def theirs(name: str) -> float:
            assert other.stdin and other.stdout
            print(name, file=other.stdin, flush=True)
            return float(other.stdout.readline())

        for name, make in calls.items():  # compiling takes all cores
            theirs(name), _repeated(make, _ROUND)
        for process in (0, other.pid):
            os.sched_setaffinity(process, {max(cores)})
        for name, make in calls.items():
            pairs = [(_repeated(make, _ROUND), theirs(name)) for _ in range(rounds)]
            for label, times in zip(("here", "there"), zip(*pairs, strict=True), strict=True):
                results[f"host us, {name}, {label}"] = statistics.median(times)
            results[f"here / there, {name}"] = statistics.median(a / b for a, b in pairs)
    os.sched_setaffinity(0, cores)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--new-counts", type=int, default=2000, help="for each op")
    parser.add_argument(
        "--distinct-counts", type=int, default=10_000, help="or 0 to skip that part"
    )
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="of another release")
    parser.add_argument("--preload", action="store_true", help="load all kernels before timing")
    options = parser.parse_args()
    if options.preload:
        preload()
    figures = measure(options.new_counts, options.distinct_counts)
    figures |= compare(options.against) if options.against else {}
    print(json.dumps({label: round(value, 2) for label, value in figures.items()}, indent=1))
