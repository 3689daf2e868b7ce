"""The kernels of all families, by target and by name."""

import glob
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from cutegen import archs
from cutegen._errors import ArgumentError
from cutegen.archs import Arch
from cutegen.core import dsl, registry
from cutegen.core.expr import has_function
from cutegen.core.registry import Family
from cutegen.core.spec import Spec
from cutegen.emitters.attention.family import ATTENTION
from cutegen.emitters.fusion.family import FUSION
from cutegen.emitters.gemm.family import DENSE_GEMM, GROUPED_GEMM, SCALED_GEMM
from cutegen.emitters.indexer.family import INDEXER
from cutegen.emitters.latent.family import LATENT_ATTENTION
from cutegen.emitters.marlin.family import MARLIN
from cutegen.emitters.moe.family import EXPERT_GEMMS, MOE
from cutegen.emitters.quantize.family import QUANTIZE

_DSL = "_dsl"  # ends the name of a DSL kernel
_ATTENTION = INDEXER, ATTENTION, LATENT_ATTENTION
_MORE_GEMMS = SCALED_GEMM, EXPERT_GEMMS, GROUPED_GEMM
for _family in (DENSE_GEMM, QUANTIZE, MARLIN, MOE, *_ATTENTION, FUSION, *_MORE_GEMMS):
    registry.register(_family)


def families(arch: Arch | None = None) -> list[Family]:
    """Return the registered families, or only those that support `arch`."""
    return [x for x in registry.FAMILIES.values() if arch is None or x.supports(arch)]


def catalog(arch: Arch, language: str = "cpp") -> list[Spec]:
    """Return kernels that cover every schedule, tile config and element type at least once."""
    return _in(language, (spec for family in families(arch) for spec in family.catalog(arch)))


def samples(arch: Arch, language: str = "cpp") -> list[Spec]:
    """Return about one kernel per schedule, for reading."""
    return _in(language, (spec for family in families(arch) for spec in family.samples(arch)))


def _in(language: str, specs: Iterable[Spec]) -> list[Spec]:
    """Return the C++ specs themselves, or the DSL twins of those that have one."""
    return list(specs if language == "cpp" else filter(None, map(dsl.twin, specs)))


def _variants(arch: Arch, pattern: str) -> list[Spec]:
    """Return the matching variants. A family avoids making those that the pattern rules out."""
    if pattern.endswith(_DSL):
        return _in("dsl", _variants(arch, pattern.removesuffix(_DSL)))
    specs = (spec for family in families(arch) for spec in family.variants(arch, pattern))
    return [s for s in specs if fnmatchcase(s.name, pattern) and s.debug == ("debug" in pattern)]


def _refuse_function(name: str) -> None:
    if has_function(name):
        raise ArgumentError(
            f"{name} holds a Python function, which its name does not give; call "
            "cutegen.generator.plan, and then source or build in the same process"
        )


def named(name: str) -> Spec:
    """Return the named kernel, which may be any that an op can choose, in the catalog or not."""
    for arch in archs.ARCHS.values():
        if arch.name in name.split("_") and (found := _variants(arch, glob.escape(name))):
            return found[0]
    _refuse_function(name)
    raise ArgumentError(f"no kernel is named {name!r}; `cutegen list --all` shows them")


def search(arch: Arch, pattern: str, everything: bool = False, language: str = "cpp") -> list[Spec]:
    """Return the matches in the catalog. If it has none, or with `everything`, search all.

    In the DSL, a pattern may leave out the names' last word. With that word it needs no language.
    """
    if language == "dsl" and not pattern.endswith(_DSL):
        pattern += _DSL
    known = [] if everything else catalog(arch, "dsl" if pattern.endswith(_DSL) else "cpp")
    return [s for s in known if fnmatchcase(s.name, pattern)] or _variants(arch, pattern)


def matching(
    arch: Arch, patterns: Sequence[str], everything: bool = False, language: str = "cpp"
) -> list[Spec]:
    """Return the kernels that match any pattern. A pattern with no match is an error."""
    found: list[Spec] = []
    for pattern in patterns:
        if not (specs := search(arch, pattern, everything, language)):
            _refuse_function(pattern)
            listing = "cutegen list --all" + (" --language dsl" if language == "dsl" else "")
            raise ArgumentError(
                f"no {arch.name} kernel matches {pattern!r}; `{listing}` shows them"
            )
        found += specs
    return list(dict.fromkeys(found))
