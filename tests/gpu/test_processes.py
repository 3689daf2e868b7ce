"""What needs a process of its own: bundles, forks, traps and the sanitizer."""

import re
import shutil

import pytest
from late_writer import chip_at_hand

from cutegen.emitters import catalog
from cutegen.jit import build
from cutegen.runtime import headers

pytestmark = pytest.mark.gpu

WORK = """
import torch, cutegen, operands
def work():
    for shape in [(3, 576, 2064), (300, 584, 656)]:
        inputs = operands.exact(*shape)
        assert torch.equal(cutegen.blockwise_gemm(*inputs), operands.product(*inputs).bfloat16())
    x = torch.randn(131, 200, device="cuda").bfloat16()
    for rows in (1, 128):
        q, _ = cutegen.quantize_fp8(x, block=(rows, 128))
        assert operands.same_bits(q, operands.quantized(x, rows)[0])
    print("right", flush=True)
"""


MOE_WORK = """
import torch, cutegen, weights
layer = [weights.exact("int4g128", 4, n, k) for n, k in ((200, 1032), (200, 1032), (1032, 200))]
packed = cutegen.pack_experts(*layer)
for tokens in (1, 40, 600):
    x = torch.randn(tokens, 1032, device="cuda").bfloat16()
    with cutegen.configure(sm_count=12 if tokens == 40 else 132):
        assert cutegen.fused_moe(x, packed, *weights.routes(tokens, 4, 2)).isfinite().all()
print("right", flush=True)
"""

ATTENTION_WORK = """
import torch, cutegen, heads
for dtype in (torch.bfloat16, torch.float8_e4m3fn):
    tensors, bounds = heads.ragged([150, 0, 9], [300, 4, 0], heads=5, kv_heads=1, dtype=dtype)
    options = {"causal": True, "return_lse": True, "sinks": torch.ones(5).cuda(), **bounds}
    for mask in (None, (torch.rand(149, 299) < 0.01).cuda()):
        with cutegen.configure(sm_count=2):
            parts = cutegen.attention(*tensors, mask=mask, **options)
        assert cutegen.merge_attention(*parts, *parts)[0].isfinite().all()
print("right", flush=True)
"""

PAGED_WORK = """
import torch, cutegen, pages
for cache in (torch.bfloat16, torch.float8_e4m3fn):
    inputs = pages.batch([1, 150, 0, 9, 2], [5000, 300, 4, 0, 70], 5, 1, cache, dim=72)
    arguments, slots = inputs.arguments(), inputs.slots(16)[1]
    arguments["page_table"][:2, 1] = 1 << 20
    caches = arguments["k_cache"], arguments["v_cache"]
    cutegen.append_kv(inputs.k.bfloat16(), inputs.v.bfloat16(), *caches, slots)
    for mask in (None, (torch.rand(149, 149) < 0.01).cuda()):
        with cutegen.configure(sm_count=3 if mask is None else 32):
            out = cutegen.paged_attention(**arguments, mask=mask, sinks=torch.ones(5).cuda())
        assert out.isfinite().all()
    arguments = pages.batch([1, 1], [5000, 70], 5, 1, cache, dim=72).arguments()
    assert cutegen.paged_attention(**arguments, max_seqlen_q=1).isfinite().all()
print("right", flush=True)
"""

GROUPED_WORK = """
import torch, cutegen, groups, weights
for layout in groups.LAYOUTS:
    inputs = groups.Groups.of([0, 700, 5, 130] if layout == "offsets" else [9, 0, 140], 392, 1168)
    with cutegen.configure(sm_count=4):
        assert torch.equal(inputs.run(layout), inputs.product().bfloat16())
fp8, layer = torch.float8_e4m3fn, groups.fp8_experts(4, 400, 200)
packed = cutegen.pack_experts(*layer, activation_dtype=fp8)
for tokens in (1, 300):
    x, *routes = weights.moe_inputs(tokens, 4, 400)
    assert cutegen.fused_moe(x, packed, *routes).isfinite().all()
packed = cutegen.pack_weight(weights.exact("int4g128", 72, 400))
assert cutegen.marlin_gemm(x, packed, activation_dtype=torch.int8).isfinite().all()
print("right", flush=True)
"""

LATENT_WORK = """
import torch, cutegen, indexer, latents
with cutegen.configure(sm_count=4):
    for name, heads in (("v4", 5), ("bf16", 5), ("bf16", 70), ("v32", 70), ("fp8", 70)):
        form = latents.USUAL[name]
        arguments = latents.paged(form, [1, 0, 1], [900, 4, 70], heads).arguments
        if name == "fp8":
            arguments["q"] = arguments["q"].to(form.stored)
        assert cutegen.latent_attention(**arguments).isfinite().all()
        lists = latents.random_lists(2, 100, 1920), None, 64
        assert cutegen.sparse_attention(**latents.sparse(form, heads, lists).arguments).any()
    assert cutegen.index_topk(**indexer.paged([20000, 70], [1, 1]).arguments, k=64).min() >= 0
print("right", flush=True)
"""


@pytest.fixture
def python(python, target):
    """Runs a script under the test's target."""
    setting = f"import cutegen; cutegen.configure(arch={target.name!r})\n"
    return lambda script, **options: python("-c", setting + script, **options)


def test_a_bundle_runs_with_no_compiler_and_no_cache(python, target, tmp_path):
    specs, chip = [x for x in catalog.samples(target) if not x.opt_in], chip_at_hand()
    build.write_bundle(tmp_path / "bundle", specs, build.compile_all(specs, chip), chip, "")
    no_nvrtc = "import sys; sys.modules['cuda.bindings.nvrtc'] = None\n"
    script = no_nvrtc + WORK + f"cutegen.load({str(tmp_path / 'bundle')!r}); work()"
    done = python(script, CUTEGEN_CACHE_DIR=tmp_path / "cache")
    assert done.stdout == "right\n", done.stderr
    assert not (tmp_path / "cache").exists()


def test_import_then_fork_then_cuda(python):
    script = WORK + "import os\nif os.fork() == 0: work(); os._exit(0)\nos.wait()"
    done = python(script)
    assert done.stdout == "right\n", done.stderr


@pytest.mark.skipif(headers.find_nvcc() is None, reason="needs the CUDA toolkit's nvcc")
def test_kernels_from_nvcc(python):
    done = python(WORK + "work()", CUTEGEN_COMPILER="nvcc")
    assert done.stdout == "right\n", done.stderr


def test_a_first_call_may_be_captured(python):
    script = WORK + (
        "inputs, graph = operands.exact(3, 576, 2064), torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): out = cutegen.blockwise_gemm(*inputs)\n"
        "graph.replay(); print(torch.equal(out, operands.product(*inputs).bfloat16()))"
    )
    done = python(script)
    assert done.stdout == "True\n", done.stderr


def test_attentions_first_call_may_be_captured(python):
    script = (
        "import torch, cutegen, heads\n"
        "inputs, graph = heads.padded(9, 999, 999), torch.cuda.CUDAGraph()\n"
        "with torch.cuda.graph(graph): out = cutegen.attention(*inputs)\n"
        "graph.replay(); print(torch.equal(out, cutegen.attention(*inputs)))"
    )
    done = python(script)
    assert done.stdout == "True\n", done.stderr


def test_a_debug_kernel_is_right_and_turns_a_hang_into_an_error(python):
    script = WORK + (
        "from cutegen.core.pipeline import Pipeline\n"
        "cutegen.configure(debug=True); work()\n"
        "Pipeline.full_arrivals = property(lambda ring: 200 if ring.name == 'stages' else 32)\n"
        "cutegen.blockwise_gemm(*operands.exact(1, 8, 16), out_dtype=torch.half)\n"
        "torch.cuda.synchronize()"
    )
    done = python(script)
    assert done.stdout.startswith("right\n"), done.stderr
    assert done.returncode != 0
    assert re.search(r"timed out.*stages\.full", done.stdout + done.stderr)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(
    "work",
    [WORK + "work()", MOE_WORK, ATTENTION_WORK, PAGED_WORK, GROUPED_WORK, LATENT_WORK],
    ids=["fp8", "marlin", "attention", "paged", "grouped", "latent"],
)
def test_compute_sanitizer_is_clean(python, target, tool, work):
    ours = [f"--kernel-name=kns=_{target.name}"]
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *ours]
    sanitizer.append("--report-api-errors=no")  # cuda-python probes for calls that drivers lack
    if tool == "racecheck":  # see kEveryLane in pipeline.cuh
        work = f"import cutegen; cutegen.configure(debug=True)\n{work}"
    done = python(work, prefix=sanitizer, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert "right\n" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0, done.stdout
