"""Compiler releases that are known to generate wrong code for some chips.

They get a warning and not a refusal, because torch pins NVRTC, so that many users cannot choose
another release. Neither fault has been seen in cutegen's own kernels, or ruled out.
"""

from collections.abc import Callable
from typing import NamedTuple


class _Miscompile(NamedTuple):
    codes: tuple[str, ...]  # how the names of the affected targets start
    first: tuple[int, ...]
    fixed: tuple[int, ...]  # the first build that does not have it
    symptom: str


_KNOWN = (
    # From the release notes of CUDA 13.1.1, whose compiler is build 13.1.115.
    _Miscompile(("sm_12",), (13, 0), (13, 1, 115), "miscompile CuTe GEMMs for GB202"),
    # Seen in llama.cpp with CUDA 13.2.0 and 13.2.1, which are the builds up to 13.2.78.
    _Miscompile(("sm_10", "sm_12"), (13, 2), (13, 2, 79), "miscompile byte reads for Blackwell"),
)


def describe(compiler: str, version: Callable[[], tuple[int, ...]], code: str) -> str | None:
    """Return a warning's text, or None. `version` is called only for a chip that has a fault."""
    for known in _KNOWN:
        if code.startswith(known.codes) and known.first <= version() < known.fixed:
            return (
                f"{compiler} is known to {known.symptom}, so kernels for {code} may give wrong "
                "results. Run `cutegen build` in an environment that has "
                "`pip install 'nvidia-cuda-nvrtc>=13.3'`, and load that bundle with cutegen.load"
            )
    return None
