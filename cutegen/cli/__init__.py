"""The `cutegen` command."""

import io
import os
import sys
from typing import Annotated

import typer

from cutegen._errors import CutegenError
from cutegen._version import __version__
from cutegen.cli import build, check, doctor, explain, tune

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(build.list_kernels)
app.command()(explain.explain)
app.command()(build.generate)
app.command()(build.build)
app.command()(tune.tune)
app.command()(check.check)
app.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"cutegen {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Generate, inspect and build CUDA kernels for LLM inference. tune and check need a GPU."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path need not be text in the output's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="cutegen")
        finally:
            _flush()
    except BrokenPipeError:  # the reader has had enough, as `head` has
        sys.exit(1)
    except CutegenError as error:
        sys.exit(f"cutegen: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"cutegen: {place}{error.strerror or error}")
    except MemoryError:
        sys.exit("cutegen: out of memory")


def _flush() -> None:
    """Flush standard output now, while a failure can still be reported in one line."""
    try:
        print(end="", flush=True)
    except OSError:
        # Python flushes once more as it exits, and would report the same failure again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
