"""cutegen explain"""

from collections.abc import Collection
from typing import Annotated

import typer

from cutegen._errors import ArgumentError
from cutegen.cli import options as o
from cutegen.cli.values import MOST_UNITS, count_option
from cutegen.core.choice import Choice
from cutegen.core.dtypes import DataType
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.emitters.attention import choose as attention
from cutegen.emitters.attention import choose_decode
from cutegen.emitters.attention.problem import BYTE_VALUE_COLUMNS, AttentionProblem, check_heads
from cutegen.emitters.gemm.choose import ranked, shortlist
from cutegen.emitters.gemm.problem import GemmProblem
from cutegen.emitters.marlin import choose as marlin
from cutegen.emitters.marlin.packing import Packing
from cutegen.emitters.marlin.problem import MarlinProblem, MarlinVariant

_EXAMPLE = {"m": 128, "n": 7168, "k": 2048}
_ATTENTIONS = ("attention", "decode")


def explain(
    subject: Annotated[
        str,
        typer.Argument(help="gemm, marlin, attention, decode, or a name from `cutegen list`."),
    ] = "gemm",
    m: Annotated[int, count_option("--m", "-m", least=None, help="Tokens.")] = _EXAMPLE["m"],
    n: Annotated[int, count_option("--n", "-n", least=None, help="Weight rows.")] = _EXAMPLE["n"],
    k: Annotated[int, count_option("--k", "-k", least=None, help="Weight columns.")] = _EXAMPLE[
        "k"
    ],
    packing: Annotated[str, typer.Option("--format", help="Marlin's packed format.")] = "int4g128",
    heads: Annotated[int, count_option(most=MOST_UNITS, help="Attention's query heads.")] = 32,
    kv_heads: Annotated[int, count_option(most=MOST_UNITS, help="Attention's KV heads.")] = 8,
    head_dim: Annotated[int, count_option(least=8, help="Attention's head dim.")] = 128,
    fp8: Annotated[
        bool, typer.Option("--fp8", help="Attention's inputs, or decoding's cache, are FP8.")
    ] = False,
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
    if subject not in ("gemm", "blockwise_gemm", "marlin", "marlin_gemm", *_ATTENTIONS):
        specs = catalog.matching(machine.arch, [subject])
        if len(specs) > 1:
            raise ArgumentError(f"{subject!r} matches {len(specs)} kernels; name one of them")
        print(specs[0].name)
        _describe(specs[0])
        return
    problem: GemmProblem | MarlinProblem | AttentionProblem
    out, bias_type, _ = request.epilogue
    if subject in _ATTENTIONS:
        problem = _attention_problem(subject, m, heads, kv_heads, head_dim, fp8, out)
        choices = (choose_decode if problem.cache else attention).ranked(problem, machine)
        kept: Collection[Spec] = [choice.spec for choice in choices]
    elif subject.startswith("marlin"):
        if accumulate or min(m, n, k) < 1:
            raise ArgumentError("marlin takes sizes of at least 1, and has no --accumulate")
        problem = MarlinProblem(m, n, k, out, Packing.parse(packing), MarlinVariant(bias=bias_type))
        choices = marlin.ranked(problem, machine)
        kept = [choice.spec for choice in choices]
    else:
        problem = GemmProblem(m, n, k, request.epilogue)
        choices, kept = ranked(problem, machine), shortlist(n, k, problem.epilogue, machine)
    winner = next(choice for choice in choices if choice.spec in kept)
    print(f"{problem} on {machine.arch.name} with {machine.sm_count} SMs\n")
    _list(choices, winner, kept)
    print(f"\nWinner: {winner}")
    _describe(winner.spec)


def _attention_problem(
    subject: str, m: int, heads: int, kv_heads: int, dim: int, fp8: bool, out: DataType
) -> AttentionProblem:
    """One sequence of m tokens, or m requests that decode a token each."""
    check_heads(heads, kv_heads, dim, dim)
    stored = DataType.e4m3 if fp8 else out
    dtype = out if subject == "decode" else stored
    if m < 1 or dtype == DataType.f32:
        raise ArgumentError(f"{subject} takes --m of at least 1, and queries that are not fp32")
    if subject == "decode":
        sizes = m, m, heads, kv_heads, dim, dim
        return AttentionProblem(*sizes, dtype, out, cache=stored, page_size=16, longest=1)
    dim_v = min(dim, BYTE_VALUE_COLUMNS) if fp8 else dim
    return AttentionProblem(1, m, heads, kv_heads, dim, dim_v, dtype, out)


def _list(choices: list[Choice], winner: Choice, kept: Collection[Spec]) -> None:
    meaning = "each one's time over that of a perfect fit"
    if winner.terms:
        meaning = "the cost model's score and its terms in microseconds"
    print(f"Candidates, with {meaning}.")
    print("* marks the winner, and + the other launches of the kernels that the op may choose.")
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
