"""What `make` does: generate and compile one kernel per op and, given a GPU, check and time it."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import command, decode, gemm, grouped, index, latent, moe, prefill
from benchmarks.case import OURS, Trial
from cutegen import archs
from cutegen.check.cases import CASES
from cutegen.check.trial import Case, worst_error
from cutegen.core.choice import Machine
from cutegen.core.dtypes import DataType
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.fusion.family import FUSION
from cutegen.emitters.gemm import grouped_variants
from cutegen.emitters.gemm.choose import choose
from cutegen.emitters.gemm.problem import GemmProblem, GroupedVariant
from cutegen.emitters.indexer.family import INDEXER
from cutegen.emitters.latent import records, schedules
from cutegen.emitters.latent.copies import AppendLatentSpec, GatherLatentSpec
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.moe.family import MOE
from cutegen.emitters.quantize.blockwise import QuantizeSpec
from cutegen.jit import build
from cutegen.tune import timing

M, N, K = 4096, 7168, 2048
FOLDER = Path("build/generated/first-run")
# These ops have no case in the benchmark.
OTHER_OPS = (
    "quantize_fp8", "merge_attention", "append_kv", "append_latent", "gather_latent",
    "index_logits", "topk_indices", "index_blocks", "append_index_keys", "rope_index_queries",
    "rms_norm", "moe_route", "rope_append_kv", "rope_append_latent", "project_heads", "fused_mlp",
)  # fmt: skip


def compile_kernels(chip: archs.Chip) -> None:
    arch = archs.get(chip.name)
    choice = choose(GemmProblem(M, N, K), Machine(arch, chip.sm_count))
    assert choice is not None
    bf16, fp8_keys = DataType.bf16, records.plain(DataType.e4m3, 576)
    specs = [
        choice.spec,
        QuantizeSpec(arch=arch.name, source=bf16, block_rows=1),
        *marlin.samples(arch),
        *MOE.samples(arch),
        grouped_variants.specs(arch, GroupedVariant("masked"))[0],
        *{spec.op: spec for spec in reversed(attention.samples(arch))}.values(),
        schedules.specs(arch, bf16, records.PACKED["deepseek_v32"], bf16)[0],
        AppendLatentSpec(arch=arch.name, dtype=bf16, record=fp8_keys),
        GatherLatentSpec(arch=arch.name, dtype=bf16, record=fp8_keys),
        *INDEXER.samples(arch),
        *FUSION.samples(arch),
    ]
    build.generate(specs, FOLDER, prune=True, headers=True)
    print(f"generated {len(specs)} kernels in {FOLDER}", flush=True)
    for spec, binary in zip(specs, build.compile_all(specs, chip), strict=True):
        usage = f"{binary.report.registers} registers, {spec.shared.nbytes} bytes of shared memory"
        print(f"compiled {spec.name}: {usage}")


def show(label: str, error: float, bound: float, speed: str) -> None:
    print(f"{label}: relative error {error:.1e}, {speed}")
    if not error <= bound:
        sys.exit(f"that error is above its bound of {bound:.1e}")


def run_trial(label: str, make: Callable[[], Trial]) -> None:
    first = make()
    result, expected = first.result(OURS), first.reference()
    error = float((result - expected).norm() / expected.norm())
    calls = [trial.calls[OURS] for trial in timing.rotation(first, make, first.moved_bytes)]
    us = timing.race({OURS: calls})[OURS]
    rates = f"{first.flops / us / 1e6:.0f} TFLOPS, {first.moved_bytes / us / 1e3:.0f} GB/s"
    show(label, error, first.tolerance, f"{us:.1f} us, {rates}")


def run_case(case: Case) -> None:
    """Run a case of `cutegen check`. Its inputs are small, and stay in the L2 cache."""
    trial = case.trial(is_large=True, device="cuda")
    error = worst_error(trial.decode(trial.call()), trial.expected())
    us = timing.race({"": [trial.call] * 8})[""]
    show(case.title, error, trial.bound, f"{us:.1f} us")


def main() -> None:
    if not torch.cuda.is_available():
        compile_kernels(archs.get("sm90"))
        print("stopped after compiling: there is no GPU to run the kernels on")
    else:
        compile_kernels(archs.of_capability(torch.cuda.get_device_capability()))
        print(f"running on {torch.cuda.get_device_name()}")
        run_trial(f"blockwise_gemm {M} x {N} x {K}", partial(gemm.trial, M, N, K))
        run_trial(
            "grouped_blockwise_gemm, 32 groups of 192",
            partial(grouped.trial, "masked", grouped.uneven(32, 192), 192, N, K),
        )
        run_trial("marlin_gemm int4 16 x 8192 x 8192", partial(moe.dense_trial, 16, 8192))
        run_trial(
            "fused_moe int4, Qwen3-30B, 1024 tokens",
            partial(moe.trial, moe.MODELS["qwen3-30b"], 1024, with_baselines=False),
        )
        run_trial(
            "attention, 2 x 8192 tokens, causal", prefill.cases()["prefill/d128-s8192-causal"]
        )
        run_trial("paged_attention, 16 x 4096 keys", decode.cases()["decode/h32kv8-b16-s4k-bf16"])
        run_trial("latent_attention, 32 x 4096 keys", latent.cases()["latent/h16-b32-s4k-bf16"])
        run_trial("sparse_attention, 64 x 2048 keys", latent.cases()["sparse/h16-b64-fp8"])
        run_trial("index_topk, 16 x 32768 keys", index.cases()["index/h64-b16-s32k"])
        for op in OTHER_OPS:
            run_case(next(case for case in CASES.values() if case.name.split()[0] == op))


if __name__ == "__main__":
    command.run(main)
