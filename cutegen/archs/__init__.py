"""The SM targets: one file each, with its limits, features and SM count."""

import re

from cutegen._errors import ArgumentError, UnsupportedError
from cutegen.archs.arch import Arch, Chip
from cutegen.archs.sm80 import SM80
from cutegen.archs.sm86 import SM86
from cutegen.archs.sm89 import SM89
from cutegen.archs.sm90 import SM90
from cutegen.archs.sm100 import SM100
from cutegen.archs.sm120 import SM120

__all__ = ["ARCHS", "CHIPS", "SM90", "Arch", "Chip", "chip", "get", "of_capability"]

ARCHS = {arch.name: arch for arch in (SM80, SM86, SM89, SM90, SM100, SM120)}
CHIPS = {each.name: each for arch in ARCHS.values() for each in (arch, *arch.relatives)}
_TARGETS = {each.name: arch for arch in ARCHS.values() for each in (arch, *arch.relatives)}
_OLDEST = "cutegen needs sm80 (Ampere) or later, for cp.async and bf16"


def chip(name: str) -> Chip:
    """Look a chip up as sm90, or as the compiler spells it: sm_90, sm_90a or sm_100f."""
    key = re.sub(r"_|[af]$", "", name.lower()) if isinstance(name, str) else ""
    if key in CHIPS:
        return CHIPS[key]
    known = f"it must be one of {', '.join(ARCHS)}, or a relative of theirs"
    known += f" ({', '.join(x for x in CHIPS if x not in ARCHS)})"
    if re.fullmatch(r"sm[1-7]\d", key):
        raise UnsupportedError(f"arch is {name!r}, but {_OLDEST}; {known}")
    raise ArgumentError(f"arch is {name!r}; {known}")


def get(name: str) -> Arch:
    """Return the target whose kernels the named chip uses."""
    return _TARGETS[chip(name).name]


def of_capability(capability: tuple[int, int]) -> Chip:
    for each in CHIPS.values():
        if each.capability == capability:
            return each
    reason = _OLDEST if capability < SM80.capability else f"cutegen knows only {', '.join(CHIPS)}"
    raise UnsupportedError(
        f"the GPU has compute capability {capability[0]}.{capability[1]}, but {reason}"
    )
