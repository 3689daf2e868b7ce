"""Join several runs of the benchmark into one file that has each case's median."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import cutegen
from benchmarks import command, report
from benchmarks.case import OURS
from benchmarks.report import Results


def join(runs: Sequence[Results]) -> Results:
    """Join repeated runs by their medians, and runs of different families side by side.

    The two releases of vLLM need different versions of torch, so only repeats must agree in it.
    """
    for key in ("gpu", "arch"):
        if any(run.get(key) != runs[0].get(key) for run in runs):
            raise ValueError(f"the runs differ in {key}")
    if len({run.get("versions", {}).get("cutegen") for run in runs}) > 1:
        raise ValueError("the runs differ in versions of cutegen")
    repeats: dict[frozenset[str], list[Results]] = {}
    for run in runs:
        repeats.setdefault(frozenset(_family(name) for name in run["cases"]), []).append(run)
    if sum(map(len, repeats)) != len(frozenset().union(*repeats)):
        raise ValueError("the runs differ in their cases or baselines, yet have a family in common")
    parts = [_join_repeats(each) for each in repeats.values()]
    joined = {key: value for part in parts for key, value in part.items()}
    for key in ("cases", "runs"):
        joined[key] = {name: value for part in parts for name, value in part[key].items()}
    if "versions" in joined:
        joined["versions"] = _all_versions([part["versions"] for part in parts])
    return joined


def _family(name: str) -> str:
    return name.rpartition("/")[0]


def _all_versions(parts: list[dict[str, str]]) -> dict[str, str]:
    return {
        package: " and ".join(dict.fromkeys(part[package] for part in parts if package in part))
        for each in parts
        for package in each
    }


def _join_repeats(runs: Sequence[Results]) -> Results:
    """Times compare only within a run, so a case comes whole from the run of its median ratio."""
    first = runs[0]
    if any(run.get("versions") != first.get("versions") for run in runs):
        raise ValueError("the runs differ in versions")
    if any(_contenders(run) != _contenders(first) for run in runs):
        raise ValueError("the runs differ in their cases or baselines")
    cases = {name: _middle([run["cases"][name] for run in runs]) for name in first["cases"]}
    means = [report.means(run) for run in runs]
    families = [family for family in means[0] if all(family in each for each in means)]
    ratios = {family: [round(each[family], 4) for each in means] for family in families}
    joined = first | {"cases": cases, "runs": ratios}
    for name in (name for name in first if name.startswith("overheads/")):
        joined[name] = {
            label: statistics.median_low(run[name][label] for run in runs if name in run)
            for label in first[name]
        }
    return joined


def _contenders(run: Results) -> dict[str, set[str]]:
    return {name: {*case["us"], *case["failed"]} for name, case in run["cases"].items()}


def _middle(cases: list[Results]) -> Results:
    """A failure in any run stands. Of two middle cases, the worse counts."""
    if failed := [case for case in cases if case["failed"]]:
        return failed[0]
    ranked = sorted(cases, key=lambda case: report.ratio(case) or -case["us"][OURS])
    return ranked[(len(ranked) - 1) // 2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.median", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="their results.json")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file")
    options = parser.parse_args()
    if options.out.resolve() in [run.resolve() for run in options.runs]:
        parser.error("--out is one of the runs")
    try:
        joined = join([report.read(run) for run in options.runs])
        command.write_json(options.out, joined)
    except (OSError, ValueError, cutegen.CutegenError) as error:
        parser.error(str(error))
    print(*report.summary(joined), sep="\n")


if __name__ == "__main__":
    main()
