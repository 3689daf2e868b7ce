"""Building, checking and choosing from bundles."""

import json
import os
import shutil
from functools import partial

import pytest

import cutegen
from cutegen import BundleError
from cutegen._errors import CompilerNotFoundError
from cutegen.archs import SM90
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters import catalog
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import Epilogue, GemmProblem
from cutegen.jit import build as _build
from cutegen.jit import kernels
from cutegen.runtime import compiler, driver

SPECS = catalog.samples(SM90)[2:4]
COMMAND = "cutegen build --arch sm90 --out somewhere"


def build(folder, specs=SPECS):
    _build.write_bundle(folder, specs, _build.compile_all(specs, SM90), SM90, COMMAND)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_bundled", {})
    monkeypatch.setattr(kernels, "_loaded", {})
    build(tmp_path / "bundle")
    return tmp_path / "bundle"


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_moved_bundle_loads(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["arch"]) == (1, "sm90")
    assert manifest["kernels"][SPECS[0].name]["shared_bytes"] == SPECS[0].shared.nbytes
    moved = shutil.move(folder, folder.with_name("else where"))
    assert cutegen.load(moved) == [spec.name for spec in SPECS]


@pytest.mark.parametrize("changes", [{"release": "0.0.1+abc"}, {"format_version": 2}])
def test_another_releases_bundle_is_refused_with_the_command_that_rebuilds_it(folder, changes):
    edit_manifest(folder, **changes)
    advice = f"rebuild it with: cutegen build --rebuild --arch sm90 --out {folder}$"
    with pytest.raises(BundleError, match=advice):
        cutegen.load(folder)


@pytest.mark.parametrize("pattern", ["quantize*.cubin", "quantize*.py", "manifest.json"])
@pytest.mark.parametrize("damage", ["truncate", "delete"])
def test_a_damaged_bundle_loads_nothing_and_can_be_rebuilt(folder, pattern, damage):
    (path,) = folder.glob(pattern)
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(BundleError, match=r"not a whole bundle.*cutegen build"):
        cutegen.load(folder)
    assert kernels._bundled == {}
    build(folder)
    assert len(cutegen.load(folder)) == 2


def test_an_interrupted_rebuild_leaves_the_old_bundle(folder, monkeypatch):
    others = catalog.samples(SM90)[4:5]
    binaries, replace = _build.compile_all(others, SM90), os.replace

    def fail_at_manifest(draft, path):
        if path.name == "manifest.json":
            raise OSError("No space left on device")
        replace(draft, path)

    monkeypatch.setattr(os, "replace", fail_at_manifest)
    with pytest.raises(cutegen.StorageError, match="No space left"):
        _build.write_bundle(folder, others, binaries, SM90, COMMAND)
    assert cutegen.load(folder) == [spec.name for spec in SPECS]


def test_a_rebuild_removes_its_old_kernels_and_nothing_else(folder):
    (folder / "notes.py").write_text("mine")
    build(folder, SPECS[:1])
    assert not list(folder.glob("quantize*"))
    assert (folder / "notes.py").read_text() == "mine"


def test_another_programs_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(BundleError, match="not a bundle's manifest"):
        build(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "my app"}'


@pytest.mark.parametrize("reason", ["switched off", "missing"])
def test_without_a_compiler_the_choice_keeps_to_what_is_loaded(
    folder, tmp_path, monkeypatch, reason
):
    def missing():
        raise CompilerNotFoundError("found no NVRTC library")

    monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(tmp_path / "empty"))
    if reason == "missing":
        monkeypatch.setattr(compiler, "find", missing)
    else:
        monkeypatch.setenv("CUTEGEN_NO_JIT", "1")
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, "H100", (9, 0), 114))
    monkeypatch.setattr(driver, "load", lambda cubin, name, *rest: name)
    cutegen.load(folder)

    def obtain(epilogue):
        problem = GemmProblem(4096, 7168, 2048, epilogue)
        return kernels._obtain(partial(choose, problem, Machine(SM90, 114)), 0)[0]

    assert obtain(Epilogue()).spec == SPECS[0]
    with pytest.raises(
        cutegen.CompileError, match=f"`cutegen build --add --arch sm90 --out {folder} "
    ) as caught:
        obtain(Epilogue(DataType.f16))
    named = str(caught.value).split("`")[1].split()[-1]
    assert catalog.named(named).out == DataType.f16
    assert not (tmp_path / "empty").exists()


@pytest.fixture
def on_the_gpu(monkeypatch):
    """Give the names of the kernels that a stand-in for an H100 has loaded."""
    loaded = []
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, "H100", (9, 0), 132))
    monkeypatch.setattr(driver, "load", lambda cubin, name, *rest: loaded.append(name))
    return loaded


@pytest.mark.parametrize("may_compile", [True, False])
def test_preload_takes_a_bundles_kernels_and_compiles_only_the_others(
    folder, on_the_gpu, tmp_path, monkeypatch, may_compile
):
    monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUTEGEN_NO_JIT", "" if may_compile else "1")
    cutegen.load(folder)
    names = [SPECS[0].name, "moe_align_sm90"]
    assert cutegen.generator.preload(names) == ([] if may_compile else names[1:])
    assert cutegen.generator.preload(names[:1]) == []
    assert on_the_gpu == (names if may_compile else names[:1])
    assert len(list(tmp_path.glob("cache/*.kernel"))) == may_compile


def test_preload_refuses_a_kernel_that_the_gpu_cannot_run(on_the_gpu, monkeypatch):
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, "A100", (8, 0), 108))
    with pytest.raises(cutegen.UnsupportedError, match="which A100 lacks"):
        cutegen.generator.preload(["moe_align_sm80", "moe_align_sm90"])
    assert on_the_gpu == []
