"""Generated kernels and their launchers compile and link as a C++ user builds them."""

import os
import re
import subprocess

import cpp_example
import pytest

from cutegen.core.render import INCLUDE_DIR, emit
from cutegen.emitters import catalog
from cutegen.runtime import headers

pytestmark = cpp_example.needs_toolkit


@pytest.mark.timeout(600)
def test_the_cmake_example_builds_the_ops_kernels_and_needs_no_python(tmp_path):
    program = cpp_example.build(tmp_path, CUTEGEN_ARCH="sm90")
    built = {path.stem for path in (tmp_path / "kernels").glob("*.cu")}
    assert built == set(cpp_example.kernels("sm90"))
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    assert "libstdc++" in libraries
    assert not re.search(r"^\s*lib(python|torch|nvrtc|cuda)", libraries, re.M)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([program], env=hidden, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("example: could not find the current GPU: ")


def _nvcc(folder, names, *flags):
    includes = "".join(f'#include "{name}.{suffix}"\n' for name in names for suffix in ("cu", "h"))
    launches = "".join(f"cutegen::host::{name}::launch(context, {{}});\n" for name in names)
    main = f"int main() {{ cutegen::host::Context context; {launches} }}\n"
    (folder / "together.cu").write_text(includes + main)
    options = "-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-arch=sm_80", "-I."
    command = [headers.find_nvcc(), *options, f"-I{headers.cutlass_dir()}", *flags, "together.cu"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_all_headers_share_a_file(tmp_path):
    """No two of them may define the same name, or their kernels could not."""
    source = emit(catalog.named("moe_align_sm90"))
    paths = sorted([*INCLUDE_DIR.rglob("*.cuh"), *INCLUDE_DIR.rglob("*.h")])
    includes = "".join(f'#include "{path}"\n' for path in paths)
    (tmp_path / "all.cu").write_text(source.cuda + includes)
    options = "-std=c++17", "--expt-relaxed-constexpr", "-arch=compute_90a", "-ptx"
    folders = f"-I{INCLUDE_DIR}", f"-I{headers.cutlass_dir()}"
    command = [headers.find_nvcc(), *options, *folders, "all.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_kernels_of_one_target_share_a_file_with_their_launchers(python, tmp_path):
    names = ["moe_align_sm80", "moe_align_sm80_mapped", "quantize_fp8_sm80_1x128_bf16"]
    for arch, kernels in (("sm80", names), ("sm90", ["moe_align_sm90"])):
        words = "generate", "--launcher", "--arch", arch, "--out", str(tmp_path), *kernels
        assert python("-m", "cutegen", *words).returncode == 0
    done = _nvcc(tmp_path, names)
    assert (done.returncode, done.stderr) == (0, "")
    done = _nvcc(tmp_path, [names[0], "moe_align_sm90"], "-E", "-o", "together.ii")
    assert "kernels for different targets must be compiled in different files" in done.stderr
