"""The benchmark's own arithmetic, and its refusal to time a wrong result."""

import json
import statistics

import pytest
import torch
from checkout import ROOT

from benchmarks import report
from benchmarks.__main__ import CASES, check
from benchmarks.case import Trial


def case(ours, failed=(), **peers):
    return {"us": {"cutegen": ours, **peers}, "failed": list(failed), "tflops": 1, "gb_per_s": 1}


def test_ratios_are_against_the_best_peer_and_skip_failed_cases(tmp_path):
    cases = {
        "gemm/a": case(10, slow=90, fast=40),
        "gemm/b": case(10, fast=2.5),
        "gemm/c": case(10, failed=["fast"], slow=90),
        "gemm/d": case(10),
        "prefill/e-fp8": case(10, weak=90),
        "paged/f": case(10, **{"cutegen-apart": 8}),
    }
    results = {"gpu": "a GPU", "cases": cases}
    assert report.summary(results) == [
        "gemm: ratio 1.000 over 2 cases; lowest 0.250 at b",
        "paged/f: 1.250 times the time of apart",
    ]
    assert "failed: fast" in report.row("gemm/c", cases["gemm/c"])
    pytest.importorskip("matplotlib")
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_or_unwritten_result_is_not_timed():
    out = torch.empty(4)
    calls = {"right": lambda: out.fill_(1), "idle": lambda: out, "wrong": lambda: out.fill_(1.1)}
    errors, failed = check("case", Trial(calls, lambda: torch.ones(4), 0.01, 1, 1))
    assert (errors, list(failed)) == ({"right": 0}, ["idle", "wrong"])


def test_padding_is_left_out_of_a_result():
    padded, used = torch.tensor([[[1.0], [torch.nan]]]), torch.tensor([True, False])
    trial = Trial({"one": padded.clone}, lambda: torch.ones(1, 1), 0.01, 1, 1, used_rows=used)
    assert check("case", trial) == ({"one": 0}, {})


def test_the_families_have_all_their_cases():
    for family, count in (
        ("gemm/", 20),
        ("moe/", 15),
        ("prefill/", 15),
        ("decode/", 12),
        ("grouped/", 8),
        ("fp8-layer/", 15),
    ):
        assert sum(name.startswith(family) for name in CASES) == count
    assert "gemm/m4096-n7168-k16384" in CASES


def test_the_docs_give_the_committed_runs_figures():
    results = json.loads((ROOT / "docs/results.json").read_text())
    page, readme = ((ROOT / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    assert list(results["cases"]) == list(CASES)
    for name, measured in results["cases"].items():
        assert not measured["failed"], name
        assert not report.best_peer(measured) or report.row(name, measured) in page
    for ratios in report.families(results).values():
        headline = (
            f"| {statistics.geometric_mean(ratios.values()):.2f} | {min(ratios.values()):.2f} |"
        )
        assert headline in page
        assert headline in readme


def test_the_docs_give_the_sm80_runs_figures():
    results = json.loads((ROOT / "docs/results-sm80.json").read_text())
    families, page = report.families(results), (ROOT / "docs/benchmarks.md").read_text()
    assert (results["arch"], [len(x) for x in families.values()]) == ("sm80", [14, 6, 15])
    for ratios in (family.values() for family in families.values()):
        assert f"| {statistics.geometric_mean(ratios):.2f} | {min(ratios):.3f} |" in page
