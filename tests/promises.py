"""Checks of what every op promises that do not depend on the op."""

import gc
from concurrent.futures import ThreadPoolExecutor

import torch
from operands import E4M3, same_bits
from torch.utils._python_dispatch import TorchDispatchMode


class _Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "cutegen":
            self.calls.append((op, arguments))
        return op(*arguments, **options or {})


def reset_peak_memory():
    """Free earlier tests' garbage first, which would otherwise count towards the peak."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()


def kernels_launched(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def assert_traceable(model, *inputs, ops):
    """The model calls so many of our ops. Each passes opcheck, and it compiles as one graph."""
    torch.compiler.reset()
    with _Record() as record:
        expected = model(*inputs).clone()
    assert len(record.calls) == ops
    for op, arguments in record.calls:
        arguments = [
            x.view(torch.uint8) if getattr(x, "dtype", None) == E4M3 else x for x in arguments
        ]
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
    assert same_bits(model(*inputs), expected)
    assert same_bits(torch.compile(model, fullgraph=True)(*inputs), expected)


def assert_overlapping_runs_agree(call, graphs):
    """Runs it on two streams at once, eagerly or as two graphs."""
    expected, wrong = call(), torch.zeros(2, device="cuda")

    def step(index):
        result = call()
        wrong[index] += (result != expected).sum()
        result.zero_()  # the next result takes its place

    steps = [lambda: step(0), lambda: step(1)]
    for index in range(2 * graphs):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step(index)
        steps[index] = graph.replay
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for _ in range(100):
        for stream, run in zip(streams, steps, strict=True):
            with torch.cuda.stream(stream):
                run()
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0]


def assert_threads_may_share_a_stream(call):
    """Their launches alternate in it, and are all queued before the first runs."""
    expected = call()
    torch.cuda._sleep(200_000_000)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: call(), range(200)))
    assert sum(not same_bits(result, expected) for result in results) == 0
