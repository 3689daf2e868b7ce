"""The disk cache under races, kills and damage."""

import dataclasses
import errno
import os
import shutil
import time

import filelock
import pytest
import toy
from checkout import ROOT

from cutegen import ArgumentError, CompileError, StorageError
from cutegen.runtime import cache, compiler, files, headers, parallel

GET = "import sys, toy; print(len(toy.get(sys.argv[1]).cubin))"


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Holds cache/, include/ and the log of compiles."""
    monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TOY_LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    toy.source(tmp_path / "include")
    return tmp_path


def compiles(place):
    return (place / "log").read_text().count("compile")


def stored(place):
    return [path for path in (place / "cache").iterdir() if path.suffix != ".lock"]


def test_sixteen_processes_compile_once(place, python):
    racers = [python("-c", GET, place / "include", wait=False, TOY_SECONDS=4) for _ in range(16)]
    outputs = {racer.communicate() for racer in racers}
    assert outputs == {(f"{len(toy.get(place / 'include').cubin)}\n", "")}
    assert compiles(place) == 1


def test_a_process_killed_while_compiling_leaves_nothing_in_the_way(place, python):
    victim = python("-c", GET, place / "include", wait=False, TOY_SECONDS=100)
    while not compiles(place) and victim.poll() is None:
        time.sleep(0.02)
    victim.kill()
    victim.communicate()
    assert stored(place) == []
    assert toy.get(place / "include").cubin.startswith(b"\x7fELF")
    assert compiles(place) == 2


def test_a_process_killed_while_writing_publishes_nothing(place, python):
    die = "import os; os.fsync = lambda _: os._exit(9); "
    assert python("-c", die + GET, place / "include").returncode == 9
    assert [path.suffix for path in stored(place)] == [".tmp"]
    toy.get(place / "include")
    assert [path.suffix for path in stored(place)] == [cache.SUFFIX]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-100], lambda b: b"", lambda b: b[:-1] + b"?", lambda b: bytes(len(b))],
    ids=["truncated", "empty", "changed", "zeroed"],
)
def test_a_damaged_entry_is_replaced(place, damage):
    good = toy.get(place / "include")
    (entry,) = stored(place)
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert toy.get(place / "include").cubin == good.cubin
    assert compiles(place) == 2


def test_a_full_disk_is_reported_and_then_recovered_from(place, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(StorageError, match=r"cache: No space left.*CUTEGEN_CACHE_DIR"):
            toy.get(place / "include")
    assert stored(place) == []
    assert toy.get(place / "include").cubin


def test_a_cache_path_that_is_a_file_is_reported(place):
    (place / "cache").write_text("mine")
    with pytest.raises(StorageError, match="CUTEGEN_CACHE_DIR"):
        toy.get(place / "include")
    assert (place / "cache").read_text() == "mine"


def test_a_header_edited_with_its_timestamp_kept_is_compiled_anew(place):
    first = toy.get(place / "include")
    header = place / "include" / "inner.cuh"
    before = header.stat()
    header.write_text(header.read_text().replace("1", "2"))
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert toy.get(place / "include").cubin != first.cubin


def test_a_library_header_is_part_of_the_key(place):
    found, library = compiler.Nvrtc.find(), place / "library"
    source = dataclasses.replace(toy.source(library), include_dir=place)
    found = dataclasses.replace(found, include_dirs=(library,))
    before = found.key(source, toy.TARGET)
    (library / "inner.cuh").write_text("constexpr int kValue = 3;\n")
    headers.forget()  # as a new process would have
    assert found.key(source, toy.TARGET) != before


def test_flags_target_compiler_and_source_each_change_the_key(place, monkeypatch):
    found, source = compiler.Nvrtc.find(), toy.source(place / "include")
    keys = [
        found.key(source, toy.TARGET),
        found.key(source, compiler.Target("sm_80", (12, 0))),
        found.key(dataclasses.replace(source, cuda=source.cuda + "\n"), toy.TARGET),
        dataclasses.replace(found, version=(99, 0)).key(source, toy.TARGET),
        compiler.Nvcc(found.version, found.path, found.include_dirs).key(source, toy.TARGET),
    ]
    monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-lineinfo"))
    keys.append(found.key(source, toy.TARGET))
    assert len(set(keys)) == len(keys)


def test_hash_seed_and_install_path_do_not_change_the_key(tmp_path, python):
    shutil.copytree(ROOT / "cutegen", tmp_path / "cutegen")
    script = """if True:
        import sys
        sys.path.insert(0, sys.argv[1])
        import toy, cutegen.archs, cutegen.jit.build
        from cutegen.emitters import catalog
        from cutegen.core import render
        from cutegen.runtime import compiler
        assert cutegen.__file__.startswith(sys.argv[1])
        for spec in catalog.samples(cutegen.archs.SM90):
            print(compiler.find().key(render.emit(spec), toy.TARGET), cutegen.jit.build.release())
    """
    here = python("-c", script, ROOT, PYTHONHASHSEED=1)
    there = python("-c", script, tmp_path, PYTHONHASHSEED=2)
    assert here.stdout == there.stdout != "", there.stderr


def test_a_hit_needs_no_write_and_no_lock(place, monkeypatch):
    first = toy.get(place / "include")

    def refuse(*arguments, **options):
        raise AssertionError("a hit must only read")

    for owner, name in [(filelock, "FileLock"), (files, "publish"), (os, "mkdir"), (os, "utime")]:
        monkeypatch.setattr(owner, name, refuse)
    assert toy.get(place / "include") == first


def test_a_failed_compile_gives_the_log_and_stores_nothing(place):
    broken = dataclasses.replace(toy.source(place / "include"), cuda="int x = nonsense;")
    with pytest.raises(CompileError, match='"nonsense" is undefined'):
        parallel.compile_all(compiler.Nvrtc.find(), [broken], toy.TARGET)
    assert stored(place) == []


def test_an_old_compiler_is_named_beside_what_is_needed(place):
    old = dataclasses.replace(compiler.Nvrtc.find(), version=(11, 8))
    with pytest.raises(CompileError, match=r"found nvrtc 11\.8 .* sm_90a needs CUDA 12\.4"):
        cache.get(old, toy.source(place / "include"), toy.TARGET)


def test_missing_and_unknown_compilers(monkeypatch):
    def absent():
        raise RuntimeError("libnvrtc.so.13: no such file")

    monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", absent)
    with pytest.raises(CompileError, match=r"found no NVRTC.*pip install"):
        compiler.Nvrtc.find()
    monkeypatch.setattr(headers, "find_nvcc", lambda: None)
    with pytest.raises(CompileError, match=r"found no nvcc.*install the CUDA toolkit"):
        compiler.Nvcc.find()
    monkeypatch.setenv("CUTEGEN_COMPILER", "gcc")
    with pytest.raises(ArgumentError, match="CUTEGEN_COMPILER is 'gcc'"):
        compiler.find()
