"""Kernels' machine code, for their real targets, holds the instructions that they rely on."""

import re
import shutil
import subprocess
from importlib import metadata

import pytest

from cutegen import archs
from cutegen.archs.arch import Feature
from cutegen.emitters import catalog
from cutegen.emitters.gemm.persistent import PersistentSpec
from cutegen.jit import build

NATIVE = [spec for arch in archs.ARCHS.values() for spec in catalog.catalog(arch) if spec.opt_in]
PERSISTENT = [x for x in catalog.catalog(archs.SM90) if isinstance(x, PersistentSpec)]
HINTED = [x for x in catalog.catalog(archs.SM90) if getattr(x, "hints_l2", False)]


@pytest.fixture(scope="module")
def nvdisasm():
    """The CUDA toolkit has it, and so has a wheel that the `test` extra installs."""
    if found := shutil.which("nvdisasm"):
        return found
    return next(x.locate() for x in metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")


def machine_code(spec, nvdisasm, folder):
    (binary,) = build.compile_all([spec], spec.target)
    assert binary.report.faults == ()
    (cubin := folder / "kernel.cubin").write_bytes(binary.cubin)
    return subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)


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
    code = machine_code(spec, nvdisasm, tmp_path)
    held, absent = claims(spec)
    assert [x for x in held if not re.search(rf"\s{x}", code)] == []
    assert [x for x in absent if re.search(rf"\s{x}", code)] == []


@pytest.mark.parametrize("spec", PERSISTENT, ids=lambda spec: spec.name)
def test_a_gemm_keeps_its_descriptors_in_uniform_registers(spec, nvdisasm, tmp_path):
    """A branch that ptxas takes for divergent makes it move them there before each wgmma."""
    steps = re.findall(r"R2UR|[QI]GMMA|WARPGROUP\.DEPBAR", machine_code(spec, nvdisasm, tmp_path))
    between = re.findall(r"GMMA(?: R2UR)+ [QI]GMMA", " ".join(steps))
    assert len(between) < " ".join(steps).count("GMMA") / 4


@pytest.mark.parametrize("spec", HINTED, ids=lambda spec: spec.name)
def test_each_cp_async_has_a_legal_descriptor(spec, nvdisasm, tmp_path):
    """With an L2 policy and a uniform term in its target, ptxas names an odd pair of registers."""
    registers = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", machine_code(spec, nvdisasm, tmp_path))
    assert registers and [x for x in registers if int(x) % 2] == []
