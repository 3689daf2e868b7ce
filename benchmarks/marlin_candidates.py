"""Timing every plausible launch of the `moe` layers' two GEMMs, beside the cost model's score.

    python -m benchmarks.marlin_candidates FILE
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks import moe, timing
from cutegen.archs import SM90
from cutegen.emitters.choice import Choice, Machine
from cutegen.emitters.marlin import choose, variants
from cutegen.emitters.marlin.variants import Use
from cutegen.ops import _marlin_steps as steps
from cutegen.ops.marlin import parts_of

TOKENS = (1, 4, 16, 48, 128, 384, 1024, 3000, 8192)
GATED = Use(activation="silu", gated=True)


def _routing(ids: Tensor, experts: int, block_rows: int) -> steps.Routing:
    if block_rows:
        return steps.align(ids, None, experts, block_rows)
    return steps.Routing("direct", {"topk_ids": ids}, ids.numel(), ids.shape[1], spread=experts)


def _launches(problem: choose.MarlinProblem) -> Iterator[tuple[int, Choice]]:
    sizes = {0, *(layout.widths[-1] for layout in variants.menu_of(SM90).layouts)}
    machine = Machine(SM90, SM90.sm_count)
    found = [
        (size, choice)
        for size in sorted(sizes)
        for choice in choose.ranked(choose.routed(problem, size, problem.experts), machine)
        if size in (0, getattr(choice.spec, "tile_m", 0))
    ]
    best = min(choice.score for _, choice in found)
    return (each for each in found if each[1].score < 1.8 * best)


def time_half(model: moe.Model, tokens: int, half: str) -> dict[str, list[float]]:
    """By launch: the measured microseconds, and the score."""
    packed = moe.layer_of(model, "int4")[1]
    weight = steps.Weight(*parts_of(packed._up if half == "up" else packed._down))
    use, rows = GATED if half == "up" else Use(), tokens * model.top_k
    problem = steps.problem_of(weight, torch.bfloat16, rows, model.experts, use)
    x = torch.randn(tokens if half == "up" else rows, problem.k, device="cuda").bfloat16()
    out = x.new_empty(rows, problem.n // (1 + use.gated))

    def routes() -> Tensor:
        return torch.randn(tokens, model.experts, device="cuda").topk(model.top_k)[1].int()

    def launch(choice: Choice, routing: steps.Routing) -> None:
        routing = routing if half == "up" else routing._replace(fan_out=1)
        with mock.patch.object(steps, "choose", lambda *_: choice):
            steps._PLANS._plans.clear()
            steps.multiply(x, weight, routing, out, use)

    streamed = problem.active_experts * weight.blocks[0].nbytes
    sets, rivals, scores = timing.rotation(routes(), routes, max(streamed, 16e6)), {}, {}
    for size, choice in _launches(problem):
        name = f"block={size} {choice}"
        rivals[name] = [partial(launch, choice, _routing(ids, model.experts, size)) for ids in sets]
        rivals[name][0]()
        scores[name] = choice.score
    times = timing.race(rivals, warm_rounds=1, rounds=3)
    return {name: [round(us, 2), round(scores[name], 2)] for name, us in times.items()}


if __name__ == "__main__":
    results = {
        f"{name},{tokens},{half}": time_half(model, tokens, half)
        for name, model in moe.MODELS.items()
        for tokens in TOKENS
        for half in ("up", "down")
    }
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1))
