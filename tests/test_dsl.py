"""The CuTe DSL output: its files, its compiler, and which calls run on it."""

import ast
import dataclasses
import json
import re

import pytest
import torch
from checkout import ROOT

import cutegen
from cutegen.archs import SM90
from cutegen.core import dsl
from cutegen.core.render import emit
from cutegen.emitters import catalog
from cutegen.jit import build, kernels
from cutegen.runtime import driver, dsl_compiler
from examples.attention_variants import causal, t5_bias

SMALL = "blockwise_gemm_sm90_persistent_128x64_8stage_bf16_dsl"
needs_dsl = pytest.mark.skipif(not dsl_compiler._installed(), reason="needs nvidia-cutlass-dsl")


@pytest.fixture
def in_dsl():
    with cutegen.override(language="dsl"):
        yield


def gemm(m, n=512, k=512):
    a, b = (torch.zeros(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    return cutegen.blockwise_gemm(a, torch.ones(m, k // 128), b, torch.ones(n // 128, k // 128))


def attention(dtype=torch.bfloat16, dim=128, **options):
    q = torch.zeros(1, 300, 4, dim).to(dtype)
    return cutegen.attention(q, q, q, **options)


def packed(format, *shape):
    return cutegen.pack_weight(cutegen.quantize_weight(torch.randn(*shape), format))


def layer(tokens, format="int4"):
    shapes = (4, 256, 256), (4, 256, 256), (4, 256, 256)
    experts = cutegen.pack_experts(
        *(cutegen.quantize_weight(torch.randn(x), format) for x in shapes)
    )
    ids = torch.zeros(tokens, 2, dtype=torch.int32)
    return cutegen.fused_moe(torch.zeros(tokens, 256).bfloat16(), experts, ids.float(), ids)


def decode():
    cache, table = torch.zeros(2, 16, 2, 128).bfloat16(), torch.zeros(1, 2, dtype=torch.int32)
    return cutegen.paged_attention(cache[:1, :1], cache, cache, table, table[0, :1] + 5)


@pytest.mark.parametrize("call", [lambda: gemm(4096, 4096), attention], ids=["gemm", "attention"])
def test_a_call_takes_the_twin_of_its_kernel_with_the_same_arguments(dry, call):
    call()
    with cutegen.override(language="dsl"):
        call()
    call()
    first, second, third = dry
    assert (second, second.name, third) == (dsl.twin(first), f"{first.name}_dsl", first)
    assert second.arguments == first.arguments
    assert dry.launches[1]["ctas"] == dry.launches[0]["ctas"]


def test_few_tokens_take_a_dsl_schedule_too_and_helpers_stay_in_cpp(dry, in_dsl):
    gemm(1, 512, 8192)
    layer(1)
    assert [(spec.op, spec.language) for spec in dry] == [
        ("blockwise_gemm", "dsl"),
        ("moe_align", "cpp"),
        ("marlin_gemm", "dsl"),
        ("marlin_gemm", "dsl"),
        ("moe_sum", "cpp"),
    ]


REFUSED = {
    "fp8 attention": lambda: attention(torch.float8_e4m3fn),
    "mask": lambda: attention(mask=torch.ones(300, 300, dtype=torch.bool)),
    "mask_mod": lambda: attention(mask_mod=causal),
    "seqused_k": lambda: attention(seqused_k=torch.ones(1, dtype=torch.int32)),
    "decode": decode,
    "dense int4": lambda: cutegen.marlin_gemm(
        torch.zeros(300, 256).bfloat16(), packed("int4", 256, 256)
    ),
    "mxfp4 experts": lambda: layer(300, "mxfp4"),
    "sm80": cutegen.override(arch="sm80")(lambda: gemm(300)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_with_no_dsl_schedule_is_refused_before_any_launch(dry, in_dsl, name):
    with pytest.raises(cutegen.UnsupportedError, match=r"no CuTe DSL kernel serves .* covers"):
        REFUSED[name]()
    assert dry == []


def test_the_helpers_are_the_kernels_that_use_no_tensor_core():
    for op, spec in {x.op: x for x in catalog.catalog(SM90)}.items():
        multiplies = re.search(r"mma\w*\.cuh|gemms\.cuh|GMMA", emit(spec).cuda)
        assert (op in dsl.HELPER_OPS) == (not multiplies), op


@pytest.mark.parametrize("language", ["DSL", "python", None, 1])
def test_an_unknown_language_is_refused(language):
    with pytest.raises(cutegen.ArgumentError, match=r"language is .* one of cpp, dsl"):
        cutegen.override(language=language)


def test_every_file_is_python_that_imports_only_the_dsl_and_its_requirements(cli, tmp_path):
    variants = "*_d128_*softcap_alibi_to_fp32_debug", "*int4g64zfloat_fp16_sorted_64x256*gelu"
    for patterns in ((), variants):
        assert cli("generate", "--language", "dsl", "--out", tmp_path, *patterns)[0] == 0
    files = sorted(tmp_path.iterdir())
    assert {x.name for x in catalog.catalog(SM90, "dsl")} < {file.stem for file in files}
    modules = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    assert modules == {"ctypes", "cuda", "cutlass", "itertools", "math", "numpy", "typing"}


def test_kernels_are_found_by_name_by_pattern_and_by_shape(cli):
    assert catalog.named(SMALL) == dsl.twin(catalog.named(SMALL.removesuffix("_dsl")))
    for words in ([SMALL], ["--language", "dsl", "--arch", "all", "blockwise*_128x64_*"]):
        assert cli("list", *words) == (0, f"{SMALL}\n")
    by_shape = cli("list", "--language", "dsl", "--gemm", "1x512x512")[1].split()
    with cutegen.override(language="dsl"):
        assert tuple(by_shape) == cutegen.generator.plan(gemm, 1, arch="sm90").kernels


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list --language rust", "--language is 'rust'"),
        ("build --language dsl --arch sm80", "--language dsl needs sm90"),
        ("build --language dsl --model config.json", "excludes --model"),
        ("build --language dsl decode*", "`cutegen list --all --language dsl` shows them"),
        ("generate --language dsl --launcher", "--launcher is for C++ kernels"),
    ],
)
def test_the_commands_refuse_what_the_dsl_lacks(cli, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    status, said = cli(*line.split())
    assert status and message in said
    assert list(tmp_path.iterdir()) == []


def test_the_extra_names_the_releases_that_the_compiler_takes(monkeypatch):
    (major, oldest), (_, newest) = min(dsl_compiler.RELEASES), max(dsl_compiler.RELEASES)
    extra = f"nvidia-cutlass-dsl[cu13]>={major}.{oldest},<{major}.{newest + 1}"
    assert extra in (ROOT / "pyproject.toml").read_text()
    for version, message in (
        (None, "found no"),
        (f"{major}.{newest + 1}.0", "but the DSL kernels"),
    ):
        monkeypatch.setattr(dsl_compiler, "_installed", lambda version=version: version)
        with pytest.raises(cutegen.CompileError, match=f"{message}.*{re.escape(extra)}"):
            dsl_compiler.find()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("", "", None),
        ("k_0(", "k_1(", "the entry points ['k_1']"),
        ("[24]", "[32]", "parameters of (128, 32, 4) bytes"),
        (",\n .param .u32 c", "", "parameters of (128, 24) bytes"),
        (".reqntid 384", ".reqnctapercluster 2", "a fixed cluster launch"),
    ],
)
def test_the_ptx_must_have_the_bindings_parameters(old, new, message):
    ptx = (
        ".visible .entry k_0(\n .param .align 64 .b8 a[128],\n .param .align 8 .b8 b[24],\n"
        " .param .u32 c\n)\n.reqntid 384\n{\n ld.param.b32 %r1, [c];\n}"
    )
    source = emit(catalog.named(SMALL))
    source = dataclasses.replace(source, entry_point="k_0", parameter_bytes=(128, 24, 4))
    found = dsl_compiler.interface_mismatch(source, ptx.replace(old, new))
    assert message in found if message else found is None


@needs_dsl
def test_a_bundle_and_the_cache_serve_where_the_dsl_is_not_installed(cli, tmp_path, monkeypatch):
    assert cli("build", "--strict", "--language", "dsl", "--out", tmp_path, SMALL)[0] == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["compiler"].startswith("cutlass-dsl 4.")
    assert manifest["kernels"][SMALL]["registers"] == 168

    loaded = []
    monkeypatch.setattr(dsl_compiler, "_installed", lambda: None)
    monkeypatch.setattr(driver, "device", lambda index: driver.Device(index, "H100", (9, 0), 132))
    monkeypatch.setattr(driver, "load", lambda cubin, name, *rest: loaded.append((cubin, name)))
    monkeypatch.setattr(kernels, "_bundled", {})
    for cache, expected in ((None, []), (tmp_path / "empty", [SMALL]), (tmp_path / "empty", [])):
        monkeypatch.setattr(kernels, "_loaded", {})
        if cache:
            monkeypatch.setenv("CUTEGEN_CACHE_DIR", str(cache))
        assert cutegen.generator.preload([SMALL]) == expected
        if expected:
            cutegen.load(tmp_path)
    (from_cache, symbol), (from_bundle, _) = loaded
    assert from_cache == from_bundle
    assert symbol.encode() + b"\0" in from_bundle
    kernels.choose_afresh()


@needs_dsl
def test_a_score_mod_compiles_to_a_warp_specialized_kernel(dry, in_dsl):
    attention(score_mod=t5_bias, mod_args={"bias": torch.zeros(4, 257)})
    compiler = dsl_compiler.find()
    binary, ptx = compiler.compile_with_ptx(emit(dry[0]), build.target_of(SM90))
    assert binary.report.faults == ()
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.", "setmaxnreg"):
        assert instruction in ptx
    assert "ld.global.nc" not in ptx  # such a load could pass the wait for the previous kernel
