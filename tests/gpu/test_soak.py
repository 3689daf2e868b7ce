"""Many random calls of every op, from two threads that share two streams."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from random_calls import OPS, Call, Weights

import cutegen
from cutegen.runtime import counters

pytestmark = [pytest.mark.gpu, pytest.mark.own_target]
ROUNDS, SHAPES = 5, 2000  # every round has the same shapes, and its own values


def test_the_calls_cover_every_op():
    ops = {x for x in cutegen.ops.__all__ if x.islower()}
    assert {x for call in OPS for x in call.__name__.split("_and_")} == ops | {"runner"}


def memory():
    """What torch has on the GPU, our counters there, and the process's resident bytes."""
    torch.cuda.synchronize()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    slots = sum(map(len, counters._slots.values()))
    return torch.cuda.memory_allocated(), slots, pages * 4096


@pytest.mark.timeout(600, method="thread")
def test_ten_thousand_calls_give_no_wrong_result_and_no_growth():
    shared, streams = Weights(), [torch.cuda.Stream() for _ in range(2)]
    right = torch.zeros(ROUNDS * SHAPES, dtype=torch.bool, device="cuda")

    def run(number):
        draw = random.Random(number % SHAPES)
        # A stream gets its counters when a kernel first needs them there. The streams swap their
        # shapes in each round, so two rounds allocate them all.
        stream = streams[(number + number // SHAPES) % 2]
        with torch.cuda.stream(stream):
            result, expected, tolerance = draw.choice(OPS)(Call(shared, draw, number))
            error, size = ((x.float()).norm(dim=-1) for x in (result.float() - expected, expected))
            right[number] = (error <= tolerance * size).all()

    used = [memory()]
    with ThreadPoolExecutor(2) as threads:
        for first in range(0, len(right), SHAPES):
            list(threads.map(run, range(first, first + SHAPES)))
            used.append(memory())
    wrong = (~right).nonzero().flatten().tolist()
    assert [(x, random.Random(x % SHAPES).choice(OPS).__name__) for x in wrong] == []
    assert used[-1][:2] == used[2][:2]
    assert used[-1][2] - used[2][2] < 8 << 20
