"""The opt-in kernels' machine code, for their real targets, holds the instructions they claim."""

import re
import shutil
import subprocess
from importlib import metadata

import pytest

from cutegen import archs
from cutegen.archs.arch import Feature
from cutegen.emitters import catalog
from cutegen.jit import build

NATIVE = [spec for arch in archs.ARCHS.values() for spec in catalog.catalog(arch) if spec.opt_in]


@pytest.fixture(scope="module")
def nvdisasm():
    """The CUDA toolkit has it, and so has a wheel that the `test` extra installs."""
    if found := shutil.which("nvdisasm"):
        return found
    return next(x.locate() for x in metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")


def claims(spec):
    """Return patterns for the instructions that the kernel holds, and for those it must not."""
    if spec.opt_in is Feature.BLOCK_SCALED_MMA:
        return [r"[QO]MMA\.SF"], [r"HMMA", r"QMMA\.(?!SF)"]
    held, absent = ["UTCBAR", "LDTM", "UTMALDG"], ["HMMA", "QMMA"]
    if spec.op == "attention":  # Q comes from shared memory, and P from tensor memory
        return [*held, "UTCHMMA gdesc", "UTCHMMA tmem", "STTM"], absent
    return [*held, r"UTCQMMA\.2CTA" if spec.tmem.ctas == 2 else "UTCQMMA "], absent


@pytest.mark.parametrize("spec", NATIVE, ids=lambda spec: spec.name)
def test_a_native_kernel_holds_the_instructions_that_it_claims(spec, nvdisasm, tmp_path):
    (binary,) = build.compile_all([spec], spec.target)
    assert binary.report.faults == ()
    (cubin := tmp_path / "kernel.cubin").write_bytes(binary.cubin)
    code = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    held, absent = claims(spec)
    assert [x for x in held if not re.search(rf"\s{x}", code)] == []
    assert [x for x in absent if re.search(rf"\s{x}", code)] == []
