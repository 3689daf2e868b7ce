"""The results of `benchmarks.vllm_steps` as ratios, a table and a chart."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import command, vllm_engine

Results = dict[str, Any]

SIDES = ("stock", "cutegen")
_GIB = 1 << 30
_HEADER = (
    "| Model | Workload | Stock, ms | cutegen, ms | Ratio | By GPU time | Stock's launches "
    "| cutegen's |\n|---|---|--:|--:|--:|--:|--:|--:|"
)


def pairs(runs: Results) -> Iterator[tuple[str, Results, Results]]:
    """Yield each model that has both sides, with stock's run and ours."""
    for model in vllm_engine.MODELS:
        stock, ours = (runs.get(f"{model}/{side}") for side in SIDES)
        if stock and ours:
            yield model, stock, ours


def ratios(stock: Results, ours: Results, clock: str = "ms") -> dict[str, float]:
    return {k: x[clock] / ours["workloads"][k][clock] for k, x in stock["workloads"].items()}


def rows(model: str, stock: Results, ours: Results) -> Iterator[str]:
    wall, busy = ratios(stock, ours), ratios(stock, ours, "gpu_ms")
    for name, theirs in stock["workloads"].items():
        mine = ours["workloads"][name]
        yield (
            f"| `{model}` | `{name}` | {theirs['ms']:.2f} | {mine['ms']:.2f} | {wall[name]:.2f} "
            f"| {busy[name]:.2f} | {theirs['launches']} | {mine['launches']} |"
        )


def summary(runs: Results) -> Iterator[str]:
    yield _HEADER
    groups: dict[str, list[float]] = {"tuned-on models": [], "at batch 1": [], "held out": []}
    for model, stock, ours in pairs(runs):
        yield from rows(model, stock, ours)
        held_out = vllm_engine.MODELS[model].held_out
        for name, ratio in ratios(stock, ours).items():
            groups["held out" if held_out else "tuned-on models"].append(ratio)
            if name == "decode-b1" and not held_out:
                groups["at batch 1"].append(ratio)
    for model, stock, ours in pairs(runs):
        before, after = stock["weight_bytes"] / _GIB, ours["weight_bytes"] / _GIB
        yield (
            f"{model} weights: {before:.2f} GiB with stock and {after:.2f} with cutegen, "
            f"{after / before - 1:+.1%} (at most +2%)"
        )
    for group, found in groups.items():
        if found:
            figures = f"{statistics.geometric_mean(found):.3f}; lowest: {min(found):.3f}"
            yield f"{group}: geometric mean of {len(found)} ratios: {figures}"


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    found = {model: ratios(stock, ours) for model, stock, ours in pairs(results["runs"])}
    axes = (figure := Figure(figsize=(11, 3), layout="constrained")).subplots()
    width = 0.8 / len(vllm_engine.WORKLOADS)
    for index, workload in enumerate(vllm_engine.WORKLOADS):
        places = [x - 0.4 + (index + 0.5) * width for x in range(len(found))]
        heights = [each[workload] for each in found.values()]
        axes.bar_label(axes.bar(places, heights, width, label=workload), fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(found)), [vllm_engine.MODELS[model].title for model in found])
    axes.set_ylabel("times as fast")
    axes.set_title(f"A step against stock vLLM {results['vllm']}, {results['gpu']}", fontsize=10)
    axes.margins(y=0.25)
    axes.legend(ncols=len(vllm_engine.WORKLOADS), loc="upper center", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the results; the chart is written beside them")
    file = parser.parse_args().file
    try:
        results = command.read_json(file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not isinstance(results, dict) or not {"gpu", "vllm", "runs"} <= results.keys():
        parser.error(f"{file} does not hold the results of benchmarks.vllm_steps")
    print(*summary(results["runs"]), sep="\n")
    chart(results, file.with_suffix(".png"))


if __name__ == "__main__":
    command.run(main)
