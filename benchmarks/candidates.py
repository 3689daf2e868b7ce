"""Keeping the GEMM cost model honest.

python -m benchmarks.candidates time FILE    # on a GPU: time every plausible launch
python -m benchmarks.candidates fit FILE     # anywhere: judge the model, and fit new constants
"""

import argparse
import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from cutegen.archs import SM90, Arch
from cutegen.archs.gemm import GemmCosts
from cutegen.emitters.choice import Choice, Machine
from cutegen.emitters.gemm import variants
from cutegen.emitters.gemm.choose import GemmProblem, choose, ranked

WEIGHTS = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048), (576, 7168), (4096, 7168),
           (32768, 512), (5120, 8192), (10240, 5120), (1024, 1024))  # fmt: skip
TOKENS = (1, 16, 32, 48, 64, 96, 128, 160, 256, 384, 512, 1024, 2048, 3000, 4096)

Timings = dict[str, dict[str, float]]  # by "m,n,k", then by launch


def time_all() -> Timings:
    import torch

    from benchmarks import gemm, timing
    from cutegen import _kernels
    from cutegen.ops.gemm import geometry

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


def _problems(timings: Timings) -> Iterator[tuple[GemmProblem, dict[str, float]]]:
    for sizes, times in timings.items():
        m, n, k = map(int, sizes.split(","))
        yield GemmProblem(m, n, k), times


def judge(timings: Timings, arch: Arch) -> str:
    """How much slower the model's choice is than the fastest launch."""
    losses = {}
    for problem, times in _problems(timings):
        chosen = str(choose(problem, Machine(arch, arch.sm_count)))
        if chosen in times:
            losses[problem] = times[chosen] / min(times.values()) - 1
    worst = max(losses, key=losses.__getitem__)
    return (
        f"{len(losses)} of {len(timings)} choices were timed; they lose "
        f"{statistics.mean(losses.values()):.1%} on average and {losses[worst]:.1%} at {worst}"
    )


def fit(timings: Timings) -> Arch:
    """Least squares on log times, weighted towards telling a problem's best launches apart."""
    import numpy
    from scipy.optimize import least_squares

    menu = variants.menu_of(SM90)
    fields = dataclasses.asdict(menu.costs).values()
    start = [
        x for field in fields for x in (field.values() if isinstance(field, dict) else [field])
    ]
    specs = variants.specs(SM90, variants.Epilogue())

    def arch_with(logs: Any) -> Arch:
        values = map(float, numpy.exp(logs))
        filled: list[Any] = [
            {key: next(values) for key in field} if isinstance(field, dict) else next(values)
            for field in fields
        ]
        costs = GemmCosts(*filled)
        return dataclasses.replace(SM90, gemm=dataclasses.replace(menu, costs=costs))

    def residuals(logs: Any) -> list[float]:
        machine, found = Machine(arch_with(logs), SM90.sm_count), []
        for problem, times in _problems(timings):
            scores = {str(choice): choice.score for choice in ranked(problem, machine, specs)}
            timed = [name for name in times if name in scores]
            errors = numpy.array([math.log(scores[name] / times[name]) for name in timed])
            weights = numpy.array([(min(times.values()) / times[name]) ** 6 for name in timed])
            shared = numpy.average(
                errors, weights=weights
            )  # an error common to all changes no choice
            found += [*(weights * (errors - shared)), 0.3 * shared]
        return [*found, *(0.005 * (logs - numpy.log(start)))]  # what the data leave open stays put

    result = least_squares(residuals, numpy.log(start), loss="soft_l1", f_scale=0.02, max_nfev=40)
    return arch_with(result.x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["time", "fit"])
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    if options.action == "time":
        options.file.write_text(json.dumps(time_all(), indent=1))
    timings = json.loads(options.file.read_text())
    print("now:", judge(timings, SM90))
    if options.action == "fit":
        fitted = fit(timings)
        print("fitted:", judge(timings, fitted), variants.menu_of(fitted).costs, sep="\n")


if __name__ == "__main__":
    main()
