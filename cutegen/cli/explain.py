"""cutegen explain"""

from collections.abc import Collection
from typing import Annotated

import typer

from cutegen._errors import ArgumentError
from cutegen.cli import options as o
from cutegen.emitters import catalog
from cutegen.emitters.choice import Choice
from cutegen.emitters.gemm.choose import GemmProblem, ranked, shortlist
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.variants import Use
from cutegen.emitters.spec import Spec

_EXAMPLE = {"m": 128, "n": 7168, "k": 2048}


def explain(
    subject: Annotated[
        str, typer.Argument(help="gemm, marlin, or the name of a kernel from `cutegen list`.")
    ] = "gemm",
    m: Annotated[int, typer.Option("--m", "-m", help="Tokens.")] = _EXAMPLE["m"],
    n: Annotated[int, typer.Option("--n", "-n", help="Weight rows.")] = _EXAMPLE["n"],
    k: Annotated[int, typer.Option("--k", "-k", help="Weight columns.")] = _EXAMPLE["k"],
    packing: Annotated[str, typer.Option("--format", help="Marlin's packed format.")] = "int4g128",
    arch: o.ArchName = "sm90",
    out_dtype: o.OutDtype = "bf16",
    bias: o.Bias = None,
    accumulate: o.Accumulate = False,
    sm_count: o.SmCount = None,
    batch_invariant: o.BatchInvariant = False,
) -> None:
    """Show a problem's candidates and scores, and the winner's warps and shared memory."""
    request = o.Request(arch, out_dtype, bias, accumulate, sm_count, batch_invariant)
    machine = request.machine
    if subject not in ("gemm", "blockwise_gemm", "marlin", "marlin_gemm"):
        specs = catalog.matching(machine.arch, [subject])
        if len(specs) > 1:
            raise ArgumentError(f"{subject!r} matches {len(specs)} kernels; name one of them")
        print(specs[0].name)
        _describe(specs[0])
        return
    problem: GemmProblem | marlin.MarlinProblem
    if subject.startswith("marlin"):
        out, bias_type, _ = request.epilogue
        if accumulate or min(m, n, k) < 1:
            raise ArgumentError("marlin takes sizes of at least 1, and has no --accumulate")
        problem = marlin.MarlinProblem(m, n, k, out, Packing.parse(packing), Use(bias=bias_type))
        choices = marlin.ranked(problem, machine)
        kept: Collection[Spec] = [choice.spec for choice in choices]
    else:
        problem = GemmProblem(m, n, k, request.epilogue)
        choices, kept = ranked(problem, machine), shortlist(n, k, problem.epilogue, machine)
    winner = next(choice for choice in choices if choice.spec in kept)
    print(f"{problem} on {machine.arch.name} with {machine.sm_count} SMs\n")
    _list(choices, winner, kept)
    print(f"\nWinner: {winner}")
    _describe(winner.spec)


def _list(choices: list[Choice], winner: Choice, kept: Collection[Spec]) -> None:
    print("Candidates, with the cost model's score and its terms in microseconds.")
    print("* marks the winner, and + the other launches of this weight's shortlist of kernels.")
    print(f"  {'score':>8}", *(f"{term:>7}" for term in winner.terms), " kernel and launch")
    for choice in choices:
        mark = "*" if choice == winner else "+" if choice.spec in kept else " "
        terms = (f"{us:>7.1f}" for us in choice.terms.values())
        label = str(choice).removeprefix(f"{choice.spec.op}_{choice.spec.arch}_")
        print(f"{mark} {choice.score:>8.2f}", *terms, f" {label}")


def _describe(spec: Spec) -> None:
    print("\nWarp roles", *spec.roles.describe(), sep="\n")
    print(f"\nShared memory: {spec.shared.nbytes} bytes (offset, size, name)")
    print(*spec.shared.describe(), sep="\n")
