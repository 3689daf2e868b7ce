"""The kernels of all families, by target and by name."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cutegen import archs
from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.core.spec import Spec
from cutegen.emitters.attention import variants as attention
from cutegen.emitters.gemm import grouped_variants as grouped
from cutegen.emitters.gemm import variants as gemm
from cutegen.emitters.marlin import variants as marlin
from cutegen.emitters.quantize import choose as quantize

_FAMILIES = gemm, quantize, marlin, attention, grouped


def _collect(arch: Arch, listing: str, *arguments: str) -> list[Spec]:
    return [spec for family in _FAMILIES for spec in getattr(family, listing)(arch, *arguments)]


def catalog(arch: Arch) -> list[Spec]:
    """Every schedule, layout and element type at least once."""
    return _collect(arch, "catalog")


def samples(arch: Arch) -> list[Spec]:
    """One kernel per schedule, for reading."""
    return _collect(arch, "samples")


def _variants(arch: Arch, pattern: str) -> list[Spec]:
    """The variants are too many to make, so a family skips those that the text rules out."""
    specs = _collect(arch, "variants", pattern)
    return [s for s in specs if fnmatchcase(s.name, pattern) and s.debug == ("debug" in pattern)]


def named(name: str) -> Spec:
    """Any kernel that an op can choose, in the catalog or not."""
    for arch in archs.ARCHS.values():
        if arch.name in name.split("_") and (found := _variants(arch, glob.escape(name))):
            return found[0]
    raise ArgumentError(f"no kernel is named {name!r}; `cutegen list --all` shows them")


def search(arch: Arch, pattern: str, everything: bool = False) -> list[Spec]:
    """Wildcards search the catalog, unless it has no match or `everything` is asked for."""
    listed = [] if everything else [s for s in catalog(arch) if fnmatchcase(s.name, pattern)]
    return listed or _variants(arch, pattern)


def matching(arch: Arch, patterns: Sequence[str], everything: bool = False) -> list[Spec]:
    """Every pattern must have a match."""
    found: list[Spec] = []
    for pattern in patterns:
        if not (specs := search(arch, pattern, everything)):
            raise ArgumentError(
                f"no {arch.name} kernel matches {pattern!r}; `cutegen list --all` shows them"
            )
        found += specs
    return list(dict.fromkeys(found))
