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
    """Times compare only within a run, so a case comes whole from the run of its median ratio."""
    first = runs[0]
    for key in ("gpu", "arch", "versions"):
        if any(run.get(key) != first.get(key) for run in runs):
            raise ValueError(f"the runs differ in {key}")
    if any(_contenders(run) != _contenders(first) for run in runs):
        raise ValueError("the runs differ in their cases or peers")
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
