"""The parts of the vLLM plug-in that need no vLLM: its variable, its table and its imports."""

import ast
import importlib.metadata

import pytest
from checkout import ROOT

import cutegen
import cutegen.generator
import cutegen.vllm
from cutegen.vllm import LayerReport, _options, _report

SOURCES = sorted((ROOT / "cutegen/vllm").glob("*.py"))


def test_vllm_finds_the_entry_point():
    (found,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="cutegen")
    assert found.load() is cutegen.vllm.register


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_it_is_off_unless_asked_for_and_then_imports_nothing(value, python):
    script = (
        "import sys, cutegen.vllm as x; x.register(); print({'vllm', 'torch'} & {*sys.modules})"
    )
    assert python("-c", script, CUTEGEN_VLLM=value).stdout == "set()\n"


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ("all", ("attention", "linear", "moe", "fusion")),
        (" ALL\n", ("attention", "linear", "moe", "fusion")),
        ("moe,attention", ("attention", "moe")),
        ("linear, moe,", ("linear", "moe")),
    ],
)
def test_the_variable_is_read(value, parts, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", value)
    assert _options.parts() == parts


@pytest.mark.parametrize("value", ["1", "attn", "linear,mo", ",", "all;moe"])
def test_an_unknown_value_is_refused(value, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", value)
    with pytest.raises(cutegen.ArgumentError, match=f"'{value}'; it must be 'all', or a list"):
        cutegen.vllm.register()


@pytest.fixture
def installed(monkeypatch):
    """Give a function that sets the version of vLLM that seems to be installed."""
    real = importlib.metadata.version

    def install(release):
        def version(name):
            if name == "vllm" and release is None:
                raise importlib.metadata.PackageNotFoundError(name)
            return release if name == "vllm" else real(name)

        monkeypatch.setattr(importlib.metadata, "version", version)

    return install


@pytest.mark.parametrize("release", ["0.35.2", "0.37.0", "0.360.0", "1.0.36"])
def test_an_untested_release_is_refused(release, installed, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", "all")
    installed(release)
    with pytest.raises(cutegen.UnsupportedError, match=f"vLLM is {release}, .* only with 0.36.x"):
        cutegen.vllm.register()


@pytest.mark.parametrize(
    ("value", "release", "line"),
    [
        ("", None, "MISSING vLLM vLLM is not installed"),
        ("", "0.36.1+cu130", "ok vLLM 0.36.1+cu130; the plug-in is off until CUTEGEN_VLLM=all"),
        ("moe,linear", "0.36.0", "ok vLLM 0.36.0; the plug-in is on for linear, moe"),
        ("all", "0.37.0", "MISSING vLLM vLLM is 0.37.0"),
        ("every", "0.36.0", "MISSING vLLM CUTEGEN_VLLM is 'every'"),
    ],
)
def test_doctor_reports_on_it(value, release, line, installed, cli, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", value)
    installed(release)
    status, said = cli("doctor")
    assert line in " ".join(said.split())
    assert status == (bool(value) and line.startswith("MISSING"))


def test_doctor_sees_that_vllm_would_not_load_it(installed, cli, monkeypatch):
    monkeypatch.setenv("CUTEGEN_VLLM", "all")
    monkeypatch.setenv("VLLM_PLUGINS", "lora_filesystem_resolver")
    installed("0.36.0")
    status, said = cli("doctor")
    assert status == 1 and "VLLM_PLUGINS" in said


def test_the_table_joins_layers_that_differ_only_in_their_index():
    entries = [
        LayerReport(f"h.{i}.fc1", "linear", i != 3, "x" if i != 3 else "y") for i in range(6)
    ]
    rows = _report.table([*entries, LayerReport("head", "linear", False, "z")]).splitlines()
    assert rows[0] == "cutegen serves 5 of 7 layers:"
    assert [row.split() for row in rows[2:]] == [
        ["h.{0-2,4-5}.fc1", "linear", "cutegen", "x"],
        ["h.3.fc1", "linear", "vLLM", "y"],
        ["head", "linear", "vLLM", "z"],
    ]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_it_uses_only_public_names_of_cutegen_and_private_ones_of_vllm_in_one_file(path):
    public = {"cutegen": cutegen.__all__, "cutegen.generator": cutegen.generator.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert all(x.name in public or not x.name.startswith("cutegen") for x in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("cutegen.vllm"):
            names = {x.name for x in node.names}
            if node.module.startswith("cutegen"):
                assert names <= set(public[node.module])
            elif path.name != "_private.py":
                assert not any(x[0] == "_" for x in [*names, *node.module.split(".")])
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert node.attr in public.get(owner, [node.attr])
            if node.attr[0] == "_" and not node.attr.endswith("__") and path.name != "_private.py":
                assert owner == "self" or node.attr == "_asdict", f"{owner}.{node.attr}"
