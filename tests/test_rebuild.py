"""The command that a bundle's error suggests makes that bundle load again."""

import json
import shlex
import shutil

import pytest

import cutegen
from cutegen import BundleError
from cutegen.jit import build
from cutegen.jit import kernels as _kernels

NAMES = ["moe_align_sm90", "moe_sum_sm90_bf16_weighted"]
# Its attention and its norms have no kernel, so the model costs no compiling.
CONFIG = {"hidden_size": 65536, "num_attention_heads": 2, "intermediate_size": 512}


@pytest.fixture
def copy(cli, tmp_path, monkeypatch):
    """A bundle that two commands with relative paths built, and that was then moved."""
    monkeypatch.setattr(_kernels, "_bundled", {})
    (home := tmp_path / "home").mkdir()
    (home / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(home)
    assert cli("build", "--model", "config.json", "--tp", 2, "--out", "b", NAMES[0])[0] == 0
    assert cli("build", "--add", "--out", "b", NAMES[1])[0] == 0
    monkeypatch.chdir(tmp_path)
    return shutil.move(home / "b", tmp_path / "it's && moved")


def follow_the_advice(cli, folder):
    with pytest.raises(BundleError) as caught:
        cutegen.load(folder)
    status, said = cli(*shlex.split(str(caught.value).partition("build it with: ")[2])[1:])
    assert status == 0, said
    return said


def edit(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGES = {
    "cubin emptied": lambda folder: next(folder.glob("*.cubin")).write_bytes(b""),
    "bindings deleted": lambda folder: [path.unlink() for path in folder.glob("*.py")],
    "manifest deleted": lambda folder: (folder / "manifest.json").unlink(),
    "manifest emptied": lambda folder: (folder / "manifest.json").write_bytes(b""),
    "manifest zeroed": lambda folder: (folder / "manifest.json").write_bytes(bytes(99)),
    "manifest cut": lambda folder: (folder / "manifest.json").write_bytes(b'{\n "format": "cu'),
    "manifest nested": lambda folder: (folder / "manifest.json").write_bytes(b"[" * 100_000),
    "no keys": lambda folder: (folder / "manifest.json").write_bytes(b"{}"),
    "wrong types": lambda folder: edit(folder, kernels=[1], arch=None, command=7),
    "wrong format": lambda folder: edit(folder, format="?"),
    "other release": lambda folder: edit(folder, release="0.0.1"),
    "other release, no command": lambda folder: edit(folder, release="0.0.1", command="'"),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_moved_bundle_gets_its_own_kernels_back(cli, copy, tmp_path, damage):
    damage(copy)
    follow_the_advice(cli, copy)
    assert cutegen.load(copy) == NAMES
    assert not (tmp_path / "home/b").exists()


def test_another_release_chooses_afresh_by_the_recorded_commands(cli, copy):
    edit(copy, release="0.0.1", kernels={"moe_align_sm90_of_old": {}})
    said = follow_the_advice(cli, copy)
    assert "no kernel named moe_align_sm90_of_old" in said
    assert cutegen.load(copy) == NAMES


def test_another_release_does_without_a_config_that_is_gone(cli, copy, tmp_path):
    edit(copy, release="0.0.1")
    shutil.rmtree(tmp_path / "home")
    assert f"cannot read {tmp_path}/home/config.json" in follow_the_advice(cli, copy)
    assert cutegen.load(copy) == NAMES


def test_a_relative_of_a_target_keeps_its_chip(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(_kernels, "_bundled", {})
    assert cli("build", "--arch", "sm87", "--out", tmp_path, "moe_align_sm8?")[0] == 0
    edit(tmp_path, release="0.0.1")
    assert "is a bundle for sm87" in cli("build", "--rebuild", "--out", tmp_path)[1]
    follow_the_advice(cli, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert (manifest["arch"], manifest["release"]) == ("sm87", build.release())


def test_no_command_is_suggested_where_none_would_work(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my app"}')
    for place in (tmp_path, tmp_path / "manifest.json", tmp_path / ("x" * 300)):
        with pytest.raises(BundleError) as caught:
            cutegen.load(place)
        assert "cutegen build" not in str(caught.value)
