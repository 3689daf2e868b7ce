"""The `cutegen` command."""

import sys
from typing import Annotated

import typer

from cutegen._errors import CutegenError
from cutegen._version import __version__
from cutegen.cli import build, doctor, explain, tune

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
    """Generate, inspect, build and tune CUDA kernels for LLM inference. Only tune needs a GPU."""


def main() -> None:
    try:
        app(prog_name="cutegen")
    except CutegenError as error:
        sys.exit(f"cutegen: {error}")
