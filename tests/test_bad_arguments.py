"""No argument, config value, environment variable or closed stream ends in a traceback."""

import json
import os
import random
import subprocess
import sys

import pytest
import typer
from checkout import ROOT

from cutegen import CompileError
from cutegen.cli import app, shared
from cutegen.jit import build
from cutegen.model import attention, expert_math, feed_forward, layer_types

CONFIG = ROOT / "examples/configs/qwen3-30b-a3b-int4.json"
COMMANDS = typer.main.get_command(app).commands
PLACES = [
    "x" * 300, "y/" * 3000, "a\0b", "\udcff", "\ud800", "file", "file/below", "folder", "loop",
    "loop/below", "dangling", "~no-such-user/x", "", "é ✓", "/dev/null", "/dev/zero",
]  # fmt: skip
NUMBERS = ["0", "-1", "1", "3", "4096", str(2**31 - 16), str(2**63), "9" * 400, "9" * 5000, "1e9"]
WORDS = [
    "²", "[", "[z-a]", "%s{}", "a\nb", "fp32", "int4g" + "9" * 5000, "nvfp4channel", "fp8g1zint",
    "int4g1", "8x16", "0x0", "x", f"{2**31 - 16}x{2**31 - 16}", "1x" + "9" * 5000, "1,,2",
]  # fmt: skip
STARTS = {
    "list": [["--model", CONFIG, "--format", "int4"], ["--gemm", "64x64"], ["moe_align*"]],
    "explain": [["gemm"], ["marlin"], ["attention"], ["decode"], ["sparse"], ["indexer"], []],
    "generate": [["moe_align_sm90"]],
    "build": [["moe_align_sm90"], ["--rebuild"], ["--add", "moe_align_sm90"]],
    "tune": [["--gemm", "64x64", "--out", "tuning.json"]],
    "check": [[], ["attention/*"]],
    "doctor": [[]],
}


@pytest.fixture(autouse=True)
def awkward_folder(tmp_path, monkeypatch):
    """A working directory with the odd places in it. Nothing is compiled or timed."""

    def stop(*_):
        raise CompileError("the arguments were accepted")

    monkeypatch.setattr(build, "compile_all", stop)
    monkeypatch.setattr(shared, "card", stop)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(b"\xff\x00")
    for name in ("manifest.json", "config.json", "moe_align_sm90.cu"):
        (tmp_path / "folder" / name).mkdir(parents=True)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("nowhere/at/all")


def assert_clean(cli, *words):
    """Any other exception than SystemExit escapes from `cli`."""
    status, said = cli(*words)
    assert status in (0, 1, 2)
    assert said or status == 0, words


@pytest.mark.parametrize("command", COMMANDS)
def test_a_seeded_sweep_of_bad_arguments(cli, command):
    draw, options = random.Random(command), COMMANDS[command].params
    assert_clean(cli, command, "--no-such-option")

    def spoiled(option):
        flag = option.opts[0]
        if getattr(option, "is_flag", False):
            return [flag]
        fitting = PLACES if flag in ("--out", "--model") else NUMBERS + WORDS
        value = draw.choice(fitting if draw.random() < 0.8 else PLACES + NUMBERS + WORDS)
        return [f"{flag}={value}"] if flag.startswith("-") else [value]

    for option in options * 12:
        extra = spoiled(draw.choice(options)) if draw.random() < 0.3 else []
        assert_clean(cli, command, *draw.choice(STARTS[command]), *spoiled(option), *extra)


@pytest.mark.parametrize("subject", ["gemm", "marlin", "attention", "decode"])
def test_explain_takes_the_largest_sizes(cli, subject):
    sizes = [f"--{name}={2**31 - 16}" for name in "mnk"]
    for arch in ("sm80", "sm90"):
        for more in (["--heads=4096", "--kv-heads=1"], ["--sm-count=1"], ["--sm-count=4096"]):
            assert_clean(cli, "explain", subject, "--arch", arch, *sizes, *more)


@pytest.mark.parametrize("place", PLACES, ids=lambda place: ascii(place[:16]))
def test_every_odd_place_as_a_path_or_in_the_environment(cli, monkeypatch, place):
    assert_clean(cli, "list", f"--model={place}")
    for command in ("generate", "build", "tune"):
        assert_clean(cli, command, *STARTS[command][0], f"--out={place}")
    if place not in ("a\0b", "\ud800"):  # which no environment can hold
        for variable in ("CUTEGEN_CACHE_DIR", "CUTEGEN_COMPILER", "CUTEGEN_TUNING_FILE"):
            with monkeypatch.context() as patch:
                patch.setenv(variable, place)
                assert_clean(cli, "doctor")
                assert_clean(cli, "list", "--gemm", "1x64x64")


def test_a_seeded_sweep_of_bad_config_values(cli, tmp_path):
    draw, config = random.Random(0), json.loads(CONFIG.read_text())
    read = attention.KEYS | expert_math.KEYS | feed_forward.KEYS | layer_types.KEYS
    values = [
        0, -1, 1, 3, 2**31 - 1, 10**400, 0.5, float("nan"), True, "", "\ud800\n", [], [[]],
        [0, "x"], {}, {"0": {"head_dim": []}}, None,
    ]  # fmt: skip
    keys = sorted({*read, *config, "per_layer_config"})
    for key in keys * 3:
        changes = {x: draw.choice(values) for x in (key, draw.choice(keys))[: draw.choice([1, 2])]}
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        assert_clean(cli, "list", "--model", tmp_path, "--tp", draw.choice([1, 2]))


@pytest.mark.parametrize("words", [["--version"], ["list"], ["--help"]], ids=" ".join)
@pytest.mark.parametrize("stream", ["closed pipe", "full disk"])
def test_output_that_cannot_be_written(words, stream):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "cutegen", *words],
            stdout=pipe if stream == "closed pipe" else full,
            stderr=subprocess.PIPE,
            text=True,
            cwd=ROOT,
        )
    expected = "" if stream == "closed pipe" else "cutegen: No space left on device\n"
    assert (done.returncode, done.stderr) == (1, expected)


def test_a_working_directory_that_is_gone(cli, tmp_path):
    (tmp_path / "gone").mkdir()
    os.chdir("gone")
    (tmp_path / "gone").rmdir()
    for command in ("generate", "build"):
        assert cli(command, "moe_align_sm90")[0] == 1
