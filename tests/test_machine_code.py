"""The tool that hashes kernels' machine code and compares two listings."""

import pytest
import toy

from benchmarks import machine_code
from cutegen.archs import SM90
from cutegen.emitters import catalog
from cutegen.jit import build
from cutegen.runtime import compiler
from cutegen.runtime.artifact import Source

KERNEL = """
__device__ int {variable};
extern "C" __global__ void toy(int* out) {{ *out = {variable} + {addend}; }}
"""
A, B = "a" * 64, "b" * 64


def cubin_of(folder, **words):
    source = Source("toy", KERNEL.format(**words), "", folder, 0)
    return compiler.find().compile(source, toy.TARGET).cubin


def run(capsys, *words):
    status = machine_code.main([str(word) for word in words])
    return status, *capsys.readouterr()


def test_the_hash_ignores_a_rename_and_sees_a_changed_constant(tmp_path):
    original = cubin_of(tmp_path, variable="total", addend=1)
    renamed = cubin_of(tmp_path, variable="accumulator", addend=1)
    changed = cubin_of(tmp_path, variable="total", addend=2)
    assert original != renamed
    assert machine_code.text_hash(original) == machine_code.text_hash(renamed)
    assert machine_code.text_hash(original) != machine_code.text_hash(changed)


def test_a_file_without_instructions_has_no_hash(tmp_path):
    with pytest.raises(ValueError, match="not a little-endian ELF64"):
        machine_code.text_hash(b"PTX, perhaps")
    cubin = cubin_of(tmp_path, variable="total", addend=1)
    with pytest.raises(ValueError, match=r"no \.text section"):
        machine_code.text_hash(cubin.replace(b".text.", b".data."))


def test_the_cache_and_another_releases_bundle_give_the_same_listing(tmp_path, capsys, monkeypatch):
    specs = [catalog.named("quantize_fp8_sm90_1x128_bf16")]
    binaries = build.compile_all(specs, SM90)
    with monkeypatch.context() as patch:
        patch.setattr(build, "release", lambda: "0.0.1+earlier")
        build.write_bundle(tmp_path, specs, binaries, SM90, "")
    listing = f"{specs[0].name} {machine_code.text_hash(binaries[0].cubin)}\n"
    assert run(capsys, "hash", "--arch", "sm90", specs[0].name) == (0, listing, "")
    assert run(capsys, "hash", "--bundle", tmp_path) == (0, listing, "")


def test_a_comparison_names_each_difference_and_fails(tmp_path, capsys):
    before, after = tmp_path / "before", tmp_path / "after"
    before.write_text(f"kept {A}\nedited {A}\nold {A}\n")
    after.write_text(f"new {B}\nedited {B}\nkept {A}\n")
    status, output, _ = run(capsys, "compare", before, after)
    assert status == 1
    assert output.splitlines() == [
        "changed edited",
        "added new",
        "removed old",
        "1 of 4 kernels have the same machine code",
    ]
    same = "3 of 3 kernels have the same machine code\n"
    assert run(capsys, "compare", before, before) == (0, same, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "lists no kernel"), (f"kept {A}\nTraceback\n", "line 2 of"), (None, "No such file")],
)
def test_a_bad_listing_is_an_error_and_not_a_match(tmp_path, capsys, content, message):
    listing = tmp_path / "listing"
    if content is not None:
        listing.write_text(content)
    status, output, errors = run(capsys, "compare", listing, listing)
    assert (status, output) == (2, "")
    assert message in errors


def test_a_folder_without_a_bundle_is_an_error(tmp_path, capsys):
    status, output, errors = run(capsys, "hash", "--bundle", tmp_path)
    assert (status, output) == (2, "")
    assert "is not a whole bundle" in errors
