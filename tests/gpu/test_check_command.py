"""`cutegen check` on the GPU: it passes, and it reports kernels that the test breaks."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT

from cutegen.emitters import catalog

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800, method="thread")]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Run the command of the package in `root`. It gives the result and the recorded verdicts."""
    monkeypatch.setenv("CUTEGEN_CHECK_FILE", str(record := tmp_path / "check.json"))

    def run(*words, root=ROOT):
        command = [sys.executable, "-m", "cutegen", "check", *words]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        (targets,) = json.loads(record.read_text())["cards"].values()
        (entries,) = targets.values()
        return done, {name: entry["passed"] for name, entry in entries.items()}

    return run


def test_every_schedule_passes(check, target):
    done, passed = check("--arch", target.name)
    assert done.returncode == 0
    assert all(passed.values())
    assert passed.keys() >= {x.schedule_name for x in catalog.catalog(target) if not x.opt_in}
    for name in passed:  # a row has an error, its bound and a time
        assert re.search(
            rf"`{name}`.* passed.* \| \d\.\de[-+]\d+ \| [\d.]+ \| [\d.]+ \|", done.stdout
        )


# For each op: its template, a piece of it, what replaces the piece, and the report's words.
BREAKAGES = {
    "quantize_fp8": (
        "quantize/blockwise.cu.j2",
        "divisor.divide(values[pass][i]);",
        "divisor.divide(values[pass][i]) * (row == 20 && across == 1 ? -1 : 1);",
        r"wrong result: a row's error is",
    ),
    "decode": (
        "attention/decode.cu.j2",
        "shared.stages.release(state);",
        "",
        r".*\n(.*\n){0,3}.*a barrier wait timed out.*stages\.",
    ),
    "append_latent": (
        "latent/append.cu.j2",
        "const int offset =",
        "if (slot == 5) __trap();\n  const int offset =",
        r".*CUDA error",
    ),
    "append_index_keys": (
        "indexer/append.cu.j2",
        "pdl_wait();",
        "while (blockIdx.x + threadIdx.x == 0) __nanosleep(1000);\n  pdl_wait();",
        r"hang: no answer within 20 s",
    ),
}


@pytest.mark.own_target
def test_broken_kernels_are_reported_and_the_others_go_on(check, target, tmp_path):
    words = [f"{op}/*" for op in (*BREAKAGES, "gather_latent", "rope_index_queries")]
    done, before = check(*words)
    assert done.returncode == 0
    assert all(before.values())

    shutil.copytree(ROOT / "cutegen", tmp_path / "cutegen")
    for template, old, new, _ in BREAKAGES.values():
        path = tmp_path / "cutegen/templates" / template
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    done, after = check(*words, "--timeout", "20", root=tmp_path)
    assert done.returncode == 1
    assert {name.partition("/")[0] for name in before if not after[name]} == set(BREAKAGES)
    for op, (*_, said) in BREAKAGES.items():
        assert re.search(rf"debug build, \w+ call, on {op}_.*\n{said}", done.stdout), op
    assert re.search(r"`rope_index_queries/queries` .* passed", done.stdout)
