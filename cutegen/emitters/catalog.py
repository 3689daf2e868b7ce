"""The kernels of all families, by target and by name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache

from cutegen import archs
from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.archs import Arch
from cutegen.emitters.gemm import variants as gemm
from cutegen.emitters.quantize import choose as quantize
from cutegen.emitters.spec import Spec

_FAMILIES = {"blockwise_gemm": gemm, "quantize_fp8": quantize}


def _collect(arch: Arch, listing: str) -> list[Spec]:
    if not arch.ops:
        having = ", ".join(name for name, other in archs.ARCHS.items() if other.ops)
        raise UnsupportedError(f"{arch.name} ({arch.cards}) has no kernels; only {having} has")
    families = (family for op, family in _FAMILIES.items() if op in arch.ops)
    return [spec for family in families for spec in getattr(family, listing)(arch)]


def catalog(arch: Arch) -> list[Spec]:
    """Every schedule, layout and element type at least once."""
    return _collect(arch, "catalog")


def samples(arch: Arch) -> list[Spec]:
    """One kernel per schedule, for reading."""
    return _collect(arch, "samples")


@cache
def _by_name(arch: Arch) -> dict[str, Spec]:
    return {spec.name: spec for spec in _collect(arch, "variants")}


def named(name: str) -> Spec:
    """Any kernel that an op can choose, in the catalog or not."""
    for arch in archs.ARCHS.values():
        if f"_{arch.name}_" in name and name in _by_name(arch):
            return _by_name(arch)[name]
    raise ArgumentError(f"no kernel is named {name!r}; `cutegen list --all` shows them")


def matching(arch: Arch, patterns: Sequence[str], everything: bool = False) -> list[Spec]:
    """Wildcards search the catalog, unless it has no match or `everything` is asked for."""
    found: list[Spec] = []
    for pattern in patterns:
        every = [spec for name, spec in _by_name(arch).items() if fnmatchcase(name, pattern)]
        if "debug" not in pattern:
            every = [spec for spec in every if not spec.debug]
        if not every:
            raise ArgumentError(
                f"no {arch.name} kernel matches {pattern!r}; `cutegen list --all` shows them"
            )
        listed = [] if everything else [spec for spec in catalog(arch) if spec in every]
        found += listed or every
    return list(dict.fromkeys(found))
