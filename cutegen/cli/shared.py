"""What the long-running commands share: the GPU that they time on, and their progress bars."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cutegen._errors import CompilerNotFoundError, UnsupportedError
from cutegen.jit import kernels
from cutegen.runtime import driver


def card(command: str, language: str = "cpp") -> driver.Device:
    """Return the first visible GPU, for a command that compiles kernels and runs them on it."""
    import torch

    if not torch.cuda.is_available():
        raise UnsupportedError(f"{command} needs a GPU, and torch sees none; try `cutegen doctor`")
    if not kernels.can_compile(language):
        raise CompilerNotFoundError(f"{command} needs a compiler, and CUTEGEN_NO_JIT unset")
    return driver.device(0)


@contextlib.contextmanager
def progress(label: str, total: int, transient: bool = True) -> Iterator[Callable[[], object]]:
    """Show a bar on standard error, and give the function that advances it by one step."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=transient) as bars:
        yield partial(bars.advance, bars.add_task("", total=total))
