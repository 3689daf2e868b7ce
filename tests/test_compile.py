"""Real kernels through the real compilers."""

import dataclasses
import inspect
import re

import precompile
import pytest
from checkout import ROOT
from cuda.bindings import nvrtc

from cutegen import CompileError, archs
from cutegen.archs import SM90
from cutegen.core.arguments import parameters
from cutegen.core.render import emit
from cutegen.emitters import catalog
from cutegen.emitters.attention import variants as attention
from cutegen.jit import build
from cutegen.runtime import compiler, headers
from cutegen.runtime.artifact import Binary

each_target = pytest.mark.parametrize("arch", archs.ARCHS.values(), ids=list(archs.ARCHS))
TARGET = build.target_of(SM90)
PERSISTENT, _, SPLIT_K, QUANTIZE, _, MARLIN = catalog.samples(SM90)[:6]
ATTENTION, FP8_ATTENTION = attention.samples(SM90)[:2]
DECODE, GROUPED = attention.samples(SM90)[5], catalog.samples(SM90)[-1]


@each_target
@pytest.mark.timeout(1800)
def test_the_catalog_compiles_without_spills_or_warnings(arch):
    specs = catalog.catalog(arch)
    for spec, binary in zip(specs, build.compile_all(specs, arch), strict=True):
        assert f"for '{arch.code}'" in binary.log
        assert binary.cubin.startswith(b"\x7fELF")
        assert spec.name.encode() in binary.cubin
        assert binary.report.faults == (), spec.name
        residents = getattr(spec, "resident_ctas", 1)
        assert 0 < binary.report.registers * spec.roles.threads * residents <= 65536


def ptx_of(spec):
    source, found = emit(spec), compiler.Nvrtc.find()
    flags = found.flags(dataclasses.replace(TARGET, code=spec.target.code.replace("sm", "compute")))
    flags += [f"-I{folder}" for folder in (source.include_dir, *found.include_dirs)]
    _, program = nvrtc.nvrtcCreateProgram(source.cuda.encode(), b"kernel.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, text)
    return text.decode()


GEMM = ["cp.async.bulk.tensor.2d.shared", "mbarrier.try_wait", "cp.async.mbarrier.arrive.noinc"]


@pytest.mark.parametrize(
    ("spec", "instructions"),
    [
        (PERSISTENT, [*GEMM, "m64n192k32.f32.e4m3.e4m3", "multicast::cluster", "setmaxnreg.inc",
                      "stmatrix", "cp.async.bulk.tensor.2d.global", "fence.proxy.async"]),
        (SPLIT_K, [*GEMM, "m64n32k32.f32.e4m3.e4m3", "st.async", "barrier.cluster.wait"]),
        (QUANTIZE, ["cvt.rn.satfinite.e4m3x2.f32", "ld.global.v4"]),
        (MARLIN, ["m64n8k16.f32.bf16.bf16", "m64n32k16.f32.bf16.bf16", "rn.bf16x2", "st.async",
                  "cp.async.bulk.shared", "cp.async.cg", "cp.async.mbarrier.arrive.noinc"]),
        (ATTENTION, ["m64n128k16.f32.bf16.bf16", "cp.async.bulk.tensor.4d", "ex2.approx",
                     "setmaxnreg.inc", "bar.arrive", "wgmma.wait_group.sync.aligned 1"]),
        (FP8_ATTENTION, ["m64n128k32.f32.e4m3.e4m3", "ldmatrix.sync.aligned.x4.trans", "stmatrix"]),
        (DECODE, ["mma.sync.aligned.m16n8k16", "cp.async.cg.shared.global.L2::cache_hint.L2::128B",
                  "cp.async.mbarrier.arrive.noinc", "atom.acq_rel.gpu", "ldmatrix"]),
        (GROUPED, [*GEMM[1:], "cp.async.bulk.tensor.3d", "m64n16k32.f32.e4m3", "m64n96k32.f32.e4m3",
                   "m64n128k32.f32.e4m3", "cvt.rn.satfinite.e4m3x2.f32", "multicast::cluster"]),
    ],
    ids=["persistent", "split_k", "quantize", "marlin", "attention", "fp8_attention", "decode",
         "grouped"],
)  # fmt: skip
def test_kernels_hold_the_instructions_that_they_claim(spec, instructions):
    ptx = ptx_of(spec)
    wanted = [*instructions, "griddepcontrol.wait", "griddepcontrol.launch_dependents"]
    assert [name for name in wanted if name not in ptx] == []
    assert "ld.global.nc" not in ptx  # such a load could be moved ahead of the wait


FP8_MMA, HALF_MMA, HINT = "m16n8k32.row.col.f32.e4m3.e4m3", "m16n8k16.row.col.f32", "L2::128B"
TMA, DEPENDENT = "cp.async.bulk.tensor", "griddepcontrol.wait"
CLAIMS = {  # what its FP8 GEMM and FP8 attention hold, and what they do not
    "sm80": ([HALF_MMA, HINT], [FP8_MMA, TMA, DEPENDENT, "e4m3x2"]),
    "sm86": ([HALF_MMA, "cp.async.cg"], [FP8_MMA, TMA, DEPENDENT, HINT]),
    "sm89": ([FP8_MMA, HINT], [HALF_MMA, TMA, DEPENDENT]),
    "sm100": ([HALF_MMA, TMA, DEPENDENT, "mbarrier.try_wait"], [FP8_MMA, "tcgen05"]),
    "sm120": ([FP8_MMA, TMA, DEPENDENT, "mbarrier.try_wait"], [HALF_MMA]),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_each_target_holds_the_instructions_that_it_claims(name):
    arch, (held, absent) = archs.get(name), CLAIMS[name]
    for spec in (catalog.samples(arch)[0], attention.samples(arch)[1]):
        ptx = ptx_of(spec)
        assert [x for x in (*held, "ldmatrix") if x not in ptx] == [], spec.name
        assert [x for x in (*absent, "wgmma") if x in ptx] == [], spec.name


def test_the_compiler_confirms_the_shared_memory_plan():
    source = emit(SPLIT_K)
    drifted = dataclasses.replace(source, cuda=source.cuda.replace("delivered[4]", "delivered[5]"))
    with pytest.raises(CompileError, match="static assertion failed") as caught:
        compiler.Nvrtc.find().compile(drifted, TARGET)
    assert "\0" not in str(caught.value)


def test_a_debug_kernel_names_its_barriers():
    (binary,) = build.compile_all([dataclasses.replace(SPLIT_K, debug=True)], SM90)
    assert all(
        name in binary.cubin for name in (b"stages.full\0", b"stages.empty\0", b"delivered\0")
    )


@pytest.mark.skipif(headers.find_nvcc() is None, reason="needs the CUDA toolkit's nvcc")
def test_nvcc_is_selectable(monkeypatch):
    monkeypatch.setenv("CUTEGEN_COMPILER", "nvcc")
    specs, source = [PERSISTENT, SPLIT_K, QUANTIZE, MARLIN, ATTENTION, DECODE], emit(QUANTIZE)
    assert compiler.find().name == "nvcc"
    assert any((folder / "cuda_fp8.h").exists() for folder in compiler.find().include_dirs)
    assert compiler.find().key(source, TARGET) != compiler.Nvrtc.find().key(source, TARGET)
    for binary in build.compile_all(specs, SM90):
        assert binary.report.registers > 0
        assert binary.report.faults == ()


def test_ptxas_faults_are_read_from_its_log():
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma instructions are serialized\n"
        "ptxas         .     24 bytes stack frame, 40 bytes spill stores, 36 bytes spill loads\n"
        "ptxas info    : Used 168 registers, used 1 barriers\n"
    )
    report = Binary(b"", log).report
    assert (report.registers, report.spill_bytes, len(report.faults)) == (168, 40, 3)


@each_target
def test_bindings_pack_the_signatures_arguments_in_order(arch):
    for spec in catalog.catalog(arch):
        source, module = emit(spec), {}
        exec(source.binding, module)
        signature = source.cuda.partition(f"\n{spec.name}(\n")[2].partition(") {")[0] + ","
        declared = re.findall(r"^    const .*? (\w+),(?:  //|$)", signature, re.M)
        packed = re.findall(
            r'runtime\.(?:TensorMap|Strided|Int32|Float32)\(\s*"(\w+)"', source.binding
        )
        assert declared == packed == [argument.name for argument in spec.arguments]
        assert module["SHARED_BYTES"] == spec.shared.nbytes
        launch = inspect.signature(module["Binding"].launch)
        expected = [name for argument in spec.arguments for name in parameters(argument)]
        assert list(launch.parameters) == [
            "self",
            "stream",
            "context",
            "ctas",
            "cluster_ctas",
            *expected,
        ]


SAMPLED = [archs.get(folder.name) for folder in sorted((ROOT / "generated").glob("sm*"))]


def test_the_committed_samples_have_every_schedule():
    def schedules(targets):
        return {(x.template, type(x)) for arch in targets for x in catalog.samples(arch)}

    assert schedules(SAMPLED) == schedules(archs.ARCHS.values())


@pytest.mark.parametrize("name", [*(arch.name for arch in SAMPLED), "dsl"])
def test_the_committed_sample_is_current(tmp_path, name):
    specs = catalog.samples(SM90, "dsl") if name == "dsl" else catalog.samples(archs.get(name))
    build.generate(specs, tmp_path, prune=True, headers=False)
    fresh, committed = (
        {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}
        for folder in (tmp_path, ROOT / "generated" / name)
    )
    assert committed == fresh, "run `make generate`"


@pytest.mark.parametrize("arch", SAMPLED, ids=lambda arch: arch.name)
def test_precompiling_lists_only_kernels_that_ops_can_choose(arch):
    beyond = set(precompile.kernels(arch)) - set(catalog.catalog(arch))
    assert {spec.op for spec in beyond} >= {
        "blockwise_gemm",
        "marlin_gemm",
        "attention",
        "decode",
        "append_kv",
        "grouped_gemm",
    }
    assert all(catalog.named(spec.name) == spec for spec in beyond)
