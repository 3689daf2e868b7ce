"""Keeping Marlin's cost model honest: `python -m benchmarks.marlin_candidates time|fit FILE`"""

from functools import partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks import fitting, moe
from cutegen import PackedWeight
from cutegen.archs import SM90
from cutegen.archs.marlin import MarlinCosts
from cutegen.emitters.choice import Choice, Machine
from cutegen.emitters.elements import DataType
from cutegen.emitters.marlin import choose, variants
from cutegen.emitters.marlin.problem import MarlinProblem, routed
from cutegen.emitters.marlin.variants import Use
from cutegen.ops import _marlin_steps as steps
from cutegen.ops import _routes, _steps
from cutegen.tune import timing

TOKENS = (1, 4, 16, 48, 128, 384, 1024, 3000, 8192)
MODELS = moe.MODELS | {"qwen3-235b": moe.Model(128, 8, 4096, 1536)}
USES = {"up": Use(activation="silu", gated=True), "down": Use()}


def _routing(ids: Tensor, experts: int, block_rows: int) -> _routes.Routing:
    if block_rows:
        return _routes.align(ids, None, experts, block_rows)
    return _routes.Routing(
        "direct", {"topk_ids": ids.flatten()}, ids.numel(), ids.shape[1], spread=experts
    )


def _problem(name: str) -> tuple[moe.Model, int, str, MarlinProblem]:
    label, tokens, half = name.split(",")
    model = MODELS[label]
    n, k = (2 * model.inner, model.hidden) if half == "up" else (model.hidden, model.inner)
    sizes = int(tokens) * model.top_k, n, k
    problem = MarlinProblem(*sizes, DataType.bf16, variants.INT4, USES[half], model.experts)
    return model, int(tokens), half, problem


def _launches(problem: MarlinProblem, costs: MarlinCosts | None) -> dict[str, tuple[int, Choice]]:
    """Each kernel under direct routing, or with blocks as large as its tile."""
    sizes = {0, *(layout.widths[-1] for layout in SM90.marlin.layouts)}
    machine = Machine(SM90, SM90.sm_count)
    return {
        f"block={size} {choice}": (size, choice)
        for size in sorted(sizes)
        for choice in choose.ranked(routed(problem, size, problem.experts), machine, costs)
        if size in (0, getattr(choice.spec, "tile_m", 0))
    }


def scores(costs: MarlinCosts, name: str) -> dict[str, float]:
    return {label: c.score for label, (_, c) in _launches(_problem(name)[3], costs).items()}


def time_half(name: str) -> dict[str, float]:
    model, tokens, half, problem = _problem(name)
    packed, use, rows = moe.layer_of(model, "int4")[1], problem.use, problem.rows
    chosen = packed._up if half == "up" else packed._down
    assert isinstance(chosen, PackedWeight)
    weight = chosen._parts
    x = torch.randn(tokens if half == "up" else rows, problem.k, device="cuda").bfloat16()
    out = x.new_empty(rows, problem.n // (1 + use.gated))

    def routes() -> Tensor:
        return torch.randn(tokens, model.experts, device="cuda").topk(model.top_k)[1].int()

    def launch(choice: Choice, routing: _routes.Routing) -> None:
        routing = routing if half == "up" else routing._replace(fan_out=1)
        with mock.patch.object(steps, "choose", lambda *_: choice):
            _steps._PLANS._plans.clear()
            steps.multiply(x, weight, routing, out, use)

    streamed = problem.active_experts * weight.blocks[0].nbytes
    sets, rivals = timing.rotation(routes(), routes, max(streamed, 16e6)), {}
    launches = _launches(problem, None)
    best = min(choice.score for _, choice in launches.values())
    for label, (size, choice) in launches.items():
        if choice.score < 1.5 * best:
            routings = [_routing(ids, model.experts, size) for ids in sets]
            rivals[label] = [partial(launch, choice, routing) for routing in routings]
            rivals[label][0]()
    return timing.race(rivals, warm_rounds=1, rounds=3)


def time_all() -> fitting.Timings:
    names = (f"{model},{tokens},{half}" for model in MODELS for tokens in TOKENS for half in USES)
    return {name: time_half(name) for name in names}


def best(costs: MarlinCosts, name: str) -> str:
    found = scores(costs, name)
    return min(found, key=found.__getitem__)


if __name__ == "__main__":
    fitting.main(__doc__, fitting.Model(SM90.marlin.costs, scores, best), time_all)
