"""Keeping the GEMM's cost model honest: `python -m benchmarks.gemm_candidates time|fit FILE`"""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import fitting, gemm
from cutegen import _kernels
from cutegen.archs import SM90
from cutegen.archs.gemm import GemmCosts
from cutegen.emitters.choice import Choice, Machine
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.choose import GemmProblem, choose, ranked
from cutegen.ops.gemm import geometry
from cutegen.tune import timing

WEIGHTS = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048), (576, 7168), (4096, 7168),
           (32768, 512), (5120, 8192), (10240, 5120), (1024, 1024))  # fmt: skip
TOKENS = (1, 16, 32, 48, 64, 96, 128, 160, 256, 384, 512, 1024, 2048, 3000, 4096)


def time_all() -> fitting.Timings:
    def prepared(
        choice: Choice, operands: gemm.Operands, out: torch.Tensor
    ) -> Callable[[], object]:
        binding = _kernels.bind("", lambda _: choice, 0, geometry(*operands, None, out.stride()))
        a, a_scale, b, b_scale = (tensor.data_ptr() for tensor in operands)
        stream = torch.cuda.current_stream
        return lambda: binding.launch(stream().cuda_stream, a, b, a_scale, b_scale, out.data_ptr())

    timings = {}
    for m, n, k in ((m, n, k) for n, k in WEIGHTS for m in TOKENS):
        make = partial(gemm.Operands.random, m, n, k)
        sets = timing.rotation(make(), make, gemm.moved_bytes(m, n, k))
        outs = torch.empty(len(sets), m, n, dtype=torch.bfloat16, device="cuda")
        choices = ranked(GemmProblem(m, n, k), Machine(SM90, SM90.sm_count))
        rivals = {
            str(choice): [prepared(choice, *pair) for pair in zip(sets, outs, strict=True)]
            for choice in choices
            if choice.score < 1.6 * choices[0].score
        }
        timings[f"{m},{n},{k}"] = timing.race(rivals, warm_rounds=2, rounds=7)
    return timings


def _setting(costs: GemmCosts, sizes: str) -> tuple[GemmProblem, Machine]:
    m, n, k = map(int, sizes.split(","))
    menu = dataclasses.replace(SM90.gemm, costs=costs)
    return GemmProblem(m, n, k), Machine(dataclasses.replace(SM90, gemm=menu), SM90.sm_count)


def scores(costs: GemmCosts, sizes: str) -> dict[str, float]:
    specs = variants.specs(SM90, variants.Epilogue())
    return {str(choice): choice.score for choice in ranked(*_setting(costs, sizes), specs)}


if __name__ == "__main__":
    model = fitting.Model(SM90.gemm.costs, scores, lambda *x: str(choose(*_setting(*x))))
    fitting.main(__doc__, model, time_all)
