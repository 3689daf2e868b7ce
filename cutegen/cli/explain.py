"""cutegen explain"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from cutegen._errors import ArgumentError
from cutegen.cli import options as o
from cutegen.cli.values import MOST_UNITS, count_option
from cutegen.core.choice import Choice
from cutegen.core.registry import Explainer, ExplainOptions
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.emitters.moe.align import MAX_EXPERTS


def _explainers() -> dict[str, Explainer]:
    """Return the function that explains each subject, from every registered family."""
    return {k: x for family in catalog.families() for k, x in family.explain.items()}


def explain(
    subject: Annotated[
        str,
        typer.Argument(help=f"{', '.join(_explainers())}, or a name from `cutegen list`."),
    ] = "gemm",
    m: Annotated[int, count_option("--m", "-m", least=None, help="Tokens.")] = 128,
    n: Annotated[int, count_option("--n", "-n", least=None, help="Weight rows.")] = 7168,
    k: Annotated[int, count_option("--k", "-k", least=None, help="Weight columns.")] = 2048,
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
    q_len: Annotated[
        int, count_option(most=MOST_UNITS, help="Each decoding request's tokens.")
    ] = 1,
    latent_dim: Annotated[
        int | None, count_option(help="A latent key's columns. [default: 576, or the format's]")
    ] = None,
    cache_format: o.CacheFormat = None,
    experts: Annotated[int, count_option(most=MAX_EXPERTS, help="An MoE layer's experts.")] = 128,
    top_k: Annotated[int, count_option(most=MAX_EXPERTS, help="The experts of a token.")] = 8,
    native: Annotated[
        bool, typer.Option("--native", help="Choose as the ops do with native=True.")
    ] = False,
) -> None:
    """Show a problem's candidates and scores, and the best one's warps and shared memory."""
    request = o.Request(arch, out_dtype, bias, accumulate, sm_count, batch_invariant)
    machine = replace(request.machine, native=native)
    o.check_cache_format(cache_format, "--fp8" if fp8 else None)
    explainers = _explainers()
    if subject not in explainers:
        specs = catalog.matching(machine.arch, [subject])
        if len(specs) > 1:
            raise ArgumentError(f"{subject!r} matches {len(specs)} kernels; name one of them")
        print(specs[0].name)
        _describe(specs[0])
        return
    epilogue = request.epilogue
    options = ExplainOptions(
        m=m,
        n=n,
        k=k,
        out=epilogue.out,
        bias=epilogue.bias,
        accumulate=epilogue.accumulate,
        packing=packing,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        fp8=fp8,
        q_len=q_len,
        latent_dim=latent_dim,
        cache_format=cache_format,
        experts=experts,
        top_k=top_k,
    )
    explanation = explainers[subject](options, machine)
    problem, choices = explanation.problem, explanation.choices
    kept = explanation.eligible or [choice.spec for choice in choices]
    chosen = next(choice for choice in choices if choice.spec in kept)
    print(f"{problem} on {machine.arch.name} with {machine.sm_count} SMs\n")
    _list(choices, chosen, kept, explanation.unit)
    print(f"\nChosen: {chosen}")
    _describe(chosen.spec)


def _list(
    choices: Sequence[Choice], chosen: Choice, kept: Collection[Spec], unit: str | None
) -> None:
    meaning = unit or "each one's time over that of a perfect fit"
    if chosen.terms:
        meaning = "the cost model's score and its terms in microseconds"
    print(f"Candidates, with {meaning}.")
    print("* marks the chosen launch, and + the other launches of the kernels that the op keeps.")
    print(f"  {'score':>8}", *(f"{term:>7}" for term in chosen.terms), " kernel and launch")
    for choice in choices:
        mark = "*" if choice == chosen else "+" if choice.spec in kept else " "
        terms = (f"{us:>7.1f}" for us in choice.terms.values())
        label = str(choice).removeprefix(f"{choice.spec.op}_{choice.spec.arch}_")
        print(f"{mark} {choice.score:>8.2f}", *terms, f" {label}")


def _describe(spec: Spec) -> None:
    print("\nWarp roles", *spec.roles.describe(), sep="\n")
    print(f"\nShared memory: {spec.shared.nbytes} bytes (offset, size, name)")
    print(*spec.shared.describe(), sep="\n")
    if spec.tmem.placed:
        print(f"\n{spec.tmem.heading}", *spec.tmem.describe(), sep="\n")
