"""The parts of the vLLM benchmark that need neither a GPU nor vLLM."""

import json

from checkout import ROOT

from benchmarks import vllm_report, vllm_steps


def run(weight_gib, **ms):
    workloads = {name: {"ms": each, "gpu_ms": each, "launches": 10} for name, each in ms.items()}
    return {"weight_bytes": weight_gib << 30, "workloads": workloads}


def test_engines_start_together_only_if_they_fit():
    assert vllm_steps.waves([51, 51, 38, 38], 79) == [[0], [1], [2, 3]]
    assert vllm_steps.waves([38, 38], 0) == [[0], [1]]


def test_the_summary_compares_models_that_have_both_sides():
    runs = {
        "fp8/stock": run(50, decode=8, prefill=100),
        "fp8/cutegen": run(51, decode=2, prefill=100),
        "int4/stock": run(16, decode=1, prefill=1),
    }
    *_, weights, mean = vllm_report.summary(runs)
    assert "+2.0%" in weights
    assert mean == "tuned-on models: geometric mean of 2 ratios: 2.000; lowest: 1.000"


def test_the_held_out_model_and_batch_1_have_means_of_their_own():
    runs = {
        "fp8/stock": run(50, **{"decode-b1": 9, "prefill-8k": 1}),
        "fp8/cutegen": run(50, **{"decode-b1": 1, "prefill-8k": 1}),
        "llama-fp8/stock": run(8, **{"decode-b1": 5}),
        "llama-fp8/cutegen": run(8, **{"decode-b1": 1}),
    }
    assert [line.split(": ")[::2] for line in list(vllm_report.summary(runs))[-3:]] == [
        ["tuned-on models", "3.000; lowest"],
        ["at batch 1", "9.000; lowest"],
        ["held out", "5.000; lowest"],
    ]


def test_the_docs_give_the_committed_runs_figures():
    runs = json.loads((ROOT / "docs/results-vllm.json").read_text())["runs"]
    page, readme = ((ROOT / name).read_text() for name in ("docs/benchmarks.md", "README.md"))
    rows = [row for pair in vllm_report.pairs(runs) for row in vllm_report.rows(*pair)]
    assert len(rows) >= 20 and [row for row in rows if row not in page] == []
    for line in list(vllm_report.summary(runs))[-3:]:
        mean = f"{float(line.split(': ')[2].split(';')[0]):.2f}"
        assert mean in page and mean in readme
