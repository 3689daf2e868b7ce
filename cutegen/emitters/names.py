"""Testing kernels' names against a wildcard pattern without making their specs.

Making a spec plans its shared memory, which takes up to a millisecond, and a target has about
70,000 variants.
"""

import re
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from cutegen.core.spec import Spec

_SIZES = re.compile(r"(?<=[_x])\d+")  # the digits of "_64x128_11stage"


def name_with(spec: Spec, **changes: Any) -> str:
    """Return the spec's name after changes that do not affect its tile or stages."""
    draft = object.__new__(type(spec))
    vars(draft).update(vars(spec), **changes)
    vars(draft).pop("name", None)
    return draft.name


def may_match(pattern: str, spec: Spec, **changes: Any) -> bool:
    """Whether the pattern could match the changed spec's name at some tile shape and stages."""
    return fnmatchcase(_SIZES.sub("", name_with(spec, **changes)), _for_any_sizes(pattern))


@cache
def _for_any_sizes(pattern: str) -> str:
    """Return a pattern that matches all that this one does, with sizes removed from names."""
    start, bracket, _ = pattern.partition("[")
    return re.sub(r"[*?][*?\d]*", "*", _SIZES.sub("", start) + ("*" if bracket else ""))
