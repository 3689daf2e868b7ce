"""A run's results as ratios, a table and a chart. `python -m benchmarks.report RESULTS.json`"""

import json
import statistics
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks.case import OURS

Results = dict[str, Any]


def best_peer(case: Results) -> str | None:
    """A name that starts with ours is a yardstick: the same work, done by other calls of ours."""
    peers = (name for name in case["us"] if not name.startswith(OURS))
    return min(peers, key=case["us"].get, default=None)


def ratio(case: Results) -> float | None:
    """The best peer's time over ours. A case in which anything failed does not count."""
    peer = best_peer(case)
    return None if peer is None or case["failed"] else case["us"][peer] / case["us"][OURS]


def families(results: Results) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name, case in results["cases"].items():
        # FP8 prefill's peer is weak, so its ratio would flatter the family's.
        if (value := ratio(case)) is not None and not fnmatchcase(name, "prefill/*-fp8"):
            family, _, label = name.partition("/")
            found.setdefault(family, {})[label] = value
    return found


def summary(results: Results) -> list[str]:
    return _ratio_lines(results) + _format_lines(results) + _paged_lines(results)


def _paged_lines(results: Results) -> list[str]:
    """How the paged cases compare with other calls of ours."""
    times, lines = {name: case["us"] for name, case in results["cases"].items()}, []
    for name, us in times.items():
        yardsticks = {who.partition("-")[2]: us[who] for who in us if who.startswith(f"{OURS}-")}
        twin = name.replace("paged/drafts4", "decode/h32kv8")
        if twin != name and OURS in times.get(twin, ()):
            yardsticks["one token"] = times[twin][OURS]
        for label, other in yardsticks.items() if OURS in us else ():
            lines.append(f"{name}: {us[OURS] / other:.3f} times the time of {label}")
    return lines


def _format_lines(results: Results) -> list[str]:
    """How the FP4 layers compare with the int4 layers of the same shapes."""
    times = {
        name: case["us"][OURS] for name, case in results["cases"].items() if OURS in case["us"]
    }
    lines = []
    for family in ("moe-mxfp4", "moe-nvfp4"):
        twins = {name: name.replace(family, "moe") for name in times if name.startswith(family)}
        shares = [times[name] / times[twin] for name, twin in twins.items() if twin in times]
        if shares:
            lines.append(f"{family}: {min(shares):.2f} to {max(shares):.2f} times int4's time")
    return lines


def _ratio_lines(results: Results) -> list[str]:
    return [
        f"{family}: ratio {statistics.geometric_mean(ratios.values()):.3f} over {len(ratios)} "
        f"cases; lowest {min(ratios.values()):.3f} at {min(ratios, key=ratios.__getitem__)}"
        for family, ratios in families(results).items()
    ]


def row(name: str, case: Results) -> str:
    peer, value = best_peer(case), ratio(case)
    ours = (
        [f"{case['us'][OURS]:.1f}", case["tflops"], case["gb_per_s"]]
        if OURS in case["us"]
        else "---"
    )
    theirs = [peer, f"{case['us'][peer]:.1f}"] if peer else "--"
    verdict = (
        f"{value:.2f}"
        if value
        else f"failed: {', '.join(case['failed'])}"
        if case["failed"]
        else "-"
    )
    return "| " + " | ".join(map(str, [f"`{name}`", *ours, *theirs, verdict])) + " |"


HEADER = "| Case | µs | TFLOPS | GB/s | Best peer | Its µs | Ratio |\n|---|--:|--:|--:|---|--:|--:|"


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = families(results)
    across, height = min(len(groups), 3), 1 + 0.2 * max(map(len, groups.values()))
    down = -(-len(groups) // across)
    figure = Figure(figsize=(5.5 * across, height * down), layout="constrained")
    for number, (family, ratios) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(down, across, number)
        values = list(ratios.values())
        colours = ["#2a7f62" if value >= 1 else "#c2503a" for value in values]
        bars = axes.barh(list(ratios), [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlim(min(*values, 1) - 0.12, max(*values, 1) * 1.1)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.set_title(f"{family}: {statistics.geometric_mean(values):.2f} times the best peer")
        axes.set_xlabel(f"best peer's time / cutegen's, {results['gpu']}", fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    loaded = json.loads(source.read_text())
    print(HEADER, *(row(*item) for item in loaded["cases"].items()), *summary(loaded), sep="\n")
    chart(loaded, source.with_suffix(".png"))
