"""What `make` does: generate and compile one kernel per op and, given a GPU, check and time it."""

import sys
from functools import partial
from pathlib import Path

import torch

import cutegen
from benchmarks import gemm, timing
from cutegen import _build
from cutegen.archs import SM90
from cutegen.emitters.choice import Machine
from cutegen.emitters.elements import DataType
from cutegen.emitters.gemm.choose import GemmProblem, choose
from cutegen.emitters.quantize.spec import QuantizeSpec

M, N, K = 4096, 7168, 2048
FOLDER = Path("build/generated/first-run")


def compile_kernels() -> None:
    choice = choose(GemmProblem(M, N, K), Machine(SM90, SM90.sm_count))
    assert choice is not None
    specs = [choice.spec, QuantizeSpec(arch=SM90.name, source=DataType.bf16, block_rows=1)]
    _build.generate(specs, FOLDER, prune=True, headers=True)
    print(f"generated {len(specs)} kernels in {FOLDER}", flush=True)
    for spec, binary in zip(specs, _build.compile_all(specs, SM90), strict=True):
        usage = f"{binary.report.registers} registers, {spec.shared.nbytes} bytes of shared memory"
        print(f"compiled {spec.name}: {usage}")


def show(
    label: str, result: torch.Tensor, expected: torch.Tensor, bound: float, speed: str
) -> None:
    error = float((result - expected).norm() / expected.norm())
    print(f"{label}: relative error {error:.1e}, {speed}")
    if not error <= bound:
        sys.exit(f"that error is above its bound of {bound:.1e}")


def run_gemm() -> None:
    make = partial(gemm.Operands.random, M, N, K)
    sets = timing.rotation(make(), make, gemm.moved_bytes(M, N, K))
    result = cutegen.blockwise_gemm(*sets[0])
    us = timing.race({"": [partial(cutegen.blockwise_gemm, *operands) for operands in sets]})[""]
    speed = f"{us:.1f} us, {2 * M * N * K / us / 1e6:.0f} TFLOPS"
    show(f"blockwise_gemm {M} x {N} x {K}", result, sets[0].product(), gemm.TOLERANCE, speed)


def run_quantize() -> None:
    make = partial(torch.randn, M, N, dtype=torch.bfloat16, device="cuda")
    sets = timing.rotation(make(), make, 3 * M * N)
    q, scale = cutegen.quantize_fp8(sets[0])
    us = timing.race({"": [partial(cutegen.quantize_fp8, x) for x in sets]})[""]
    speed = f"{us:.1f} us, {3 * M * N / us / 1e3:.0f} GB/s"
    restored = q.float() * scale.repeat_interleave(128, 1)
    show(f"quantize_fp8 {M} x {N}", restored, sets[0].float(), 2**-5, speed)


def main() -> None:
    compile_kernels()
    if not torch.cuda.is_available():
        print("stopped after compiling: there is no GPU to run the kernels on")
    elif torch.cuda.get_device_capability() != SM90.capability:
        print(f"stopped after compiling: {torch.cuda.get_device_name()} is not a Hopper GPU")
    else:
        print(f"running on {torch.cuda.get_device_name()}")
        run_gemm()
        run_quantize()


if __name__ == "__main__":
    try:
        main()
    except cutegen.CutegenError as failure:
        sys.exit(f"cutegen: {failure}")
