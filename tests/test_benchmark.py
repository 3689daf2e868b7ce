"""The benchmark's own arithmetic, and its refusal to time a wrong result."""

import json
import os
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkout import ROOT

from benchmarks import baselines, dsl, fp8_moe, held_out, limits, median, report
from benchmarks.__main__ import CASES, OTHER_CASES, check, plan, selected
from benchmarks.case import Trial
from cutegen import _settings


def case(ours, failed=(), **others):
    return {"us": {"cutegen": ours, **others}, "failed": list(failed), "tflops": 1, "gb_per_s": 1}


def test_ratios_are_against_the_best_baseline_and_skip_failed_cases(tmp_path):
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
    assert "failed: fast" in report.row(results, "gemm/c")
    pytest.importorskip("matplotlib")
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "tflops", "gb_per_s", "expected"),
    [("gemm/a", 747, 777, 0.5), ("gemm/a", 747, 2331, 0.75), ("held-out/grouped/a", 747, 0, 0.5),
     ("prefill/a", 403, 0, 0.5), ("prefill/a-fp8", 747, 0, 0.5), ("paged/prefill-fp8", 403, 0, 0.5),
     ("dense-int4/a", 403, 0, 0.5), ("dense-int4-int8/a", 747, 0, 0.5)],
)  # fmt: skip
def test_a_share_is_of_the_limit_that_binds(name, tflops, gb_per_s, expected):
    rates = {"tflops": tflops, "gb_per_s": gb_per_s}
    assert limits.share("NVIDIA H100 80GB HBM3", name, rates) == expected
    assert limits.share("another card", name, rates) is None


def test_held_out_cases_are_a_family_apart():
    cases = {"gemm/a": case(10, baseline=12), "held-out/gemm/a": case(10, baseline=11)}
    assert report.summary({"gpu": "a GPU", "cases": cases}) == [
        "gemm: ratio 1.200 over 1 cases; lowest 1.200 at a",
        "held-out/gemm: ratio 1.100 over 1 cases; lowest 1.100 at a",
        "held-out/gemm: -0.100 from the ratio of gemm",
    ]
    assert not set(selected([])) & set(OTHER_CASES)
    assert selected(["held-out/*", "dsl/*"]) == list(OTHER_CASES)
    assert Counter(name.split("/")[1] for name in selected(["held-out/*"])) == {
        "gemm": 12, "grouped": 6, "prefill": 3, "decode": 6, "moe": 3, "fp8-layer": 3,
        "latent": 6, "sparse": 8, "index": 5, "bf16-layer": 3, "gemm-sweep": 60,
    }  # fmt: skip
    assert (min(held_out.lengths(3)), max(held_out.lengths(200))) == (100, 8000)
    assert [sum(held_out.counts(tokens)) for tokens in held_out.TOKENS] == [56, 1600, 24000]


def test_a_dsl_case_times_one_call_in_both_languages():
    def make():
        calls = {"cutegen": lambda: _settings.current().language, "baseline": None}
        return Trial(calls, None, 0, 0, 0)

    languages = {who: call() for who, call in dsl.trial(make).calls.items()}
    assert languages == {"cutegen": "dsl", "cpp": "cpp"}
    names = [name.removeprefix("dsl/") for name in selected(["dsl/*"])]
    assert set(names) <= set(CASES)
    assert Counter(name.split("/")[0] for name in names) == {"gemm": 4, "prefill": 6, "moe": 3}


def test_every_pattern_must_match():
    with pytest.raises(ValueError, match="no case matches 'gem/"):
        selected(["moe/*", "gem/*"])


def test_a_run_times_the_families_whose_baselines_are_installed():
    older, notes = plan(["*"], "0.26")
    assert notes == [
        "Left out, because vLLM 0.36 is not installed: fp8-layer, bf16-layer, w4a8-layer, int4, "
        "w8a8, latent, sparse, index, held-out/fp8-layer, held-out/bf16-layer, held-out/latent, "
        "held-out/sparse, held-out/index"
    ]
    newer, (note,) = plan(["*"], "0.36")
    assert note.startswith("Left out, because vLLM 0.26 is not installed: gemm, grouped, ")
    assert sorted(older + newer) == sorted(selected(["*"]))
    assert plan([], None)[0] == selected([])
    assert plan(["gemm/m1-*", "int4/m1-*"], "0.26") == (
        selected(["gemm/m1-*", "int4/m1-*"]),
        ["Timed without vLLM's baselines, because vLLM 0.36 is not installed: int4"],
    )


@pytest.mark.parametrize(
    ("version", "release"), [(None, "0.26"), ("0.26.0", "0.26"), ("0.36.1", "0.36")]
)
def test_the_release_of_vllm_is_found_without_importing_it(python, tmp_path, version, release):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("raise SystemExit('imported')")
    if version:
        (tmp_path / "vllm/_version.py").write_text(f"__version__ = {version!r}")
    script = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from benchmarks import baselines; "
        "print(baselines.installed_release())"
    )
    assert python("-c", script).stdout == f"{release}\n"


def test_an_h100_borrows_only_the_triton_configs_that_it_lacks(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    for experts, card in ((8, "H200"), (8, "H100_80GB_HBM3"), (16, "H200")):
        (tmp_path / f"configs/E={experts},device_name=NVIDIA_{card},dtype=fp8.json").touch()
    module = SimpleNamespace(__file__=tmp_path / "fused_moe.py")
    monkeypatch.setattr(baselines, "vllm_module", lambda name: module)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(os, "environ", {})
    fp8_moe._lend_h200_configs.__wrapped__()
    lent = [file.name for file in Path(os.environ["VLLM_TUNED_CONFIG_FOLDER"]).iterdir()]
    assert lent == ["E=16,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8.json"]


def run_of(a, b, c):
    cases = {"gemm/a": a, "gemm/b": b, "alone/c": case(c)}
    return {"gpu": "a GPU", "cases": cases, "overheads/gemm": {"host us": c}}


RUNS = [
    run_of(case(10, baseline=40), case(10, baseline=10), 3),
    run_of(case(30, baseline=60), case(10, baseline=5), 1),
    run_of(case(20, baseline=20), case(10, baseline=90), 2),
]


def test_a_median_takes_each_case_whole_from_one_run():
    joined = median.join(RUNS)
    assert joined == run_of(case(30, baseline=60), case(10, baseline=10), 2) | {
        "runs": {"gemm": [2, 1, 3]}
    }
    assert "gemm: median 2.000 of the runs' 2.000, 1.000, 3.000" in report.summary(joined)
    assert median.join(RUNS[:2])["cases"]["gemm/b"] == case(10, baseline=5)
    failing = run_of(case(10, failed=["baseline"]), case(10, baseline=10), 3)
    assert median.join([*RUNS[1:], failing])["cases"]["gemm/a"]["failed"] == ["baseline"]


def test_runs_of_different_families_are_joined_side_by_side():
    older = [run | {"versions": {"cutegen": "1", "torch": "2.11"}} for run in RUNS]
    versions = {"cutegen": "1", "torch": "2.14", "vllm": "0.36.0"}
    newer = [
        {"gpu": "a GPU", "versions": versions, "cases": {"int4/a": case(10, baseline=us)}}
        for us in (8, 12, 9)
    ]
    joined = median.join([older[0], *newer, *older[1:]])
    assert joined["cases"] == median.join(RUNS)["cases"] | {"int4/a": case(10, baseline=9)}
    assert joined["runs"] == {"gemm": [2, 1, 3], "int4": [0.8, 1.2, 0.9]}
    assert joined["versions"] == versions | {"torch": "2.11 and 2.14"}
    assert joined["overheads/gemm"] == {"host us": 2}
    with pytest.raises(ValueError, match="differ in versions of cutegen"):
        median.join([*older, newer[0] | {"versions": {"cutegen": "2"}}])
    with pytest.raises(ValueError, match="have a family in common"):
        median.join([*older, newer[0] | {"cases": {"gemm/z": case(1), "int4/a": case(1)}}])


@pytest.mark.parametrize(
    ("other", "message"),
    [(json.dumps(RUNS[1] | {"gpu": "another"}), "differ in gpu"),
     (json.dumps(run_of(case(1), case(1), 1)), "differ in their cases or baselines"),
     ("[]", "other.json does not hold"), ("{", "other.json is not JSON")],
)  # fmt: skip
def test_unlike_runs_are_not_joined(tmp_path, other, message):
    first, second, out = (tmp_path / f"{name}.json" for name in ("first", "other", "out"))
    first.write_text(json.dumps(RUNS[0]))
    second.write_text(other)
    command = [sys.executable, "-m", "benchmarks.median", first, second, "--out", out]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, out.exists()) == (2, False)
    assert message in done.stderr


@pytest.mark.parametrize(
    "line",
    ["", ".choices", ".serving", ".bundles start out", ".gemm_candidates time out",
     ".marlin_candidates time out"],
)  # fmt: skip
def test_a_command_says_that_it_needs_a_gpu(python, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    done = python("-m", *f"benchmarks{line}".split(), CUDA_VISIBLE_DEVICES="")
    assert done.stderr == "the benchmark needs a GPU, and torch sees no CUDA device\n"
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])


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
        ("int4/", 12),
        ("w8a8/", 16),
        ("index/", 7),
        ("latent/", 16),
        ("sparse/", 15),
        ("wide/", 2),
    ):
        assert sum(name.startswith(family) for name in CASES) == count
    assert "gemm/m4096-n7168-k16384" in CASES


def test_the_docs_give_the_committed_runs_figures():
    runs = [report.read(ROOT / "docs" / name) for name in ("results.json", "results-h200.json")]
    page, readme = ((ROOT / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    named = [name for run in runs for name in run["cases"]]
    assert sorted(named) == sorted([*CASES, *OTHER_CASES])
    for results in runs:
        for name, measured in results["cases"].items():
            assert not measured["failed"], name
            assert not report.best_baseline(measured) or report.row(results, name) in page
        for family, ratios in report.families(results).items():
            mean, share = (
                statistics.geometric_mean(ratios.values()),
                report.shares(results).get(family),
            )
            headline = f"| {mean:.2f} | {min(ratios.values()):.2f} |"
            assert f"{headline} {f'{share:.0%}' if share else '-'} |" in page
            assert headline in readme or family.startswith(("held-out/", "dsl/"))


def test_the_docs_give_the_sm80_runs_figures():
    results = json.loads((ROOT / "docs/results-sm80.json").read_text())
    families, page = report.families(results), (ROOT / "docs/benchmarks.md").read_text()
    assert (results["arch"], [len(x) for x in families.values()]) == ("sm80", [14, 6, 15])
    for ratios in (family.values() for family in families.values()):
        assert f"| {statistics.geometric_mean(ratios):.2f} | {min(ratios):.3f} |" in page
