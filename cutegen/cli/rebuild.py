"""The kernels that `cutegen build --rebuild` compiles."""

import contextlib
import sys
from pathlib import Path

from cutegen import archs
from cutegen._errors import ArgumentError, BundleError, CutegenError
from cutegen.cli import recorded
from cutegen.core.expr import has_function
from cutegen.core.spec import Spec
from cutegen.emitters import catalog
from cutegen.jit import build
from cutegen.runtime import manifest


def kernels(folder: Path, chip: archs.Chip) -> tuple[list[Spec], str]:
    """Return a damaged or outdated bundle's kernels, and the commands that first built them.

    The kernels are found by name, which needs no file outside the bundle. Another release may have
    named or chosen its kernels differently, so its commands are also run again where they can be.
    """
    remains = manifest.remains(folder)
    if remains.arch is None:
        raise BundleError(f"{folder} has no bundle to rebuild; leave out --rebuild")
    if remains.arch != chip.name:
        raise BundleError(f"{folder} is a bundle for {remains.arch}; give that as --arch")
    known = {spec.name: spec for spec in catalog.catalog(archs.get(chip.name))}
    specs = {}
    for name in remains.kernels:
        with contextlib.suppress(ArgumentError):
            specs[name] = known.get(name) or catalog.named(name)
    repeated: list[Spec] = []
    if remains.release != build.release():
        for words in remains.commands:
            try:
                repeated += recorded.request_of(words, chip.name).select()
            except CutegenError as error:
                print(f"warning: a recorded command no longer runs: {error}", file=sys.stderr)
    if traced := [name for name in remains.kernels if name not in specs and has_function(name)]:
        print(
            f"warning: only cutegen.generator.build makes {', '.join(traced)}, from the Python "
            "function in each; the new bundle lacks them",
            file=sys.stderr,
        )
    if gone := [name for name in remains.kernels if name not in (*specs, *traced)]:
        print(f"warning: this release has no kernel named {', '.join(gone)}", file=sys.stderr)
    return list(dict.fromkeys([*specs.values(), *repeated])), remains.command
