"""The SM targets: one file each, with its limits, its instructions and its kernels."""

from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.archs.arch import Arch
from cutegen.archs.sm80 import SM80
from cutegen.archs.sm86 import SM86
from cutegen.archs.sm89 import SM89
from cutegen.archs.sm90 import SM90
from cutegen.archs.sm100 import SM100
from cutegen.archs.sm120 import SM120

__all__ = ["ARCHS", "SM90", "Arch", "get", "of_capability"]

ARCHS = {arch.name: arch for arch in (SM80, SM86, SM89, SM90, SM100, SM120)}


def get(name: str) -> Arch:
    """Look a target up as sm90, or as the compiler spells it: sm_90 or sm_90a."""
    key = name.lower().replace("_", "").removesuffix("a") if isinstance(name, str) else None
    if key not in ARCHS:
        raise ArgumentError(f"arch is {name!r}; it must be one of {', '.join(ARCHS)}")
    return ARCHS[key]


def of_capability(capability: tuple[int, int]) -> Arch:
    for arch in ARCHS.values():
        if arch.capability == capability:
            return arch
    raise UnsupportedError(
        f"the GPU has compute capability {capability[0]}.{capability[1]}, which is none of "
        f"cutegen's targets ({', '.join(ARCHS)})"
    )
