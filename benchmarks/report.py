"""A run's results as ratios, a table and a chart."""

import argparse
import statistics
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks import command, limits
from benchmarks.case import DSL, HELD_OUT, OURS
from cutegen._numbers import ceil_div

Results = dict[str, Any]


def read(file: Path) -> Results:
    results = command.read_json(file)
    if not isinstance(results, dict) or not {"gpu", "cases"} <= results.keys():
        raise ValueError(f"{file} does not hold the benchmark's results")
    return results


def best_baseline(case: Results) -> str | None:
    """A name that starts with ours is a yardstick: the same work, done by other calls of ours."""
    baselines = (name for name in case["us"] if not name.startswith(OURS))
    return min(baselines, key=case["us"].get, default=None)


def ratio(case: Results) -> float | None:
    """Return the best baseline's time over ours, or None if anything in the case failed."""
    baseline = best_baseline(case)
    return None if baseline is None or case["failed"] else case["us"][baseline] / case["us"][OURS]


def families(results: Results) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name, case in results["cases"].items():
        # FP8 prefill's baseline is weak, so its ratio would flatter the family's.
        if (value := ratio(case)) is not None and not fnmatchcase(name, "prefill/*-fp8"):
            family, _, label = name.rpartition("/")
            found.setdefault(family, {})[label] = value
    return found


def means(results: Results) -> dict[str, float]:
    return {name: statistics.geometric_mean(x.values()) for name, x in families(results).items()}


def shares(results: Results) -> dict[str, float]:
    """Each family's geometric mean share of the card's limit, over the cases in its ratio."""
    found = {}
    for family, ratios in families(results).items():
        each = [_share(results, f"{family}/{label}") or 0 for label in ratios]
        if all(each):
            found[family] = statistics.geometric_mean(each)
    return found


def _share(results: Results, name: str) -> float | None:
    return limits.share(results["gpu"], name, results["cases"][name])


def summary(results: Results) -> list[str]:
    parts = _ratio_lines, _run_lines, _held_out_lines, _format_lines, _paged_lines
    return [line for part in parts for line in part(results)]


def _run_lines(results: Results) -> list[str]:
    return [
        f"{family}: median {statistics.median(ratios):.3f} of the runs' "
        + ", ".join(f"{value:.3f}" for value in ratios)
        for family, ratios in results.get("runs", {}).items()
    ]


def _held_out_lines(results: Results) -> list[str]:
    found = means(results)
    return [
        f"{HELD_OUT}{family}: {found[HELD_OUT + family] - usual:+.3f} from the ratio of {family}"
        for family, usual in found.items()
        if HELD_OUT + family in found
    ]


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
    mean, share = means(results), shares(results)
    return [
        f"{family}: ratio {mean[family]:.3f} over {len(ratios)} cases; "
        f"lowest {min(ratios.values()):.3f} at {min(ratios, key=ratios.__getitem__)}"
        + (f"; {share[family]:.0%} of the limit" if family in share else "")
        for family, ratios in families(results).items()
    ]


def row(results: Results, name: str) -> str:
    case, share = results["cases"][name], _share(results, name)
    baseline, value = best_baseline(case), ratio(case)
    ours = (
        [f"{case['us'][OURS]:.1f}", case["tflops"], case["gb_per_s"]]
        if OURS in case["us"]
        else "---"
    )
    limit = f"{share:.0%}" if share else "-"
    theirs = [baseline, f"{case['us'][baseline]:.1f}"] if baseline else "--"
    verdict = (
        f"{value:.2f}"
        if value
        else f"failed: {', '.join(case['failed'])}"
        if case["failed"]
        else "-"
    )
    return "| " + " | ".join(map(str, [f"`{name}`", *ours, limit, *theirs, verdict])) + " |"


HEADER = (
    "| Case | µs | TFLOPS | GB/s | Of the limit | Best baseline | Its µs | Ratio |\n"
    "|---|--:|--:|--:|--:|---|--:|--:|"
)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    groups = families(results)
    groups = {k: x for k, x in groups.items() if not k.startswith((HELD_OUT, DSL))} or groups
    across, height = min(len(groups), 3), 1 + 0.2 * max(map(len, groups.values()))
    down = ceil_div(len(groups), across)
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
        axes.set_title(f"{family}: {statistics.geometric_mean(values):.2f} times the best baseline")
        axes.set_xlabel(f"best baseline's time / cutegen's, {results['gpu']}", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("file", type=Path, help="a run's results.json; the chart goes beside it")
    file = parser.parse_args().file
    try:
        results = read(file)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(HEADER, *(row(results, name) for name in results["cases"]), *summary(results), sep="\n")
    if families(results):
        chart(results, file.with_suffix(".png"))


if __name__ == "__main__":
    main()
