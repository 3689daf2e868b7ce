"""Timing candidates fairly: on the same inputs, with a cold L2, and in shuffled order."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

_COLD_BYTES = 250e6  # five times an H100's L2

T = TypeVar("T")


def rotation(first: T, make: Callable[[], T], moved_bytes: float) -> list[T]:
    """Return at least four input sets, and so many that each has left L2 before its reuse."""
    sets = [first, *(make() for _ in range(1, min(64, math.ceil(_COLD_BYTES / moved_bytes))))]
    return sets * math.ceil(4 / len(sets))


def race(
    rivals: Mapping[str, Sequence[Callable[[], object]]], warm_rounds: int = 10, rounds: int = 31
) -> dict[str, float]:
    """Capture each rival's calls as one CUDA graph; return its median microseconds per call."""
    graphs, stream = {}, torch.cuda.Stream()
    torch.cuda.synchronize()
    for name, calls in rivals.items():
        graphs[name] = graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            for call in calls:
                call()
            graph.capture_end()
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(warm_rounds + rounds):
        for name in random.sample(list(graphs), len(graphs)):
            samples[name].append(_replay_us(graphs[name]) / len(rivals[name]))
    return {name: statistics.median(times[warm_rounds:]) for name, times in samples.items()}


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # untimed: the GPU is still busy with it when the timed one is queued
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3
