"""cutegen tune"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cutegen import _settings, archs
from cutegen._errors import ArgumentError
from cutegen.cli import options as o
from cutegen.cli import shared
from cutegen.cli.values import count_option, path_option, sizes
from cutegen.jit import tuning
from cutegen.runtime import files

if TYPE_CHECKING:
    from cutegen.tune.workloads import Workload

_TOKENS = ",".join(str(1 << power) for power in range(14))


@o.taking_request(
    without=("patterns", "arch", "sm_count", "batch_invariant", "language", "no_native")
)
def tune(
    request: o.Request,
    tokens: Annotated[str, typer.Option(help="The batch sizes to tune for.")] = _TOKENS,
    candidates: Annotated[int, count_option(help="How many candidates to time per problem.")] = 6,
    arch: Annotated[str | None, typer.Option(help="The target. [default: the GPU's]")] = None,
    out: Annotated[
        Path | None, path_option("The tuning file. [default: the one that the ops read]")
    ] = None,
) -> None:
    """Time the best candidates on this GPU, check their results, and store the tuned configs."""
    counts = sizes(tokens, range(1, 1000), "counts with commas between them", "--tokens")
    if not (request.model or request.gemm) or 0 in counts:
        raise ArgumentError("tune needs --model or --gemm, and --tokens of at least 1")
    if (file := out or tuning.path()) is None:
        raise ArgumentError(f"{tuning.VARIABLE} is off; give a file with --out")
    tuning.read(file)
    work = list(_work(request, counts))
    card = shared.card("tune")
    files.require_folder(file.parent)
    chip = archs.of_capability(card.capability)
    target = archs.get(arch or chip.name).name

    from cutegen.tune import search

    print(f"{card.name}, {target}\n{'us':>9} {'untuned':>9}  problem")
    done: set[str] = set()
    with _settings.override(arch=target), _within_memory():
        for make, own_counts in work:
            workload = make()
            for count in own_counts:
                entries = dict(search.tuned_configs_of(workload(count), candidates, chip))
                tuning.store(file, card.name, target, entries)
                done |= entries.keys()
                for problem, entry in entries.items():
                    print(f"{entry['us']:>9.1f} {entry['untuned_us']:>9.1f}  {problem}", flush=True)
    print(f"stored {len(done)} tuned configs in {file}")
    request.print_uncovered()


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ArgumentError(
            "a problem does not fit in the GPU's memory; tune fewer --tokens or a smaller layer"
        ) from error


def _work(
    request: o.Request, counts: list[int]
) -> Iterator[tuple[Callable[[], "Workload"], list[int]]]:
    """Yield each workload's constructor and token counts. Making all at once would take memory."""
    from cutegen.tune import workloads

    for m, problem in request.gemms():
        yield partial(workloads.gemm, problem.n, problem.k, request.epilogue), [m] if m else counts
    for layer in request.layers():
        if layer.kind in workloads.BY_LAYER_KIND:
            yield partial(workloads.BY_LAYER_KIND[layer.kind], layer), counts
