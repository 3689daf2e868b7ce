"""The command line, as a user runs it."""

import json
import shlex
import shutil

import pytest

import cutegen
from cutegen.archs import ARCHS, SM90
from cutegen.emitters import catalog
from cutegen.jit import kernels
from cutegen.runtime import cache


@pytest.fixture
def run(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernels, "_bundled", {})

    def command(line, status=0, **env):
        done = python("-m", "cutegen", *shlex.split(line), **env)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return command


def test_list(run):
    assert run("list").split() == [spec.name for spec in catalog.catalog(SM90)]
    assert 2 <= len(run("list --gemm 7168x2048").split()) <= 8
    (name,) = run("list --gemm 1x7168x2048 --out-dtype float16 --bias fp32").split()
    assert name.endswith("_fp16_fp32bias")
    assert run(f"list {name}").split() == [name]
    assert len(run("list --all 'quantize_fp8*'").split()) == 3 * 2 * 2 * 2 + 2 * 2 * 2 + 2


def test_a_models_listing_ends_with_what_it_lacks_on_standard_error(python, tmp_path):
    config = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
    for changes, line in (({}, "nothing"), ({"hybrid_override_pattern": "M*-"}, "Mamba")):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        done = python("-m", "cutegen", "list", "--arch", "all", "--model", tmp_path)
        assert done.stderr == f"Not covered: {line}\n"
        assert all(name.isidentifier() for name in done.stdout.splitlines())


def test_a_models_build_ends_with_what_it_lacks(run, python, tmp_path):
    config = {"hidden_size": 2048, "num_attention_heads": 2, "intermediate_size": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = python("-m", "cutegen", "build", "--model", ".", "--out", "b")
    assert done.stdout.splitlines()[-1] == "Not covered: attention with head dim 1024"
    assert cutegen.load("b") == ["rms_norm_sm90_bf16_2048columns"]


def test_a_tilde_means_the_same_to_build_and_to_load(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(cache.directory()))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for out, place in (("~/x", "home/x"), ("./~/y", "~/y"), ("~no-such-user", "~no-such-user")):
        printed = run(f"build moe_align_sm90 --out={out}").split("'")[1]
        assert (tmp_path / place / "manifest.json").exists()
        assert cutegen.load(out) == cutegen.load(printed) == ["moe_align_sm90"]


@pytest.mark.parametrize(
    "command", ["", "list", "explain", "generate", "build", "tune", "check", "doctor"]
)
def test_help_is_our_own(python, command):
    done = python("-c", "from cutegen.cli import main; main()", *command.split(), "--help")
    assert done.stdout.startswith(f"Usage: cutegen {command}")


def test_importing_leaves_a_programs_arguments_alone(python):
    done = python(
        "-c", "import cutegen, sys; cutegen.load; print(*sys.argv[1:])", "--help", "--d=1"
    )
    assert done.stdout == "--help --d=1\n"


def test_explain_shows_candidates_choice_warps_and_memory(run):
    text = run("explain gemm --m 1 --n 2112 --k 7168")
    rows = [line for line in text.splitlines() if " ctas=" in line and "Chosen" not in line]
    scores = [float(row[1:].split()[0]) for row in rows]
    assert len(scores) > 10
    assert scores == sorted(scores)
    (chosen,) = [row.split("  ")[-1] for row in rows if row[0] == "*"]
    assert f"Chosen: blockwise_gemm_sm90_{chosen}" in text
    assert all(word in text for word in ("tile_producer", "consumer", "inbox", "128 B swizzle"))
    assert "activation_producer" in run("explain marlin -m 16 -n 8192 -k 8192 --format nvfp4")
    assert "transposer" in run("explain attention --head-dim 256 --fp8")
    assert "Chosen: decode_sm90_bf16_d64" in run("explain decode --head-dim 64 --fp8")
    assert "largest" in run("explain quantize_fp8_sm90_128x128_bf16")


def test_explain_decode_counts_a_requests_tokens(run):
    one, three = (run(f"explain decode --m 4 --q-len {x}").split("Chosen: ") for x in (1, 3))
    assert "tokens=4" in one[0] and "_8row_" in one[1]
    assert "tokens=12" in three[0] and "_8row_" not in three[1]


def test_generate_writes_sources_bindings_and_headers(run, tmp_path):
    run("generate")
    folder = tmp_path / "build/generated/sm90"
    names = {spec.name for spec in catalog.catalog(SM90)}
    assert {p.stem for p in folder.glob("*.cu")} == {p.stem for p in folder.glob("*.py")} == names
    assert (folder / "cutegen/sync/pipeline.cuh").exists()


def test_generate_keeps_files_that_it_did_not_write(run, tmp_path):
    (tmp_path / "mine.cu").write_text("// mine")
    run("generate --sample --out .")
    assert (tmp_path / "mine.cu").exists()
    (tmp_path / "quantize_fp8_sm90_1x128_bf16.cu").write_text("// my version")
    assert "not written by cutegen" in run("generate --sample --out .", status=1)
    assert (tmp_path / "quantize_fp8_sm90_1x128_bf16.cu").read_text() == "// my version"


def test_build_reports_each_kernel_and_records_how_to_repeat_it(run, tmp_path):
    text = run("build --gemm 1x7168x2048 --out 'my bundle' 'quantize_fp8_sm90_1x128_bf1?'")
    manifest = json.loads((tmp_path / "my bundle/manifest.json").read_text())
    assert len(manifest["kernels"]) == 2
    assert "2/2" in text
    for name, kernel in manifest["kernels"].items():
        row = [name, str(kernel["registers"]), str(kernel["shared_bytes"]), "0"]
        assert row in [line.split() for line in text.splitlines()]
    run(manifest["command"].removeprefix("cutegen "))
    assert json.loads((tmp_path / "my bundle/manifest.json").read_text()) == manifest


def test_add_keeps_a_bundles_kernels_and_records_both_commands(run, tmp_path):
    run("build --out b moe_align_sm90")
    assert "is a bundle for sm90" in run("build --add --arch sm80 --out b moe_align_sm80", status=1)
    run("build --add --out b moe_sum_sm90_bf16_weighted")
    manifest = json.loads((tmp_path / "b/manifest.json").read_text())
    assert cutegen.load(tmp_path / "b") == ["moe_align_sm90", "moe_sum_sm90_bf16_weighted"]
    shutil.rmtree(tmp_path / "b")
    for command in manifest["command"].split(" && "):
        run(command.removeprefix("cutegen "))
    assert json.loads((tmp_path / "b/manifest.json").read_text()) == manifest


def test_all_gives_each_target_a_folder_and_the_patterns_that_it_has(run, tmp_path):
    assert run("list --arch all").split() == [
        spec.name for arch in ARCHS.values() for spec in catalog.catalog(arch)
    ]
    run("generate --arch all --sample")
    assert {path.name for path in (tmp_path / "build/generated").iterdir()} == set(ARCHS)
    run("build --arch all --out all moe_align_sm86 'moe_align_sm1?0'")
    for name in ("sm86", "sm100", "sm120"):
        manifest = json.loads((tmp_path / "all" / name / "manifest.json").read_text())
        assert (manifest["arch"], list(manifest["kernels"])) == (name, [f"moe_align_{name}"])
    assert len(list((tmp_path / "all").iterdir())) == 3
    run(manifest["command"].removeprefix("cutegen "))


@pytest.mark.parametrize("arch", ["sm86", "sm120"])
def test_explain_takes_any_target(run, arch):
    assert "least_blocks=" in run(f"explain gemm --arch {arch} --m 1")
    for subject in ("marlin", "attention", "decode"):
        assert f"_{arch}_" in run(f"explain {subject} --arch {arch}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate --arch sm75", "needs sm80 (Ampere) or later"),
        ("explain --arch all", "arch is 'all'"),
        ("build --arch all 'quantize*' 'convolution*'", "no kernel of any target matches"),
        ("build --arch hopper", "arch is 'hopper'"),
        ("build 'convolution*'", "no sm90 kernel matches"),
        ("build --gemm 7168", "NxK or MxNxK"),
        ("build --gemm 7170x2048", "n is 7170"),
        ("build --bias bf16", "needs --gemm"),
        ("build --tp 8", "--tp needs --model"),
        ("build --model nowhere.json", "cannot read nowhere.json"),
        ("build --add --out nowhere moe_align_sm90", "nowhere is not a whole bundle"),
        ("tune", "needs --model or --gemm"),
        ("tune --gemm 64x64 --tokens 1,two", "--tokens is '1,two'"),
        ("explain --out-dtype int8", "--out-dtype is int8"),
    ],
)
def test_bad_requests_get_one_line_and_write_nothing(run, tmp_path, line, message):
    (error,) = run(line, status=1).splitlines()
    assert message in error
    assert list(tmp_path.iterdir()) == []


def test_doctor_reports_every_part_and_what_to_do(run, tmp_path):
    lines = run("doctor", CUDA_VISIBLE_DEVICES="").splitlines()
    states = {line.split()[1]: line.split()[0] for line in lines[1:] if line[0] != " "}
    assert list(states) == [
        "driver",
        "GPU",
        "torch",
        "compiler",
        "headers",
        "cache",
        "native",
        "vLLM",
    ]
    assert [states[part] for part in ("GPU", "compiler", "cache")] == ["MISSING", "ok", "ok"]
    (tmp_path / "file").touch()
    text = run("doctor", status=1, CUTEGEN_CACHE_DIR=tmp_path / "file/cache", CUTEGEN_COMPILER="cc")
    assert "set CUTEGEN_CACHE_DIR to a writable folder" in text
    assert "must be nvrtc or nvcc" in text
