"""The tuning file, what follows it, and the search for tuned configs."""

import json
import re
import shutil
import warnings

import pytest
import stand_ins
import torch
from checkout import ROOT

import cutegen
from cutegen import TuningError, TuningWarning
from cutegen.archs import SM90
from cutegen.cli.options import Request
from cutegen.core.dtypes import DataType
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant
from cutegen.jit import build, kernels, tuning
from cutegen.model import layers
from cutegen.model.schemes import Scheme
from cutegen.tune import search, timing, workloads

STORED = ROOT / "tests/data/tuning-format-1.json"
PROBLEM = "blockwise_gemm m=16 n=256 k=512 out=bf16"
WINNER = "blockwise_gemm_sm90_persistent_128x256_slab128_4stage_bf16"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEN_TUNING_FILE", str(path := tmp_path / "tuning.json"))
    shutil.copy(STORED, path)
    return path


@pytest.fixture
def on_the_cpu(dry, monkeypatch):
    def normal(*shape, dtype=DataType.bf16):
        return torch.randn(shape).to(workloads.TORCH_DTYPES[dtype])

    monkeypatch.setattr(workloads, "_normal", normal)
    monkeypatch.setattr(timing, "_COLD_BYTES", 1)
    monkeypatch.setattr(build, "compile_all", lambda *arguments: None)
    return dry


def small_workloads():
    def experts(format):
        up, down = (layers.Weight(Scheme.named(format), *x) for x in ((256, 512), (512, 256)))
        return workloads.experts(layers.Experts(up, down, DataType.bf16, 8, 8, 2, "silu"))

    weights = [layers.Weight(Scheme.named(x), 256, 512) for x in ("fp8-block", "int4")]
    dense = [workloads.linear(layers.Linear(weight, DataType.bf16)) for weight in weights]
    return [*dense, experts("int4"), experts("fp8-block")]


def gemm(m=16):
    a, b = (torch.zeros(rows, 512).to(torch.float8_e4m3fn) for rows in (m, 256))
    cutegen.blockwise_gemm(a, torch.ones(m, 4), b, torch.ones(2, 4))


def test_format_1_opens_and_names_the_entries_whose_kernels_are_gone(on_the_cpu, file):
    with pytest.warns(TuningWarning, match="128.*skipped") as caught:
        for workload in small_workloads():
            workload(16).calls[0]()
    assert all("marlin" in str(warning.message) for warning in caught)
    assert WINNER in [spec.name for spec in on_the_cpu]
    assert file.read_bytes() == STORED.read_bytes()


def test_every_kind_of_entry_in_format_1_steers_its_op(on_the_cpu, file):
    text = file.read_text().replace("block_rows=128", "block_rows=144")
    text = text.replace("sorted_128x256", "sorted_144x256").replace("dense_128x", "dense_144x")
    file.write_text(re.sub('(dense_144x.*)"', r'\1 tile_rows=96"', text))
    entries = json.loads(file.read_text())["cards"][stand_ins.CARD]["sm90"]
    trials = [workload(16) for workload in small_workloads()]
    on_the_cpu.clear()
    with warnings.catch_warnings(action="error"):
        for trial in trials:
            trial.calls[0]()
    won = [x["choice"].split()[0] for x in entries.values() if "block_rows" not in x["choice"]]
    assert [spec.name for spec in on_the_cpu if "gemm" in spec.op] == won


def test_a_w4a8_key_keeps_the_words_of_format_1():
    variant = MarlinVariant(activation_dtype=DataType.e4m3)
    problem = MarlinProblem(16, 256, 512, DataType.bf16, Packing("int4", 128), variant)
    assert str(problem).endswith(" routing=dense tokens=e4m3")


def test_an_entry_holds_for_its_own_card_sizes_and_settings(dry, file):
    gemm(), gemm(17)
    for settings in ({"batch_invariant": True}, {"sm_count": 100}, {"arch": "sm80"}):
        with cutegen.configure(**settings):
            gemm()
    assert [spec.name == WINNER for spec in dry] == [True, False, False, False, False]
    assert tuning.current("another card", "sm90").labels == {}


def test_build_takes_the_tuned_configs_kernels(file):
    names = [
        {x.name for x in Request(gemm=[shape]).select()}
        for shape in ("256x512", "16x256x512", "17x256x512")
    ]
    assert [WINNER in each for each in names] == [True, True, False]


def test_an_entry_whose_kernel_is_gone_is_skipped_and_kept(dry, file):
    file.write_text(file.read_text().replace(WINNER, "a_kernel_of_old"))
    with pytest.warns(TuningWarning, match="a_kernel_of_old.*skipped"):
        gemm()
    assert len(dry) == 1
    content = json.loads(file.read_text()) | {"note": "mine"}
    file.write_text(json.dumps(content))
    tuning.store(file, stand_ins.CARD, "sm90", {"new": {"choice": "x"}})
    content["cards"][stand_ins.CARD]["sm90"]["new"] = {"choice": "x"}
    assert json.loads(file.read_text()) == content


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "line"),
        (lambda text: "[]", "it is not an object"),
        (lambda text: text.replace('version": 1', 'version": 2'), "this release reads 1"),
        (lambda text: text.replace('"choice"', '"chosen"'), f"{PROBLEM}'] names no choice"),
    ],
)
def test_a_damaged_file_is_reported_and_left_as_it_is(dry, file, python, damage, message):
    file.write_text(text := damage(file.read_text()))
    with pytest.warns(TuningWarning, match=f"{file}.*{re.escape(message)}"):
        gemm()
    with pytest.raises(TuningError, match=re.escape(message)):
        tuning.store(file, "card", "sm90", {})
    for command in ("tune", "list"):
        done = python("-m", "cutegen", command, "--gemm", "256x512")
        assert (done.returncode, message in done.stderr) == (1, True)
    assert file.read_text() == text


def test_processes_that_store_at_once_lose_nothing(tmp_path, python):
    script = (
        "import sys, pathlib; from cutegen.jit import tuning\n"
        "for i in range(20): tuning.store(pathlib.Path(sys.argv[1]), sys.argv[2], 'sm90', "
        "{str(i): {'choice': 'x'}})"
    )
    for process in [python("-c", script, tmp_path / "t", card, wait=False) for card in "abc"]:
        assert process.communicate(timeout=100)[1] == ""
    assert [len(x.labels) for x in tuning.of_cards(tmp_path / "t", "sm90").values()] == [20] * 3


@pytest.mark.parametrize(("gain", "place"), [(1.005, 0), (1.1, -1)])
def test_the_search_takes_the_fastest_unless_it_gains_only_noise(
    on_the_cpu, monkeypatch, gain, place
):
    raced = []

    def race(rivals, *rounds):
        raced.append(labels := list(rivals))
        return dict.fromkeys(labels, 40.0) | {labels[-1]: 40.0 / gain}

    monkeypatch.setattr(search, "_check", lambda *arguments: None)
    monkeypatch.setattr(timing, "race", race)
    found = [x for each in small_workloads() for x in search.tuned_configs_of(each(16), 3, SM90)]
    assert [entry["choice"] for _, entry in found] == [labels[place] for labels in raced]
    assert [len(labels) for labels in raced[:3]] == [3, 3, 3]
    assert len(found) == 7


def test_a_wrong_result_stops_the_search(on_the_cpu):
    """The stand-in's kernels write nothing."""
    with pytest.raises(TuningError, match=f"wrong result for {PROBLEM}"):
        next(search.tuned_configs_of(small_workloads()[0](16), 3, SM90))
    assert kernels.machine(0, cutegen._settings.Settings()).tuned_configs.labels == {}
